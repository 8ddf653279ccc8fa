import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from raycap.config import EncoderConfig
from raycap.data.images import pixels

CONFIG = EncoderConfig(size=64)
COLOUR = np.random.default_rng(0).integers(256, size=(64, 64, 3))
GREY = COLOUR[:, :, 0]


def tiff(values, order="<", deflate=False):
    """Pillow writes neither 16-bit colour nor unsigned 32-bit grey."""
    height, width, bands = np.atleast_3d(values).shape
    content = values.astype(values.dtype.newbyteorder(order)).tobytes()
    content = zlib.compress(content) if deflate else content
    content += bytes(len(content) % 2)
    tags = {256: width, 257: height, 258: 8 * values.itemsize, 259: 8 if deflate else 1}
    tags |= {262: 1 if bands == 1 else 2, 273: 8, 277: bands, 278: height, 279: len(content)}
    tags |= {339: "uif".index(values.dtype.kind) + 1}
    head = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(content))
    rows = [struct.pack(f"{order}HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items()]
    return head + content + struct.pack(f"{order}H", len(rows)) + b"".join(rows) + bytes(4)


def png(values):
    height, width, bands = np.atleast_3d(values).shape
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = struct.pack(">IIBB3x", width, height, 16, [0, 4, 2, 6][bands - 1])
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"]
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def netpbm(values):
    return b"P%d 64 64 65535 " % (3 + values.ndim) + values.astype(">u2").tobytes()


def error(content, expected):
    return np.abs(pixels(content, CONFIG) - np.atleast_3d(expected)).max()


WRITERS = {
    "png": png,
    "netpbm": netpbm,
    "tiff": tiff,
    "big-endian tiff": lambda values: tiff(values, ">"),
    "deflated tiff": lambda values: tiff(values, deflate=True),
}


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("picture", [GREY, COLOUR], ids=["grey", "colour"])
@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_16_bits_that_hold_fewer_give_the_picture(bits, picture, writer):
    assert error(WRITERS[writer]((picture << bits - 8).astype(np.uint16)), picture) == 0


@pytest.mark.parametrize("opaque", [255, 4095, 65535])
@pytest.mark.parametrize("picture", [GREY, COLOUR], ids=["grey", "colour"])
def test_alpha_has_a_white_of_its_own(picture, opaque):
    alpha, expected = np.full((64, 64), opaque), picture.copy()
    alpha[:9], expected[:9] = 0, 255
    assert error(png(np.dstack([picture << 4, alpha])), expected) == 0


@pytest.mark.parametrize(
    ("dtype", "black", "white"),
    [
        ("int32", 0, 255),
        ("int32", 0, 2**31 - 1),
        ("uint32", 0, 2**32 - 1),
        ("int16", -1024, 3071),  # A CT scan.
        ("uint16", 29_000, 30_500),  # A thermal camera.
        ("float32", 0, 1),
        ("float32", -0.01, 1.02),
        ("float32", -1, 1),
        ("float32", 0, 0.003),
        ("float32", 0.5, 12),  # Depth in metres.
        ("float32", 0, 255),
        ("float32", 0, 65_535),
        ("float32", -3e38, 3e38),
    ],
)
def test_any_range_of_grey_gives_the_picture(monkeypatch, dtype, black, white):
    monkeypatch.setattr("raycap.data.images._STRIP_PIXELS", 64)  # Strips share one scale.
    values = (black + GREY / 255 * (white - black)).astype(dtype)
    assert error(tiff(values), GREY) <= (5 if white == 1.02 else 1)


@pytest.mark.parametrize(
    ("dtype", "odd", "count"),
    [
        ("uint16", 65_535, 2),
        ("float32", np.nan, 640),
        ("float32", np.inf, 640),
        ("float32", -3.4e38, 640),
        ("int16", -32_768, 640),
    ],
)
def test_hot_pixels_and_missing_data_do_not_set_the_scale(dtype, odd, count):
    values = (GREY * 16).astype(dtype)
    values.flat[:count] = odd
    assert np.abs(pixels(tiff(values), CONFIG)[10:, :, 0] - GREY[10:]).max() <= 1


@pytest.mark.parametrize("white", [1, 255, 4095])
def test_a_line_that_the_sample_misses_still_shows(white):
    values = np.zeros((8, 1024), np.uint16)
    values[:, 100] = white
    assert pixels(Image.fromarray(values), EncoderConfig(size=1024)).max() == 255


def test_floats_that_are_all_missing_are_black():
    file = io.BytesIO()
    Image.new("F", (9, 5), np.nan).save(file, "TIFF")
    assert not pixels(file.getvalue(), CONFIG).any()
