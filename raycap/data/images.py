"""From an image file to the encoder's pixels. Training and captioning share this code."""

import io

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from raycap.config import EncoderConfig
from raycap.data.samples import BadSample

# Part of the features' cache key: raise it when the same file gives other pixels.
PIXELS_VERSION = 1
EXTENSIONS = frozenset({"bmp", "gif", "jpeg", "jpg", "png", "ppm", "tif", "tiff", "webp"})
_LARGEST_SIDE = 1 << 16  # Of a JPEG.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM")


def has_image_extension(name: str) -> bool:
    return name.rpartition(".")[2].lower() in EXTENSIONS


def decode(content: bytes, size: int) -> Image.Image:
    """Decode at no less than `size` pixels a side, where the file has that many."""
    try:
        image = Image.open(io.BytesIO(content), formats=_FORMATS)
        # JPEG decodes several times faster at a fraction of its size.
        image.draft("RGB", (2 * size, 2 * size))
        image.load()
    except UnidentifiedImageError:
        raise BadSample(f"not an image in a known format ({', '.join(_FORMATS)})") from None
    except Exception as error:  # Pillow's decoders raise many kinds.
        raise BadSample(f"the image cannot be decoded: {error}") from error
    return image


def check(content: bytes) -> str:
    """Prove that `content` decodes, and return the usual extension of its format."""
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
    rgb = _on_white(_upright(image))
    if config.keep_lines:
        rgb = _thickened(rgb, side)
    square = rgb.resize((side, side), Image.Resampling.BICUBIC)
    top, left = random.integers(side - size + 1, size=2) if random else [(side - size) // 2] * 2
    return np.asarray(square)[top : top + size, left : left + size]


def _thickened(image: Image.Image, side: int) -> Image.Image:
    """Spread the ink until the thinnest line will be about a pixel wide at `side`."""
    values = np.array(image)
    inkier = np.minimum if values.mean() >= 128 else np.maximum
    for axis in (0, 1):
        along, width = values.swapaxes(0, axis), round(values.shape[axis] / side)
        for step in range(1, width):
            inkier(along[1:], along[:-1], out=along[1:] if step % 2 else along[:-1])
    return Image.fromarray(values)


def _upright(image: Image.Image) -> Image.Image:
    try:
        return ImageOps.exif_transpose(image)
    except Exception:  # Damaged EXIF data does not spoil the pixels.
        return image


def _on_white(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):
        # Pillow would clip 16-bit grey to white rather than scale it.
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
