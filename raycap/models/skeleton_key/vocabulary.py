"""Words to ids and back."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Self

from raycap.config import TextConfig, WordCounts
from raycap.errors import RaycapError
from raycap.models.generation.config import PAD, SpecialTokens

END, START, UNKNOWN = 0, 1, 2
SPECIAL_TOKENS = SpecialTokens(end=END, suppressed=(START, UNKNOWN))
_SPECIAL = ("<end>", "<start>", "<unknown>")


class Vocabulary:
    def __init__(self, words: Iterable[str]) -> None:
        self.words = list(words)
        self._tokens = [*_SPECIAL, *self.words]
        self._ids = {word: index for index, word in enumerate(self.words, len(_SPECIAL))}

    @classmethod
    def from_counts(cls, counts: Mapping[str, int], threshold: int) -> Self:
        """The words seen at least `threshold` times, commonest first."""
        kept = (word for word, count in counts.items() if count >= threshold)
        return cls(sorted(kept, key=lambda word: (-counts[word], word)))

    def __len__(self) -> int:
        return len(self._tokens)

    def encode(self, words: Iterable[str]) -> list[int]:
        return [self._ids.get(word, UNKNOWN) for word in words]

    def decode(self, ids: Iterable[int]) -> list[str]:
        return [self._tokens[index] for index in ids if index not in (END, PAD)]


# By part: "skeleton", and for a skeleton model also "attributes".
Vocabularies = dict[str, Vocabulary]


def all_words(counts: WordCounts) -> Counter[str]:
    return Counter(counts["skeleton"]) + Counter(counts["attributes"])


def build_vocabularies(counts: WordCounts, text: TextConfig, flat: bool) -> Vocabularies:
    words = all_words(counts) if flat else counts["skeleton"]
    made = {"skeleton": Vocabulary.from_counts(words, text.skeleton_threshold)}
    if not made["skeleton"].words:
        raise RaycapError(
            f"text.skeleton_threshold: no word occurs {text.skeleton_threshold} times in the "
            "training captions. Lower it, or add data."
        )
    if not flat:
        made["attributes"] = Vocabulary.from_counts(counts["attributes"], text.attribute_threshold)
    return made
