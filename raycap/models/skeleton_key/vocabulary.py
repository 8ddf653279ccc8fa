"""Words to ids and back.

A rare word is two tokens: its row and its column in a table of the rare words (Li et al. 2016).
That adds 2√N ids for N words in any script, and unlike subwords it cannot misspell.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Self

from raycap.config import TextConfig, WordCounts
from raycap.errors import RaycapError
from raycap.models.generation.config import PAD, SpecialTokens
from raycap.text import trailing
from raycap.text.style import unsigned, word_of

END, START, UNKNOWN = 0, 1, 2
SPECIAL_TOKENS = SpecialTokens(end=END, suppressed=(START, UNKNOWN))
_SPECIAL = ("<end>", "<start>", "<unknown>")


class Vocabulary:
    """Ids are of the special tokens, the whole words, the table's rows, and then its columns."""

    def __init__(self, words: Iterable[str], rare: Iterable[str] = ()) -> None:
        self.words, self.rare = list(words), list(rare)
        self._tokens = [*_SPECIAL, *self.words]
        width = math.ceil(math.sqrt(len(self.rare)))
        self.rows = _following(len(self._tokens), math.ceil(len(self.rare) / max(width, 1)))
        self.columns = _following(self.rows.stop, width)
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


# By part: "skeleton", and for a skeleton model also "attributes".
Vocabularies = dict[str, Vocabulary]


def all_words(counts: WordCounts) -> Counter[str]:
    return Counter(counts["skeleton"]) + Counter(counts["attributes"])


def build_vocabularies(
    counts: WordCounts, text: TextConfig, flat: bool, trailing_attributes: bool = False
) -> Vocabularies:
    signed: Counter[str] = Counter()
    for form, count in counts.get("forms", {}).items() if text.written else ():
        if unsigned(word := word_of(form)) != word:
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
            words.update({x: n for x, n in counts["skeleton"].items() if x in trailing.WORDS})
        made["attributes"] = Vocabulary.from_counts(
            words, text.attribute_threshold, text.rare_words
        )
    return made


def _following(start: int, count: int) -> range:
    return range(start, start + count)
