"""Captioning images with a trained model, in this process and without Ray."""

import itertools
import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from raycap.config import DecodeConfig
from raycap.image_inputs import ImageLike, each_pixels
from raycap.loading import load_model
from raycap.models.decoders import Decoder
from raycap.models.encoder import Encoder

_BATCH = 32


@dataclass(frozen=True)
class Caption:
    caption: str
    skeleton: list[str]
    attributes: list[list[str]]  # For each skeleton word, the words that stand before it.


class Captioner:
    """Make one with `Captioner.load`."""

    def __init__(self, encoder: Encoder, decoder: Decoder, tuned: DecodeConfig) -> None:
        self._encoder, self._decoder, self._tuned = encoder, decoder, tuned

    @classmethod
    def load(cls, model: str | os.PathLike[str], *, device: str | None = None) -> Self:
        """Load a run or its `model/` folder, by default onto a GPU if there is one.

        `model` is a folder, an S3 URI, or a Hugging Face repository: `owner/name[@revision]`.
        Where `owner` is also a local folder, the repository is written `hf://owner/name`.
        """
        return cls(*load_model(model, device))

    def caption(
        self, images: ImageLike | Iterable[ImageLike], **settings: float | None
    ) -> list[Caption]:
        """A caption for each image: a path, a file's bytes, a PIL image or an array.

        An array, of numpy or torch, is [H, W], [H, W, C] or [C, H, W]: grey, RGB or RGBA, in uint8
        or in floats from 0 to 1. One with four axes is a batch.

        `settings` override the tuned ones: skeleton_gamma (how many things are named),
        attribute_gamma (how richly each is described), skeleton_beam, attribute_beam,
        skeleton_words and attribute_words. For paragraphs, also stop_threshold (higher writes more
        sentences) and sentences (the most).
        """
        chosen = self._tuned.updated(**settings)
        stream = each_pixels(images, self._encoder.config)
        captions = []
        while batch := list(itertools.islice(stream, _BATCH)):
            features = self._encoder.encode(np.stack(batch))
            for parts in (found.parts for found in self._decoder.decode(features, chosen)):
                captions.append(Caption(parts.text(), parts.skeleton, parts.attributes))
        return captions
