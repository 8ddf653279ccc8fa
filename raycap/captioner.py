"""Captioning images with a trained model, in this process and without Ray."""

import itertools
import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from PIL import Image

from raycap.config import DecodeConfig
from raycap.data.images import pixels
from raycap.data.samples import BadSample
from raycap.errors import RaycapError
from raycap.models.decoders import Decoder
from raycap.models.devices import best_device
from raycap.models.encoder import Encoder
from raycap.models.folder import ModelFolder
from raycap.storage import Location

ImageLike = str | os.PathLike[str] | bytes | Image.Image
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
        """Load a run or its `model/` folder, by default onto a GPU if there is one."""
        folder = ModelFolder.find(Location.of(model))
        try:
            target = torch.empty(0, device=device or best_device()).device
        except (RuntimeError, AssertionError) as error:
            raise RaycapError(f"device {device!r}: torch cannot use it here: {error}") from error
        decoder, tuned = folder.decoder().to(target), folder.decoding()
        return cls(Encoder.load(folder.encoder).to(target), decoder, tuned)

    def caption(
        self, images: ImageLike | Iterable[ImageLike], **settings: float | None
    ) -> list[Caption]:
        """A caption for each image: a path, a file's bytes or a PIL image.

        `settings` override the tuned ones: skeleton_gamma (how many things are named),
        attribute_gamma (how richly each is described), skeleton_beam, attribute_beam,
        skeleton_words and attribute_words. For paragraphs, also stop_threshold (higher writes more
        sentences) and sentences (the most).
        """
        chosen = self._tuned.updated(**settings)
        alone = isinstance(images, str | os.PathLike | bytes | Image.Image)
        numbered = enumerate([images] if alone else images)  # type: ignore[arg-type]
        captions = []
        while batch := list(itertools.islice(numbered, _BATCH)):
            features = self._encoder.encode(np.stack([self._pixels(*item) for item in batch]))
            for parts in (found.parts for found in self._decoder.decode(features, chosen)):
                captions.append(Caption(parts.text(), parts.skeleton, parts.attributes))
        return captions

    def _pixels(self, number: int, image: object) -> np.ndarray:
        name = f"images[{number}]"
        if isinstance(image, str | os.PathLike):
            name, image = str(image), Location.of(image).read_bytes()
        if not isinstance(image, bytes | Image.Image):
            raise RaycapError(f"{name}: a {type(image).__name__} is no path, bytes or PIL image.")
        try:
            return pixels(image, self._encoder.config)
        except BadSample as error:
            raise RaycapError(f"{name}: {error}.") from error
