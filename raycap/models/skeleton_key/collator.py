"""Captions as padded arrays of word ids. It runs in the data readers, which load no torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, chain

import numpy as np

from raycap.models.generation.config import PAD
from raycap.models.skeleton_key.vocabulary import END, Vocabularies
from raycap.text.decompose import Decomposition, ParsedCaption, with_trailing_attributes
from raycap.text.style import align, may_have_signs


@dataclass(frozen=True)
class Targets:
    """A row for each sentence."""

    image: np.ndarray  # [rows] The image that it describes.
    sentence: np.ndarray  # [rows] Its place in its paragraph, or 0.
    skeleton: np.ndarray  # [rows, T] Ids, then END, then PAD.
    attributes: np.ndarray  # [rows, T, A] Likewise at each word's last token; empty if flat.


@dataclass(frozen=True)
class WordCollator:
    vocabularies: Vocabularies
    max_words: int
    signs: bool = False  # Whether numbers keep theirs.
    trailing_attributes: bool = False

    def __call__(self, captions: Sequence[Sequence[ParsedCaption]]) -> Targets:
        texts = [(n, self.sentences(text)) for n, own in enumerate(captions) for text in own]
        parses = [parse for _, text in texts for parse in text]
        image, place = np.array([(n, place) for n, text in texts for place in range(len(text))]).T
        flat = "attributes" not in self.vocabularies
        sentences = [parse.words() if flat else parse.skeleton for parse in parses]
        skeleton = _padded([self._ids(words, "skeleton") for words in sentences])
        if flat:
            return Targets(image, place, skeleton, np.empty((*skeleton.shape, 0), np.int64))
        return Targets(image, place, skeleton, self._attribute_ids(parses, skeleton.shape[1]))

    def sentences(self, caption: ParsedCaption) -> list[Decomposition]:
        """As the model learns them."""
        parts, text = caption.parts, caption.written or ""
        if self.signs and may_have_signs(text) and (found := align(text, parts.words())):
            parts = parts.with_words(found.words)
        if self.trailing_attributes:
            return list(map(with_trailing_attributes, parts.sentences()))
        return parts.sentences()

    def _ids(self, words: list[str], part: str) -> list[int]:
        """A truncated sequence gets no END, which would teach the model to stop early."""
        ids = self.vocabularies[part].encode(words[: self.max_words])
        return ids + [END] * (len(words) <= self.max_words)

    def _attribute_ids(self, parses: list[Decomposition], steps: int) -> np.ndarray:
        ids_of = self.vocabularies["skeleton"].ids_of
        phrases = [
            (row, end - 1, self._ids(words, "attributes") if words else [END])
            for row, parse in enumerate(parses)
            for end, words in zip(
                accumulate(len(ids_of(word)) for word in parse.skeleton),
                parse.attributes[: self.max_words],
                strict=False,
            )
        ]
        rows, times, sequences = zip(*phrases, strict=True)
        padded = _padded(sequences)
        ids = np.full((len(parses), steps, padded.shape[1]), PAD, np.int64)
        ids[rows, times] = padded
        return ids


def _padded(sequences: Sequence[list[int]]) -> np.ndarray:
    lengths = np.array(list(map(len, sequences)))
    padded = np.full((len(sequences), lengths.max()), PAD, np.int64)
    padded[np.arange(lengths.max()) < lengths[:, None]] = list(chain.from_iterable(sequences))
    return padded
