"""From samples of 16 or 32 bits to 8.

A file's depth says little about its white: 16 bits often hold data of 8 or 12, and floats hold
anything. So white is taken from the values.
"""

import io
import re
import sys
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageFile

Box = tuple[int, int, int, int]
Crop = Callable[[Box], Image.Image]

_WHITES = (1, 2**8 - 1, 2**10 - 1, 2**12 - 1, 2**14 - 1, 2**16 - 1)
_FLOAT_OVERSHOOT = 1.1  # Sharpening and resampling leave floats a little past black and white.
_LEAST_CONTRAST = 1 / 8  # As a share of white. A flatter picture is stretched.
_OUTLIERS = 0.001  # At each end, such as a sensor's hot pixels.
_SAMPLE_SIDE = 512
_SAMPLE_FORMAT, _SIGNED = 339, 2  # A TIFF tag, and one of its values.
_DEEP_COLOUR = re.compile(r"(RGB[AX]?|LA);16([BLN])")  # Pillow's raw modes.


def is_deep_grey(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def grey_cropper(image: Image.Image) -> Crop:
    """Crops in 8 bits, all on one scale. Pillow's own conversion would clip at 255."""
    # Pillow reads unsigned 32-bit TIFFs as signed.
    tags = getattr(image, "tag_v2", None)
    unsigned = image.mode == "I" and tags is not None and tags.get(_SAMPLE_FORMAT) != (_SIGNED,)

    def values(part: Image.Image) -> np.ndarray:
        return np.asarray(part).view(np.uint32) if unsigned else np.asarray(part)

    sample = values(_sample(image))
    if sample.min() == sample.max() and image.mode in ("I", "I;16", "F") and not unsigned:
        sample = np.array(image.getextrema(), sample.dtype)  # Thin lines may miss the sample.
    black, white = _levels(sample)
    return lambda box: Image.fromarray(_to_8_bits(values(image.crop(box)), black, white))


def load_full_depth(image: ImageFile.ImageFile, content: bytes) -> None:
    """Load `image`. Of 16-bit colour Pillow keeps only the high bytes, which may all be 0."""
    _read_ppm_raw(image)
    modes = [_raw_mode(tile.args) for tile in image.tile]
    image.load()
    if not modes or not all(map(_DEEP_COLOUR.fullmatch, modes)):
        return
    high = np.asarray(_sample(image)).astype(np.uint16) << 8
    if np.ptp(high[..., :3]) and _levels(high[..., :3]) == (0, _WHITES[-1]):
        return
    low = _low_bytes(content, str(image.format))
    bands = [1, 1, 1, 3] if modes[0].startswith("LA") else slice(None)
    sample = high | np.asarray(_sample(low))[..., bands]
    colour = _levels(sample[..., :3])
    opaque = _usual_white(sample[..., 3:].max(initial=255))
    rows = max(_SAMPLE_SIDE**2 // image.width, 1)
    for top in range(0, image.height, rows):
        box = 0, top, image.width, min(top + rows, image.height)
        values = np.asarray(image.crop(box)).astype(np.uint16) << 8
        values |= np.asarray(low.crop(box))[..., bands]
        parts = _to_8_bits(values[..., :3], *colour), _to_8_bits(values[..., 3:], 0, opaque)
        image.paste(Image.fromarray(np.dstack(parts)), box)


def _low_bytes(content: bytes, kind: str) -> Image.Image:
    """Decode again with the byte order reversed, so that Pillow keeps the other bytes."""
    image = Image.open(io.BytesIO(content), formats=[kind])
    _read_ppm_raw(image)
    for number, tile in enumerate(image.tile):
        bands, _, order = _raw_mode(tile.args).partition(";16")
        is_big = order == "B" or (order == "N" and sys.byteorder == "big")
        # Grey with alpha has no reversed raw mode, but its four bytes can be read as four bands.
        mode = "RGBA" if bands == "LA" else f"{bands};16{'L' if is_big else 'B'}"
        args = (mode, *tile.args[1:]) if isinstance(tile.args, tuple) else mode
        image.tile[number] = tile._replace(args=args)
    return image


def _read_ppm_raw(image: ImageFile.ImageFile) -> None:
    """Pillow's decoder for 16-bit PPM has no raw mode to reverse."""
    for number, tile in enumerate(image.tile):
        if tile.codec_name == "ppm" and tile.args == ("RGB", _WHITES[-1]):
            image.tile[number] = tile._replace(codec_name="raw", args="RGB;16B")


def _raw_mode(decoder_arguments: object) -> str:
    if isinstance(decoder_arguments, tuple) and decoder_arguments:
        return str(decoder_arguments[0])
    return str(decoder_arguments)


def _sample(image: Image.Image) -> Image.Image:
    size = min(image.width, _SAMPLE_SIDE), min(image.height, _SAMPLE_SIDE)
    return image.resize(size, Image.Resampling.NEAREST)


def _levels(sample: np.ndarray) -> tuple[float, float]:
    """The values that become black and white."""
    values = _without_fill(sample[np.isfinite(sample)].astype(np.float64))
    if not values.size:
        return 0, 1
    low, high = np.quantile(values, [_OUTLIERS, 1 - _OUTLIERS], method="nearest").tolist()
    if low == high:  # Then the outliers are the picture.
        low, high = values.min().item(), values.max().item()
    slack = _FLOAT_OVERSHOOT if sample.dtype.kind == "f" else 1
    white = _usual_white(high / slack)
    fits = high <= white * slack and low >= (1 - slack) * white
    if low == high or (fits and high - low >= _LEAST_CONTRAST * white):
        return 0, white
    return low, high


def _without_fill(values: np.ndarray) -> np.ndarray:
    """Maps and scans mark missing data with a value such as -9999, far below all others."""
    lowest = values.min(initial=0)
    rest = values[values > lowest]
    is_fill = lowest < 0 and rest.size and rest.min() - lowest > np.ptp(rest) > 0
    return rest if is_fill else values


def _usual_white(peak: float) -> int:
    return next((white for white in _WHITES if peak <= white), _WHITES[-1])


def _to_8_bits(values: np.ndarray, black: float, white: float) -> np.ndarray:
    if values.dtype.kind != "f" and black == 0 and white in _WHITES[1:]:
        return (values.clip(0, int(white)) >> (int(white).bit_length() - 8)).astype(np.uint8)
    shares = np.nan_to_num(values.astype(np.float64), nan=black, copy=False).clip(black, white)
    shares -= black
    shares *= 255 / (white - black)
    return shares.round().astype(np.uint8)
