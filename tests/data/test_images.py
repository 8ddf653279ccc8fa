import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from raycap.config import EncoderConfig
from raycap.data.images import pixels
from raycap.data.samples import BadSample
from tests.datasets import image_bytes

SMALL = EncoderConfig(size=16)


def saved(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


@pytest.mark.parametrize(
    ("image", "kind", "colour"),
    [
        (Image.new("L", (9, 5), 100), "PNG", (100, 100, 100)),
        (Image.new("1", (9, 5), 1), "PNG", (255, 255, 255)),
        (Image.new("I;16", (9, 5), 100 * 257), "PNG", (100, 100, 100)),
        (Image.new("RGBA", (9, 5), (0, 0, 0, 0)), "PNG", (255, 255, 255)),
        (Image.new("CMYK", (9, 5), (0, 255, 255, 0)), "TIFF", (255, 0, 0)),
        (Image.new("RGB", (9, 5), "blue").convert("P"), "GIF", (0, 0, 255)),
        (Image.new("I;16B", (9, 5), 100 * 257), "TIFF", (100, 100, 100)),
        (Image.new("F", (9, 5), 0.4), "TIFF", (102, 102, 102)),
        (Image.new("LA", (9, 5), (0, 0)), "PNG", (255, 255, 255)),
        (Image.new("RGBA", (9, 5), (0, 0, 0, 0)), "WEBP", (255, 255, 255)),
    ],
)
def test_modes_become_rgb_on_white(image, kind, colour):
    result = pixels(saved(image, kind), SMALL)
    np.testing.assert_array_equal(result, np.full((16, 16, 3), colour, np.uint8))


def test_exif_rotation_is_applied():
    image, exif = Image.new("RGB", (32, 32), "black"), Image.Exif()
    image.paste("white", (0, 0, 32, 16))
    exif[0x0112] = 3  # Upside down.
    result = pixels(saved(image, "JPEG", exif=exif), SMALL)
    assert result[0].max() < 20 and result[-1].min() > 235


@pytest.mark.parametrize("content", [b"", b"<html>", image_bytes(kind="JPEG", size=(99, 99))[:-60]])
def test_junk_and_cut_files_are_bad_samples(content):
    with pytest.raises(BadSample):
        pixels(content, SMALL)


@pytest.mark.parametrize(
    ("mode", "kind"), [("1", "PNG"), ("P", "GIF"), ("RGBA", "PNG"), ("L", "JPEG")]
)
def test_thin_lines_outlast_the_resize(mode, kind):
    page = Image.new("L", (750, 600), 255)
    page.paste(0, (301, 0, 302, 600))
    page.paste(0, (0, 117, 750, 118))
    clear = Image.merge("LA", [Image.new("L", page.size), page.point(lambda v: 255 - v)])
    content = saved((clear if mode == "RGBA" else page).convert(mode), kind)
    faded, kept = (pixels(content, EncoderConfig(size=96, keep_lines=on)) for on in (False, True))
    assert faded[50:].min() > 200
    assert kept.min(0).max() < 128 > kept.min(1).max(), "every column and row crosses a line"
    assert (kept < 200).mean() < 0.05
    chalk = pixels(page.point(lambda v: 255 - v), EncoderConfig(size=96, keep_lines=True))
    assert chalk.max(0).min() > 128


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "TIFF"])
def test_an_animation_gives_its_first_frame(kind):
    first, second = (Image.new("RGB", (9, 5), colour) for colour in ("red", "blue"))
    content = saved(first, kind, save_all=True, append_images=[second], lossless=True)
    assert pixels(content, SMALL)[3, 3].tolist() == [255, 0, 0]


@pytest.mark.parametrize("pillows_limit", [Image.MAX_IMAGE_PIXELS, None])
def test_too_many_pixels_are_refused_by_the_header(monkeypatch, pillows_limit):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", pillows_limit)
    content = bytearray(image_bytes())
    content[16:24] = struct.pack(">II", 60_000, 60_000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    with pytest.raises(BadSample, match="over 178,956,970 pixels"):
        pixels(bytes(content), SMALL)
