"""Converting an image's colours to sRGB, which encoders were trained on, by its ICC profile.

A profile that is damaged, or is for another kind of pixels, is ignored, as browsers ignore it.
"""

import contextlib
import functools
import io
import struct

import numpy as np
from PIL import ExifTags, Image, ImageCms

_MODES = {"RGB ": "RGB", "GRAY": "L", "CMYK": "CMYK"}  # By a profile's colour space.
_PROBE_LEVELS = np.arange(0, 256, 15, dtype=np.uint8)
_ROUNDING = 1  # The many profiles of sRGB itself differ by this much.
# Adobe RGB (1998): its primaries and white in XYZ under D50, by their tags, and its gamma.
_ADOBE_XYZ = {
    b"rXYZ": (0.60974, 0.31111, 0.01947),
    b"gXYZ": (0.20528, 0.62567, 0.06087),
    b"bXYZ": (0.14919, 0.06322, 0.74457),
    b"wtpt": (0.96420, 1.0, 0.82491),
}
_ADOBE_GAMMA = 563  # In 256ths.


def srgb_transform(image: Image.Image) -> ImageCms.ImageCmsTransform | None:
    """What converts the image's pixels to sRGB, or None if they can be taken as they are."""
    profile = image.info.get("icc_profile") or _profile_named_in_exif(image)
    if not isinstance(profile, bytes):
        return None
    if image.mode == "CMYK":
        return _transform(profile, "CMYK")
    is_grey = image.mode != "P" and Image.getmodebase(image.mode) == "L"
    return _transform(profile, "L" if is_grey else "RGB")


def _profile_named_in_exif(image: Image.Image) -> bytes | None:
    """A camera that is set to Adobe RGB embeds no profile. It writes "R03" into its EXIF data."""
    with contextlib.suppress(Exception):  # Damaged EXIF data does not spoil the pixels.
        if b"R03" in image.info.get("exif", b""):  # Quicker than parsing it.
            interoperability = image.getexif().get_ifd(ExifTags.IFD.Interop)
            if interoperability[ExifTags.Interop.InteropIndex] == "R03":
                return _adobe_rgb_profile()
    return None


@functools.cache
def _adobe_rgb_profile() -> bytes:
    """Pillow can make none but sRGB's, whose header this one takes."""
    tags = dict.fromkeys(
        (b"rTRC", b"gTRC", b"bTRC"), struct.pack(">4s4xIH2x", b"curv", 1, _ADOBE_GAMMA)
    )
    for name, xyz in _ADOBE_XYZ.items():
        tags[name] = struct.pack(">4s4x3i", b"XYZ ", *(round(x * 65536) for x in xyz))
    header = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()[:128]
    table, contents = struct.pack(">I", len(tags)), b""
    start = len(header) + len(table) + 12 * len(tags)
    for name, content in tags.items():
        table += struct.pack(">4sII", name, start + len(contents), len(content))
        contents += content
    return struct.pack(">I", start + len(contents)) + header[4:] + table + contents


@functools.lru_cache(maxsize=32)  # Building one takes longer than decoding a photo.
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        source = ImageCms.getOpenProfile(io.BytesIO(profile))
        if _MODES.get(source.profile.xcolor_space) != mode:
            return None
        transform = ImageCms.buildTransform(
            source,
            ImageCms.createProfile("sRGB"),
            mode,
            "RGB",
            ImageCms.Intent.RELATIVE_COLORIMETRIC,
            ImageCms.Flags.BLACKPOINTCOMPENSATION,
        )
    except (ImageCms.PyCMSError, UnicodeDecodeError):
        return None
    return transform if _changes_colours(transform) else None


def _changes_colours(transform: ImageCms.ImageCmsTransform) -> bool:
    cube = np.stack(np.meshgrid(*3 * [_PROBE_LEVELS]), axis=-1)
    probe = Image.fromarray(cube.reshape(1, -1, 3)).convert(transform.input_mode)
    converted, plain = np.asarray(transform.apply(probe)), np.asarray(probe.convert("RGB"))
    return bool(np.abs(converted.astype(int) - plain).max() > _ROUNDING)
