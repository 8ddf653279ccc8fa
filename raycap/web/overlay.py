"""Attention laid over an image in its own shape. Brightness carries it, so no colour is needed."""

import math

import numpy as np
from PIL import Image

from raycap.config import EncoderConfig
from raycap.data.images import open_upright

_SHADE, _OUTLINE = (12, 16, 32), (255, 197, 61)
_LEAST_LIGHT = 0.22  # What was not attended to must still be recognisable.
_PAPER = 235


def picture(content: bytes, side: int) -> Image.Image:
    """Upright RGB as the encoder gets it, but not squashed. Its longer side is `side`."""
    with open_upright(content, side) as image:
        return image.resize(_fitting(image.size, side, side), Image.Resampling.LANCZOS)


def fitted(image: Image.Image, width: int, height: int) -> Image.Image:
    return image.resize(_fitting(image.size, width, height), Image.Resampling.LANCZOS)


def _fitting(size: tuple[int, int], width: int, height: int) -> tuple[int, int]:
    scale = min(width / size[0], height / size[1])
    return max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)


def spotlight(image: Image.Image, alpha: np.ndarray, encoder: EncoderConfig) -> Image.Image:
    """Darken `image` except where α [L] is high. Each map is scaled to its own peak.

    A line at half the peak shows attention to things that are dark themselves. A drawing on white
    needs none, and it would pass for one of the strokes.
    """
    side = math.isqrt(len(alpha))
    grid = (alpha / alpha.max()).reshape(side, side).astype(np.float32)
    left, top, right, bottom = _seen(image, encoder)
    smooth = Image.fromarray(grid).resize((right - left, bottom - top), Image.Resampling.BICUBIC)
    light, line = np.zeros((2, image.height, image.width), np.float32)
    light[top:bottom, left:right] = np.asarray(smooth).clip(0, 1)
    if np.median(np.asarray(image)) < _PAPER:
        line[top:bottom, left:right] = _contour_at_half(np.asarray(smooth))
    return _painted(_painted(image, _SHADE, (1 - _LEAST_LIGHT) * (1 - light)), _OUTLINE, line)


def _contour_at_half(values: np.ndarray) -> np.ndarray:
    """A smooth line, about a pixel wide, where `values` cross 0.5."""
    slope = np.hypot(*np.gradient(np.pad(values, 1, "edge")))[1:-1, 1:-1]
    return (1.2 - np.abs(values - 0.5) / np.maximum(slope, 1e-9)).clip(0, 1)


def _painted(image: Image.Image, colour: tuple[int, int, int], cover: np.ndarray) -> Image.Image:
    mask = Image.fromarray((255 * cover).astype(np.uint8))
    return Image.composite(Image.new("RGB", image.size, colour), image, mask)


def _seen(image: Image.Image, encoder: EncoderConfig) -> tuple[int, int, int, int]:
    """The part of the image that the grid covers: all of it, or the centre that was cropped."""
    side = encoder.resize or encoder.size
    margin = (side - encoder.size) // 2
    left, top = (length * margin // side for length in image.size)
    right, bottom = (math.ceil(length * (margin + encoder.size) / side) for length in image.size)
    return left, top, right, bottom
