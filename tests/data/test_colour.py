"""Images in other colour spaces, with profiles that are built here from published primaries."""

import io
import itertools
import struct

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms

from raycap.config import EncoderConfig
from raycap.data.images import pixels
from raycap.models.vlm.inputs import fit

D50 = np.array([0.9642, 1.0, 0.8249])
# From linear RGB to XYZ under D50, and the gamma.
SRGB = np.array([[0.4361, 0.3851, 0.1431], [0.2225, 0.7169, 0.0606], [0.0139, 0.0971, 0.7141]])
SPACES = {
    "ProPhoto": ([[0.7977, 0.1352, 0.0313], [0.2880, 0.7119, 0.0001], [0, 0, 0.8252]], 1.8),
    "Adobe": ([[0.6097, 0.2053, 0.1492], [0.3111, 0.6257, 0.0632], [0.0195, 0.0609, 0.7446]], 2.2),
    "P3": ([[0.5151, 0.2920, 0.1571], [0.2412, 0.6922, 0.0666], [-0.0011, 0.0419, 0.7841]], 2.2),
}
RED = np.array([200, 60, 50])
SMALL = EncoderConfig(size=16)


def fixed(values):
    return b"".join(struct.pack(">i", round(x * 65536)) for x in values)


def curve(gamma):
    return b"curv" + struct.pack(">IIHH", 0, 1, round(gamma * 256), 0)


def profile(space, tags, kind=b"mntr", connection=b"XYZ "):
    tags = tags | {b"wtpt": b"XYZ \0\0\0\0" + fixed(D50)}
    start, table, body = 132 + 12 * len(tags), b"", b""
    for name, content in tags.items():
        table += name + struct.pack(">II", start + len(body), len(content))
        body += content
    head = struct.pack(">III", start + len(body), 0, 0x02100000) + kind + space + connection
    head = (head.ljust(36, b"\0") + b"acsp").ljust(68, b"\0") + fixed(D50)
    return head.ljust(128, b"\0") + struct.pack(">I", len(tags)) + table + body


def rgb_profile(matrix, gamma):
    tags = {}
    for channel, primary in zip((b"r", b"g", b"b"), np.transpose(matrix), strict=True):
        tags[channel + b"XYZ"] = b"XYZ \0\0\0\0" + fixed(primary)
        tags[channel + b"TRC"] = curve(gamma)
    return profile(b"RGB ", tags)


def saved(image, kind, icc_profile, **options):
    file = io.BytesIO()
    image.save(file, kind, icc_profile=icc_profile, **options)
    return file.getvalue()


@pytest.mark.parametrize("space", SPACES)
@pytest.mark.parametrize(
    ("mode", "kind"), [("RGB", "JPEG"), ("RGBA", "PNG"), ("P", "PNG"), ("RGB", "TIFF")]
)
def test_a_wide_gamut_gives_the_colour_of_its_srgb_twin(space, mode, kind):
    matrix, gamma = SPACES[space]
    linear = np.linalg.solve(matrix, SRGB @ ((RED / 255 + 0.055) / 1.055) ** 2.4)
    stored = (255 * linear ** (1 / gamma)).round().astype(int)
    assert np.abs(stored - RED).max() > 10
    image = Image.new("RGB", (64, 48), tuple(stored)).convert(mode, palette=Image.Palette.ADAPTIVE)
    content = saved(image, kind, rgb_profile(matrix, gamma))
    thickened = pixels(content, EncoderConfig(size=16, keep_lines=True))
    opened = pixels(Image.open(io.BytesIO(content)), SMALL)
    for found in (pixels(content, SMALL), fit(content, 20), thickened, opened):
        assert np.abs(found - RED).max() <= 4


@pytest.mark.parametrize(("index", "is_adobe"), [("R03", True), ("R98", False)])
def test_a_camera_names_adobe_rgb_in_its_exif_data(index, is_adobe):
    image, exif = Image.new("RGB", (64, 48), (170, 60, 50)), Image.Exif()
    exif[ExifTags.Base.Model] = "R03"
    exif[ExifTags.IFD.Exif] = {ExifTags.IFD.Interop: {ExifTags.Interop.InteropIndex: index}}
    found = pixels(saved(image, "JPEG", None, exif=exif), SMALL)
    twin = saved(image, "JPEG", rgb_profile(*SPACES["Adobe"]) if is_adobe else None)
    assert np.abs(found.astype(int) - pixels(twin, SMALL)).max() <= 1


@pytest.mark.parametrize(("mode", "value"), [("L", 100), ("LA", (100, 255)), ("I;16", 25700)])
def test_linear_grey_is_brightened(mode, value):
    linear = profile(b"GRAY", {b"kTRC": curve(1)})
    found = pixels(saved(Image.new(mode, (40, 30), value), "PNG", linear), SMALL)
    assert found.shape == (16, 16, 3) and np.abs(found.astype(int) - 168).max() <= 1


@pytest.mark.parametrize("orientation", [1, 6])
def test_cmyk_is_what_its_profile_says(monkeypatch, orientation):
    monkeypatch.setattr("raycap.data.images._STRIP_PIXELS", 300)
    # A press whose cyan ink is red. The table gives Lab at each corner of CMYK.
    corners = itertools.product((0, 1), repeat=4)
    lab = [
        (0, 128, 128) if k else (120, 183, 168) if c else (255, 128, 128) for c, *_, k in corners
    ]
    ramp = bytes(range(256))
    table = b"mft1\0\0\0\0" + bytes([4, 3, 2, 0]) + fixed(np.eye(3).ravel())
    table += 4 * ramp + bytes(itertools.chain(*lab)) + 3 * ramp
    press = profile(b"CMYK", {b"A2B0": table, b"A2B1": table}, b"prtr", b"Lab ")
    exif = Image.Exif()
    exif[0x0112] = orientation
    content = saved(Image.new("CMYK", (40, 30), (255, 0, 0, 0)), "JPEG", press, exif=exif)
    assert np.abs(pixels(content, SMALL) - RED).max() < 15


def test_srgb_and_profiles_that_are_broken_or_do_not_fit_change_nothing():
    rng = np.random.default_rng(0)
    image = Image.fromarray(rng.integers(256, size=(20, 30, 3), dtype=np.uint8))
    wide = rgb_profile(*SPACES["ProPhoto"])
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    grey, empty = profile(b"GRAY", {b"kTRC": curve(1)}), profile(b"RGB ", {})
    for harmless in (srgb, b"junk", wide[:140], wide[:16] + b"\xff" * 4 + wide[20:], grey, empty):
        assert np.array_equal(pixels(saved(image, "PNG", harmless), SMALL), pixels(image, SMALL))
    for _ in range(200):
        damaged = bytearray(wide)
        damaged[rng.integers(len(wide))] = rng.integers(256)
        assert pixels(saved(image, "PNG", bytes(damaged)), SMALL).shape == (16, 16, 3)
