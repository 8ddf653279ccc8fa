"""Words to ids and back, and captions as padded arrays. The data readers use it without torch.

A rare word is two tokens: its row and its column in a table of the rare words (Li et al. 2016).
That adds 2√N ids for N words in any script, and unlike subwords it cannot misspell.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import numpy as np
import pyarrow as pa

from raycap.config import TextConfig, WordCounts
from raycap.errors import RaycapError
from raycap.models.generation.config import PAD, SpecialTokens
from raycap.text.decompose import (
    TRAILING_WORDS,
    Decomposition,
    ParsedCaption,
    with_trailing_attributes,
)
from raycap.text.style import align, may_have_signs, unsigned, word_of

END, START, UNKNOWN = 0, 1, 2
SPECIAL_TOKENS = SpecialTokens(end=END, suppressed=(START, UNKNOWN))
_SPECIAL = ("<end>", "<start>", "<unknown>")
_IDS = pa.list_(pa.int32())
_SENTENCE = pa.struct({"place": pa.int32(), "skeleton": _IDS, "attributes": pa.list_(_IDS)})


class Vocabulary:
    """Ids are of the special tokens, the whole words, the table's rows, and then its columns."""

    def __init__(self, words: Iterable[str], rare: Iterable[str] = ()) -> None:
        self.words, self.rare = list(words), list(rare)
        self._tokens = [*_SPECIAL, *self.words]
        width = math.ceil(math.sqrt(len(self.rare)))
        height = math.ceil(len(self.rare) / max(width, 1))
        self.rows = range(len(self._tokens), len(self._tokens) + height)
        self.columns = range(self.rows.stop, self.rows.stop + width)
        self._ids = {word: [index] for index, word in enumerate(self.words, len(_SPECIAL))}
        for place, word in enumerate(self.rare):
            self._ids[word] = [self.rows[place // width], self.columns[place % width]]

    @classmethod
    def from_counts(cls, counts: Mapping[str, int], threshold: int, rare: bool = False) -> Self:
        """The words seen at least `threshold` times, commonest first. With `rare`, the rest too."""
        kept = (word for word, count in counts.items() if count >= threshold)
        # In alphabetical order, a row's words often share their stem.
        others = sorted(word for word, count in counts.items() if rare and 0 < count < threshold)
        return cls(sorted(kept, key=lambda word: (-counts[word], word)), others)

    def __len__(self) -> int:
        return self.columns.stop

    def ids_of(self, word: str) -> list[int]:
        return self._ids.get(word) or [UNKNOWN]

    def encode(self, words: Iterable[str]) -> list[int]:
        return [index for word in words for index in self.ids_of(word)]

    def decode(self, ids: Iterable[int]) -> list[str]:
        words, row = [], 0
        for index in ids:
            if index in self.rows:
                row = index - self.rows.start
            elif index in self.columns:
                place = row * len(self.columns) + index - self.columns.start
                words.append(self.rare[min(place, len(self.rare) - 1)])  # The last row is short.
            elif index not in (END, PAD):
                words.append(self._tokens[index])
        return words

    def decode_phrases(self, ids: list[int]) -> list[list[str]]:
        """The words before each END. Without any, the ids are one phrase."""
        ends = [place for place, index in enumerate(ids) if index == END] or [len(ids)]
        return [self.decode(ids[start:stop]) for start, stop in pairwise([0, *ends])]

    def ends_word(self, ids: Any) -> Any:
        """In an array or a tensor: true for a whole word, and for a rare word's second token."""
        return (ids >= UNKNOWN) & ~is_in(ids, self.rows)


def is_in(ids: Any, span: range) -> Any:
    return (ids >= span.start) & (ids < span.stop)


# By part: "skeleton", and for a skeleton model also "attributes".
Vocabularies = dict[str, Vocabulary]


def all_words(counts: WordCounts) -> Counter[str]:
    return Counter(counts["skeleton"]) + Counter(counts["attributes"])


def build_vocabularies(
    counts: WordCounts, text: TextConfig, flat: bool, trailing_attributes: bool = False
) -> Vocabularies:
    signed: Counter[str] = Counter()
    if text.written:
        for form, count in counts.get("forms", {}).items():
            word = word_of(form)
            if unsigned(word) != word:
                signed[word] += count
    words = signed + (all_words(counts) if flat else Counter(counts["skeleton"]))
    made = {"skeleton": Vocabulary.from_counts(words, text.skeleton_threshold, text.rare_words)}
    if not (made["skeleton"].words or made["skeleton"].rare):
        raise RaycapError(
            f"text.skeleton_threshold: no word occurs {text.skeleton_threshold} times in the "
            "training captions. Lower it, or add data."
        )
    if not flat:
        words = signed + Counter(counts["attributes"])
        if trailing_attributes:
            words.update({x: n for x, n in counts["skeleton"].items() if x in TRAILING_WORDS})
        made["attributes"] = Vocabulary.from_counts(
            words, text.attribute_threshold, text.rare_words
        )
    return made


@dataclass(frozen=True)
class Targets:
    """A batch's captions, with a row for each sentence."""

    image: np.ndarray  # [rows] The image that it describes.
    sentence: np.ndarray  # [rows] Its place in its paragraph, or 0.
    skeleton: np.ndarray  # [rows, T] Ids, then END, then PAD.
    attributes: np.ndarray  # [skeleton words, A] Likewise, in reading order. Empty if flat.


@dataclass(frozen=True)
class WordCollator:
    vocabularies: Vocabularies
    max_words: int
    signs: bool = False  # Whether numbers keep theirs.
    trailing_attributes: bool = False

    def __call__(self, captions: Sequence[Sequence[ParsedCaption]]) -> Targets:
        return self.collate(self.tokenize(captions))

    def tokenize(self, captions: Sequence[Sequence[ParsedCaption]]) -> pa.Array:
        """For each image, the sentences of all its captions."""
        images = [
            [
                (place, *self._sentence_ids(parse))
                for caption in of_image
                for place, parse in enumerate(self.sentences(caption))
            ]
            for of_image in captions
        ]
        return pa.array(images, pa.list_(_SENTENCE))

    def collate(self, tokens: pa.Array) -> Targets:
        image = np.arange(len(tokens)).repeat(np.diff(tokens.offsets.to_numpy()))
        place, skeleton, attributes = _elements(tokens).flatten()
        sentence = place.to_numpy().astype(np.int64)
        return Targets(image, sentence, _padded(skeleton), _padded(_elements(attributes)))

    def sentences(self, caption: ParsedCaption) -> list[Decomposition]:
        """The caption's sentences, as the model learns them."""
        parts, text = caption.parts, caption.written or ""
        found = align(text, parts.words()) if self.signs and may_have_signs(text) else None
        if found:
            parts = parts.with_words(found.words)
        if self.trailing_attributes:
            return list(map(with_trailing_attributes, parts.sentences()))
        return parts.sentences()

    def _sentence_ids(self, parse: Decomposition) -> tuple[list[int], list[list[int]]]:
        if "attributes" not in self.vocabularies:
            return self._ids(parse.words(), "skeleton"), []
        phrases = [self._ids(words, "attributes") for words in parse.attributes[: self.max_words]]
        return self._ids(parse.skeleton, "skeleton"), phrases

    def _ids(self, words: list[str], part: str) -> list[int]:
        """A truncated sequence gets no END, which would teach the model to stop early."""
        ids = self.vocabularies[part].encode(words[: self.max_words])
        return ids if len(words) > self.max_words else [*ids, END]


def padded(sequences: Sequence[Sequence[int]]) -> np.ndarray:
    return _padded(pa.array(sequences, _IDS))


def _elements(lists: pa.ListArray) -> pa.Array:
    """As `lists.flatten()`, without the cost of calling a compute kernel."""
    offsets = lists.offsets.to_numpy()
    return lists.values[offsets[0] : offsets[-1]]


def _padded(sequences: pa.ListArray) -> np.ndarray:
    lengths = np.diff(sequences.offsets.to_numpy())
    is_real = np.arange(lengths.max(initial=0)) < lengths[:, None]
    ids = np.full(is_real.shape, PAD, np.int64)
    ids[is_real] = _elements(sequences).to_numpy()
    return ids
