import io
import struct
import subprocess
import sys
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageOps

from raycap.config import EncoderConfig
from raycap.data.images import check, has_image_extension, open_upright, pixels
from raycap.data.samples import BadSample
from raycap.models.vlm.inputs import fit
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


@pytest.mark.parametrize(
    ("side", "decoded"),
    [(150, (200, 150)), (151, (400, 300)), (224, (400, 300)), (601, (1600, 1200))],
)
def test_a_jpeg_is_decoded_no_larger_than_needed(side, decoded):
    with open_upright(image_bytes(kind="JPEG", size=(1600, 1200)), side) as image:
        assert image.size == decoded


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


@pytest.mark.parametrize("size", [(1, 2_000_000), (2_000_000, 1)])
def test_a_thin_image_is_refused_by_its_length(size):
    with pytest.raises(BadSample, match="over 1,000,000 pixels wide or high"):
        pixels(saved(Image.new("1", size), "PNG"), SMALL)


def plainly(content, side, keep_lines):
    """The whole image at each step, with Pillow's own functions."""
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    values = np.array(image.convert("RGB"))
    ink = np.minimum if values.mean() >= 128 else np.maximum
    for axis in (0, 1) if keep_lines else ():
        along = values.swapaxes(0, axis)
        for step in range(1, round(len(along) / side)):
            ink(along[1:], along[:-1], out=along[1:] if step % 2 else along[:-1])
    return np.asarray(Image.fromarray(values).resize((side, side), Image.Resampling.BICUBIC))


@pytest.mark.parametrize("strip", [1 << 22, 700])
@pytest.mark.parametrize("keep_lines", [False, True])
@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "LA", "L", "1"])
def test_strips_give_the_pixels_of_the_whole_image(monkeypatch, mode, keep_lines, strip):
    monkeypatch.setattr("raycap.data.images._STRIP_PIXELS", strip)
    rng, config = np.random.default_rng(0), EncoderConfig(size=16, keep_lines=keep_lines)
    for size in [(61, 83), (40, 64), (40, 65), (9, 200), (16, 150)]:
        image = Image.fromarray(rng.integers(256, size=(*size, 4), dtype=np.uint8)).convert(mode)
        for orientation in range(10):
            exif = Image.Exif()
            exif[0x0112] = orientation
            content = saved(image, "PNG", exif=exif)
            assert np.array_equal(pixels(content, config), plainly(content, 16, keep_lines))


MEASURE = """
import sys
from pathlib import Path
from raycap.config import EncoderConfig
from raycap.data import images
from raycap.models.vlm.inputs import fit
from raycap.storage import thread_map
images._LARGE_PIXELS = 1 << 20
def peak():
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) << 10
content, before = sys.stdin.buffer.read(), peak()
thread_map(lambda side: fit(content, side), [64, 64])
images.pixels(content, EncoderConfig(size=64))
print(peak() - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_large_image_is_held_once_however_many_threads_read():
    side, exif = 4096, Image.Exif()
    exif[0x0112] = 6
    content = saved(Image.new("RGBA", (side, side)), "PNG", exif=exif, compress_level=1)
    done = subprocess.run([sys.executable, "-c", MEASURE], input=content, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) < 1.9 * 4 * side**2


def test_heic_is_read_upright():
    photo, exif, file = Image.new("RGB", (128, 64), "blue"), Image.Exif(), io.BytesIO()
    photo.paste("red", (0, 0, 64, 64))
    exif[0x0112] = 6  # A quarter turn, as a phone that is held upright writes.
    pillow_heif.from_pillow(photo).save(file, exif=exif.tobytes())
    content = file.getvalue()
    assert has_image_extension("IMG_0001.HEIC") and check(content) == "heic"
    result = fit(content, 512).astype(int)
    assert result.shape == (128, 64, 3)
    assert np.abs(result[[0, -1], 9] - [(255, 0, 0), (0, 0, 255)]).max() < 20
    with pytest.raises(BadSample):
        check(content[:-40])


def test_formats_whose_decoders_take_more_memory_have_a_lower_limit():
    content = bytearray(saved(Image.new("RGB", (1, 1)), "WEBP", lossless=True))
    content[21:25] = struct.pack("<I", 12_999 | 12_999 << 14)
    with pytest.raises(BadSample, match="over 67,108,864 pixels, the limit for WEBP"):
        check(bytes(content))
