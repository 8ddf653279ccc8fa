"""What `Captioner.caption` takes: paths, bytes, PIL images and arrays, alone or in numbers."""

import io
import os
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from PIL import Image

from raycap.data.loader import Transform
from raycap.data.samples import BadSample
from raycap.errors import RaycapError
from raycap.storage import Location

Array = np.ndarray | torch.Tensor
Bytes = bytes | bytearray | memoryview
ImageLike = str | os.PathLike[str] | Bytes | Image.Image | Array
_CHANNELS = (1, 3, 4)  # Grey, RGB and RGBA.
_ROUNDING = 0.5 / 255


def each_image(images: Any) -> Iterable[Any]:
    """The images in `images`, which is one image, a batch as an array, or any iterable."""
    if isinstance(images, Array):
        return images if images.ndim == 4 else [images]
    if not isinstance(images, Iterable) or isinstance(images, str | Bytes | io.IOBase):
        return [images]
    return images


def to_pixels(image: ImageLike, transforms: list[Transform]) -> list[np.ndarray]:
    """One image's pixels from each transform. Raises BadSample, or RaycapError for a named file."""
    if isinstance(image, str | os.PathLike):
        try:
            return to_pixels(Location.of(image).read_bytes(), transforms)
        except BadSample as error:
            raise RaycapError(f"{image}: {error}.") from error
    readable = _readable(image)
    return [transform(readable) for transform in transforms]


def _readable(image: object) -> bytes | Image.Image:
    if isinstance(image, io.IOBase):
        image = image.read()
    if isinstance(image, Bytes):
        return bytes(image)
    if isinstance(image, torch.Tensor):
        tensor = image.detach().cpu()
        image = (tensor.float() if tensor.is_floating_point() else tensor).numpy()  # No bf16 there.
    if isinstance(image, np.ndarray):
        return Image.fromarray(_as_uint8(_channels_last(image)))
    if not isinstance(image, Image.Image):
        raise BadSample(f"a {type(image).__name__} is no path, bytes, PIL image or array")
    try:
        image.load()
    except (OSError, ValueError) as error:  # Pillow reads a file only when it must.
        raise BadSample(f"the image cannot be decoded: {error}") from error
    return image


def _channels_last(array: np.ndarray) -> np.ndarray:
    """[H, W] for grey, else [H, W, C]."""
    shape = array.shape
    first, last = (array.ndim == 3 and shape[axis] in _CHANNELS for axis in (0, -1))
    if not array.size or not (array.ndim == 2 or first or last):
        raise BadSample(
            f"an array of shape {shape} is no image. Give [H, W], [H, W, C] or [C, H, W] with "
            "1, 3 or 4 channels. A batch has four axes, and is not put in a list"
        )
    if first and last:
        raise BadSample(
            f"an array of shape {shape} could have its channels first or last. "
            "Give it as a PIL image"
        )
    array = np.moveaxis(array, 0, -1) if first else array
    return array[:, :, 0] if array.shape[2:] == (1,) else array


def _as_uint8(array: np.ndarray) -> np.ndarray:
    if array.dtype == np.uint8:
        return array
    if array.dtype.kind not in "fb":
        raise BadSample(
            f"an array of {array.dtype} has no known value for white. "
            "Give uint8, or floats from 0 to 1"
        )
    values = array.astype(np.float32)
    low, high = values.min(), values.max()
    if not (low >= -_ROUNDING and high <= 1 + _ROUNDING):  # NaN fails too.
        raise BadSample(
            f"floats must be from 0 to 1, and these are from {low:.3g} to {high:.3g}. "
            "Divide by 255, or undo any normalising: the encoder does its own"
        )
    return (values * 255).round().clip(0, 255).astype(np.uint8)
