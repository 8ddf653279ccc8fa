"""From an image file to the encoder's pixels. Training and captioning share this code."""

import contextlib
import io
import threading
import warnings

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError, features

from raycap.config import EncoderConfig
from raycap.data.samples import BadSample

# Part of the features' cache key: raise it when the same file gives other pixels.
PIXELS_VERSION = 1
EXTENSIONS = frozenset(
    {"avif", "bmp", "gif", "jfif", "jpeg", "jpg", "pbm", "pgm", "png", "ppm", "tif", "tiff", "webp"}
)
MAX_PIXELS = 178_956_970  # Pillow's own, which another library may have lifted.
_LARGEST_SIDE = 1 << 16  # Of a JPEG.
_FORMATS = ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM"]
_FORMATS += ["AVIF"] if "avif" in features.modules and features.check_module("avif") else []
# Threads decode images above this size one at a time, which bounds their memory.
_LARGE, _LARGE_LOCK = 1 << 25, threading.Lock()

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def has_image_extension(name: str) -> bool:
    _, dot, extension = name.rpartition(".")
    return bool(dot) and extension.lower() in EXTENSIONS


def decode(content: bytes, size: int) -> Image.Image:
    """Decode at no less than `size` pixels a side, where the file has that many."""
    try:
        image = Image.open(io.BytesIO(content), formats=_FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        # JPEG decodes several times faster at a fraction of its size.
        image.draft("RGB", (2 * size, 2 * size))
        with _LARGE_LOCK if image.width * image.height > _LARGE else contextlib.nullcontext():
            image.load()
    except UnidentifiedImageError:
        if content.startswith(b"version https://git-lfs"):
            raise BadSample("a Git LFS pointer, not the image. Run `git lfs pull`") from None
        raise BadSample(f"not an image in a known format ({', '.join(_FORMATS)})") from None
    except Image.DecompressionBombError:
        raise BadSample(f"the image has over {MAX_PIXELS:,} pixels") from None
    except Exception as error:  # Pillow's decoders raise many kinds.
        raise BadSample(f"the image cannot be decoded: {error}") from error
    return image


def check(content: bytes) -> str:
    """Check that `content` decodes, and return the usual extension of its format."""
    kind = str(decode(content, size=16).format).lower()
    return "jpg" if kind in ("jpeg", "mpo") else kind


def pixels(
    image: bytes | Image.Image, config: EncoderConfig, random: np.random.Generator | None = None
) -> np.ndarray:
    """Upright RGB, uint8 [size, size, 3]. Squashed, since a crop could make a caption false.

    With `config.resize` it is squashed to that and cropped, at random or else in the centre. It is
    never mirrored: captions say "left" and "right".
    """
    size, side = config.size, config.resize or config.size
    if isinstance(image, bytes):
        # JPEG's quick decoding would average thin lines away.
        image = decode(image, _LARGEST_SIDE if config.keep_lines else side)
    rgb = to_rgb(image)
    if config.keep_lines:
        rgb = _thicken_lines(rgb, side)
    square = rgb.resize((side, side), Image.Resampling.BICUBIC)
    top, left = random.integers(side - size + 1, size=2) if random else [(side - size) // 2] * 2
    return np.asarray(square)[top : top + size, left : left + size]


def _thicken_lines(image: Image.Image, side: int) -> Image.Image:
    """Dilate the strokes, so that the thinnest is about a pixel wide once resized to `side`."""
    values = np.array(image)
    dilate = np.minimum if values.mean() >= 128 else np.maximum
    for axis in (0, 1):
        along, width = values.swapaxes(0, axis), round(values.shape[axis] / side)
        for step in range(1, width):
            dilate(along[1:], along[:-1], out=along[1:] if step % 2 else along[:-1])
    return Image.fromarray(values)


def to_rgb(image: Image.Image) -> Image.Image:
    """Convert to RGB, rotated as its EXIF data says, with white behind what is transparent."""
    with contextlib.suppress(Exception):  # Damaged EXIF data does not spoil the pixels.
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):
        # Pillow would clip 16-bit grey to white rather than scale it.
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    elif image.mode == "F" and np.nanmax(values := np.asarray(image)) <= 1:
        # And it would round floats from 0 to 1 to black.
        image = Image.fromarray((np.nan_to_num(values).clip(0) * 255).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
