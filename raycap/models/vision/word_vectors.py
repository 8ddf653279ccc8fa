"""Words and images as an image-text model embeds them, and the file that holds them."""

import json
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from raycap.models.weights import read_tensors, write_tensors
from raycap.storage import Location


@dataclass(frozen=True)
class WordVectors:
    words: list[str]
    vectors: Tensor  # [words, channels] The text tower's, of unit length.
    images: Tensor  # [images, channels] The embeddings of a sample of the training images.

    def save(self, file: Location) -> None:
        words = torch.tensor(list(json.dumps(self.words).encode()), dtype=torch.uint8)
        write_tensors(file, vars(self) | {"words": words})

    @classmethod
    def load(cls, file: Location) -> Self:
        stored = read_tensors(file)
        return cls(json.loads(bytes(stored["words"].numpy())), stored["vectors"], stored["images"])
