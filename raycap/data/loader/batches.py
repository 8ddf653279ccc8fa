"""A training batch, and how captions become its targets.

Captions travel as an Arrow array with an element for each image. A `TokenCollator` makes that
array of token ids, once for all epochs. For any other collator it holds the captions themselves,
and the collator is called on each batch.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self, runtime_checkable

import numpy as np
import pyarrow as pa

from raycap.text.decompose import Decomposition, ParsedCaption

Captions = Sequence[Sequence[ParsedCaption]]  # Some for each image.
Collator = Callable[[Captions], Any]  # From each image's captions to targets.

_WORDS = pa.list_(pa.string())
_CAPTION = pa.struct({"written": pa.string(), "skeleton": _WORDS, "attributes": pa.list_(_WORDS)})


@runtime_checkable
class TokenCollator(Protocol):
    """A collator in two halves. It is pickled for the readers, and should need no torch."""

    def tokenize(self, captions: Captions) -> pa.Array:
        """An element for each image, which depends on that image's captions alone."""

    def collate(self, tokens: pa.Array) -> Any:
        """The targets of a batch, from its images' elements."""


def pack_captions(captions: Captions) -> pa.Array:
    rows = [[(x.written, x.parts.skeleton, x.parts.attributes) for x in some] for some in captions]
    return pa.array(rows, pa.list_(_CAPTION))


def unpack_captions(packed: pa.Array) -> list[list[ParsedCaption]]:
    return [
        [
            ParsedCaption(Decomposition(x["skeleton"], x["attributes"]), written=x["written"])
            for x in some
        ]
        for some in packed.to_pylist()
    ]


@dataclass(frozen=True)
class Batch:
    """Features once an image, and all its captions as the model's targets."""

    features: np.ndarray  # fp16 [images, L, D], or in a live phase uint8 [images, S, S, 3].
    targets: Any
    weight: float = 1.0  # 0 for a placeholder.
    references: list[list[ParsedCaption]] | None = None  # For a self-critical reward.
    advantages: np.ndarray | None = None  # [captions] Multiplies each one's loss.
    # What `of` made the targets from, with which `split` makes those of a part.
    captions: Any = None
    collator: Collator | None = None

    @classmethod
    def of(cls, features: np.ndarray, captions: Any, collator: Collator, **fields: Any) -> Self:
        return cls(features, collator(captions), captions=captions, collator=collator, **fields)

    def split(self, parts: int) -> list[Self]:
        """Consecutive micro-batches of nearly equal size: `parts`, or one an image if fewer."""
        images = len(self.features)
        parts = min(parts, images)
        if parts == 1:
            return [self]
        edges = [images * part // parts for part in range(parts + 1)]
        return [self._part(start, stop) for start, stop in itertools.pairwise(edges)]

    def _part(self, start: int, stop: int) -> Self:
        assert self.collator, "Only a batch from Batch.of can be split."
        captions, advantages = self.captions[start:stop], self.advantages
        if advantages is not None:
            first = sum(map(len, self.captions[:start]))
            advantages = advantages[first : first + sum(map(len, captions))]
        return self.of(
            self.features[start:stop],
            captions,
            self.collator,
            weight=self.weight,
            references=self.references and self.references[start:stop],
            advantages=advantages,
        )
