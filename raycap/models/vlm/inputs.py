"""What the data readers make of an image and its captions, without torch.

An image keeps its aspect ratio, as the model's processor does the rest. Captions stay text:
tokenising them costs nothing beside a training step.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from raycap.data.images import open_upright
from raycap.text.decompose import ParsedCaption
from raycap.text.detokenize import Detokenizer

_MOST_ASPECT = 16  # Processors refuse thinner strips, or cut them into very many tiles.
_HEADER = 2  # Height and width.


class Targets(NamedTuple):
    captions: list[list[str]]  # For each image, as they were written.
    max_tokens: int


def collate(
    max_tokens: int, detokenizer: Detokenizer | None, images: Sequence[Sequence[ParsedCaption]]
) -> Targets:
    if detokenizer:
        images = [list(map(detokenizer, captions)) for captions in images]
    return Targets([[caption.text for caption in captions] for captions in images], max_tokens)


def fit(image: bytes | Image.Image, side: int) -> np.ndarray:
    """Upright RGB, uint8 [H, W, 3], shrunk if it has over `side`² pixels."""
    with open_upright(image, side) as upright:
        width, height = (min(one, _MOST_ASPECT * min(upright.size)) for one in upright.size)
        scale = min(side / math.sqrt(width * height), 1)
        size = int(width * scale), int(height * scale)
        return np.asarray(upright.resize(size, Image.Resampling.LANCZOS))


def packed_shape(side: int) -> tuple[int, int]:
    return 1, _HEADER + math.ceil(3 * side**2 / 2)


def pack(pixels: np.ndarray, side: int) -> np.ndarray:
    """The plain path's "features": the pixels' bytes, in the fp16 array that the cache holds."""
    row = np.zeros(packed_shape(side)[1], np.uint16)
    row[:_HEADER] = pixels.shape[:2]
    row[_HEADER:].view(np.uint8)[: pixels.size] = pixels.ravel()
    return row.view(np.float16)[None]


def unpack(features: np.ndarray) -> Image.Image:
    row = np.ascontiguousarray(features[0]).view(np.uint16)
    height, width = row[:_HEADER].clip(1).tolist()  # A placeholder is all zeros.
    pixels = row[_HEADER:].view(np.uint8)[: height * width * 3]
    return Image.fromarray(pixels.reshape(height, width, 3))
