"""Converting an image's colours to sRGB, which encoders were trained on, by its ICC profile.

A profile that is damaged, or is for another kind of pixels, is ignored, as browsers ignore it.
"""

import functools
import io

import numpy as np
from PIL import Image, ImageCms

_MODES = {"RGB ": "RGB", "GRAY": "L", "CMYK": "CMYK"}  # By a profile's colour space.
_PROBE_LEVELS = np.arange(0, 256, 15, dtype=np.uint8)
_ROUNDING = 1  # The many profiles of sRGB itself differ by this much.


def srgb_transform(image: Image.Image) -> ImageCms.ImageCmsTransform | None:
    """What converts the image's pixels to sRGB, or None if they can be taken as they are."""
    profile = image.info.get("icc_profile")
    if not isinstance(profile, bytes):
        return None
    if image.mode == "CMYK":
        return _transform(profile, "CMYK")
    is_grey = image.mode != "P" and Image.getmodebase(image.mode) == "L"
    return _transform(profile, "L" if is_grey else "RGB")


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
