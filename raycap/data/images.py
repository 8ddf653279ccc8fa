"""From an image file to the encoder's pixels. Training and captioning share this code.

An image is made upright RGB and resized in strips. Converting it whole takes up to four copies,
and a PNG of 1 MB can decode to 700 MB. Its colours become sRGB last, when few pixels are left.
"""

import contextlib
import functools
import io
import threading
import warnings
from collections.abc import Iterator

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError, features

from raycap.config import EncoderConfig
from raycap.data.bit_depth import Box, Crop, grey_cropper, is_deep_grey, load_full_depth
from raycap.data.colour import srgb_transform
from raycap.data.samples import BadSample
from raycap.machine import release_freed_memory

# Part of the keys of features and scores in the cache. Raise it when a file gives other pixels.
PIXELS_VERSION = 2
HEIF_EXTENSIONS = frozenset({"heic", "heif", "hif"})
EXTENSIONS = HEIF_EXTENSIONS | frozenset(
    {"avif", "bmp", "gif", "jfif", "jpeg", "jpg", "pbm", "pgm", "png", "ppm", "tif", "tiff", "webp"}
)
MAX_PIXELS = 178_956_970  # Pillow's limit, which another library may have lifted.
# Their decoders take up to 16 bytes a pixel, where PNG's takes 4.
_LOWER_LIMITS = dict.fromkeys(("WEBP", "AVIF"), 1 << 26)
MAX_SIDE = 1_000_000  # libpng's. Resizing takes 50 bytes for each row and column, however thin.
_LARGEST_SIDE = 1 << 16  # Of a JPEG.
_FORMATS = ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM"]
if "avif" in features.modules and features.check_module("avif"):
    _FORMATS.append("AVIF")
_USUAL_EXTENSIONS = {"JPEG": "jpg", "MPO": "jpg", "HEIF": "heic"}
# Threads hold images above this size one at a time, which bounds their memory.
_LARGE_PIXELS = 1 << 25
_LARGE_LOCK = threading.RLock()

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)

_EXACT_BOX = "exact box"  # Of a JPEG that is decoded smaller, and so has its size rounded up.
_STRIP_PIXELS = 1 << 20
# By EXIF orientation: what turns the stored image upright, and whether that makes its last
# column, and its last row, the first.
_ORIENTATIONS = {
    2: (Image.Transpose.FLIP_LEFT_RIGHT, True, False),
    3: (Image.Transpose.ROTATE_180, True, True),
    4: (Image.Transpose.FLIP_TOP_BOTTOM, False, True),
    5: (Image.Transpose.TRANSPOSE, False, False),
    6: (Image.Transpose.ROTATE_270, False, True),
    7: (Image.Transpose.TRANSVERSE, True, True),
    8: (Image.Transpose.ROTATE_90, True, False),
}
_SIDEWAYS = (5, 6, 7, 8)


def has_image_extension(name: str) -> bool:
    _, dot, extension = name.rpartition(".")
    return bool(dot) and extension.lower() in EXTENSIONS


class UprightImage:
    """Rotated as its EXIF data says, in sRGB, with white behind what is transparent."""

    def __init__(self, image: Image.Image, use_profile: bool = True) -> None:
        image.load()  # Which turns a TIFF upright, and drops its orientation.
        self._image, self._orientation = image, 1
        with contextlib.suppress(Exception):  # Damaged EXIF data does not spoil the pixels.
            if (stated := image.getexif().get(ExifTags.Base.Orientation)) in _ORIENTATIONS:
                self._orientation = stated
        self._crop: Crop = grey_cropper(image) if is_deep_grey(image) else image.crop
        self._to_srgb = srgb_transform(image) if use_profile else None
        # Only its profile tells what CMYK looks like, so that is resized as it is.
        self._mode = "CMYK" if self._to_srgb and image.mode == "CMYK" else "RGB"
        self.width, self.height = image.size[::-1] if self._orientation in _SIDEWAYS else image.size

    @property
    def size(self) -> tuple[int, int]:
        return self.width, self.height

    def crop(self, box: Box) -> Image.Image:
        return self._in_srgb(self._unconverted(box))

    def _in_srgb(self, image: Image.Image) -> Image.Image:
        if not self._to_srgb:
            return image
        return self._to_srgb.apply(image.convert(self._to_srgb.input_mode))

    def _unconverted(self, box: Box) -> Image.Image:
        left, top, right, bottom = box
        if self._orientation in _SIDEWAYS:
            left, top, right, bottom = top, left, bottom, right
        transposition, flips_columns, flips_rows = _ORIENTATIONS.get(
            self._orientation, (None, False, False)
        )
        if flips_columns:
            left, right = self._image.width - right, self._image.width - left
        if flips_rows:
            top, bottom = self._image.height - bottom, self._image.height - top
        part = self._crop((left, top, right, bottom))
        if transposition is not None:
            part = part.transpose(transposition)
        if part.has_transparency_data:
            part = Image.alpha_composite(
                Image.new("RGBA", part.size, "white"), part.convert("RGBA")
            )
        return part if part.mode == self._mode else part.convert(self._mode)

    def resize(
        self, size: tuple[int, int], resample: Image.Resampling, keep_lines: bool = False
    ) -> Image.Image:
        """With `keep_lines`, strokes are dilated so that the thinnest ends about a pixel wide."""
        if keep_lines:
            return self._resize_strips(self._thickener(size), "RGB", size, resample)
        image = self._image
        if image.mode == self._mode and self._orientation == 1 and not image.has_transparency_data:
            return self._in_srgb(image.resize(size, resample))
        return self._in_srgb(self._resize_strips(self._unconverted, self._mode, size, resample))

    def _resize_strips(
        self, crop: Crop, mode: str, size: tuple[int, int], resample: Image.Resampling
    ) -> Image.Image:
        if self.width * self.height <= _STRIP_PIXELS:
            return crop((0, 0, *self.size)).resize(size, resample)
        # Pillow resizes one axis and then the other. Its order gives its rounding, and keeps the
        # image between the two small.
        by_columns = self.height - size[1] > max(2 * (self.width - size[0]), 0)
        halfway = Image.new(mode, (self.width, size[1]) if by_columns else (size[0], self.height))
        for box in self._strips(by_columns):
            strip = crop(box)
            narrowed = (strip.width, size[1]) if by_columns else (size[0], strip.height)
            halfway.paste(strip.resize(narrowed, resample), box[:2])
        return halfway.resize(size, resample)

    def _strips(self, by_columns: bool = False) -> Iterator[Box]:
        width, height = self.size
        step = max(_STRIP_PIXELS // (height if by_columns else width), 1)
        for start in range(0, width if by_columns else height, step):
            if by_columns:
                yield start, 0, min(start + step, width), height
            else:
                yield 0, start, width, min(start + step, height)

    def _thickener(self, size: tuple[int, int]) -> Crop:
        total = sum(int(np.asarray(self.crop(box)).sum(dtype=np.int64)) for box in self._strips())
        ink = np.minimum if total >= 128 * 3 * self.width * self.height else np.maximum
        across, down = round(self.width / size[0]), round(self.height / size[1])

        def crop(box: Box) -> Image.Image:
            # With a margin, as strokes spread into the box from beside it.
            left, top = max(box[0] - across // 2, 0), max(box[1] - down // 2, 0)
            right = min(box[2] + across // 2, self.width)
            bottom = min(box[3] + down // 2, self.height)
            values = np.array(self.crop((left, top, right, bottom)))
            _dilate(values, down, ink)
            _dilate(values.swapaxes(0, 1), across, ink)
            return Image.fromarray(
                values[box[1] - top : box[3] - top, box[0] - left : box[2] - left]
            )

        return crop


def _dilate(values: np.ndarray, width: int, ink: np.ufunc) -> None:
    """Spread each row over `width` rows, in place, by shifts that double."""
    for is_down, reach in ((True, width // 2), (False, (width - 1) // 2)):
        reached = 0
        while (shift := min(reached + 1, reach - reached)) > 0:
            lower, upper = values[shift:], values[:-shift]
            target = lower if is_down else upper
            target[:] = ink(lower, upper)
            reached += shift


@contextlib.contextmanager
def open_upright(image: bytes | Image.Image, size: int) -> Iterator[UprightImage]:
    """Decode at no less than `size` pixels a side, where the file has that many."""
    if not isinstance(image, bytes):
        yield UprightImage(image)
        return
    with _decoded(image, size) as decoded:
        yield UprightImage(decoded)


def check(content: bytes) -> str:
    """Check that `content` decodes, and return the usual extension of its format."""
    with _decoded(content, size=1) as image:
        return _USUAL_EXTENSIONS.get(str(image.format), str(image.format).lower())


def thumbnail(content: bytes, side: int) -> Image.Image:
    """A small upright RGB square, in which a picture lies at the same place whatever its size.

    A colour profile is ignored, since most programs that shrink a photo just drop it.
    """
    size, resample = (side, side), Image.Resampling.BILINEAR
    with _decoded(content, 2 * side) as image:
        if image.format in ("JPEG", "MPO"):
            image = image.resize(size, resample, image.info.get(_EXACT_BOX))
        return UprightImage(image, use_profile=False).resize(size, resample)


def pixels(
    image: bytes | Image.Image, config: EncoderConfig, random: np.random.Generator | None = None
) -> np.ndarray:
    """Upright RGB, uint8 [size, size, 3]. Squashed, since a crop could make a caption false.

    With `config.resize` it is squashed to that and cropped, at random or else in the centre. It is
    never mirrored: captions say "left" and "right".
    """
    size, side = config.size, config.resize or config.size
    # JPEG's quick decoding would average thin lines away.
    with open_upright(image, _LARGEST_SIDE if config.keep_lines else side) as upright:
        square = upright.resize((side, side), Image.Resampling.BICUBIC, config.keep_lines)
    if random:
        top, left = random.integers(side - size + 1, size=2)
    else:
        top = left = (side - size) // 2
    return np.asarray(square)[top : top + size, left : left + size]


@contextlib.contextmanager
def _decoded(content: bytes, size: int) -> Iterator[Image.Image]:
    """The image's memory is freed when the block ends."""
    with contextlib.ExitStack() as stack:
        try:
            image = _open(content)
            _check_size(image)
            # JPEG decodes faster at a half, a quarter or an eighth of its size. HEIF's draft is a
            # thumbnail, which may be out of date.
            if image.format != "HEIF" and (drafted := image.draft("RGB", (size, size))):
                image.info[_EXACT_BOX] = drafted[1]
            if image.width * image.height > _LARGE_PIXELS:
                stack.enter_context(_LARGE_LOCK)
                stack.callback(release_freed_memory)  # Or each thread's arena keeps it.
            stack.callback(image.close)
            load_full_depth(image, content)
        except BadSample:
            raise
        except UnidentifiedImageError:
            if content.startswith(b"version https://git-lfs"):
                raise BadSample("a Git LFS pointer, not the image. Run `git lfs pull`") from None
            known = ", ".join([*_FORMATS, "HEIC"])
            raise BadSample(f"not an image in a known format ({known})") from None
        except Image.DecompressionBombError:
            raise BadSample(f"the image has over {MAX_PIXELS:,} pixels") from None
        except Exception as error:  # Pillow's decoders raise many kinds.
            raise BadSample(f"the image cannot be decoded: {str(error).strip()}") from error
        yield image


def _open(content: bytes) -> ImageFile.ImageFile:
    may_be_heif = content[4:8] == b"ftyp" and content[8:11] != b"avi"
    formats = [*_FORMATS, _register_heif()] if may_be_heif else _FORMATS
    return Image.open(io.BytesIO(content), formats=formats)


@functools.cache
def _register_heif() -> str:
    # Imported here: its wheels bundle a GPL encoder, which only those who have such files load.
    import pillow_heif

    pillow_heif.register_heif_opener()
    return "HEIF"


def _check_size(image: Image.Image) -> None:
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    if image.width * image.height > (limit := _LOWER_LIMITS.get(str(image.format), MAX_PIXELS)):
        raise BadSample(f"the image has over {limit:,} pixels, the limit for {image.format}")
    if max(image.size) > MAX_SIDE:
        raise BadSample(f"the image is over {MAX_SIDE:,} pixels wide or high")
