"""Which of an image's tagged objects a caption names, and which it invents."""

from collections.abc import Collection, Iterable, Sequence

import numpy as np

from raycap.metrics.bootstrap import Counts
from raycap.text.lexicon import plural
from raycap.text.tokens import normalise

# SketchyScene tags them all "people", and asks its writers for the more exact word.
_PEOPLE = ("people", "person", "man", "woman", "boy", "girl", "child", "kid", "lady", "baby")


class TagFinder:
    """Finds known tags in a text, singular or plural. The longest wins: a hot dog is no dog."""

    def __init__(self, tags: Iterable[str]) -> None:
        spelled = {tag: tuple(words) for tag in sorted(tags) if (words := normalise(tag))}
        # Keyed by the plural, so that singular and plural forms both match.
        self._tag_of = {_in_plural(words): tag for tag, words in spelled.items()}
        if people := next((tag for tag in ("people", "person") if tag in spelled), None):
            self._tag_of = {(plural(word),): people for word in _PEOPLE} | self._tag_of
        self._longest = max(map(len, self._tag_of), default=1)

    def __call__(self, text: str) -> set[str]:
        words, found, start = normalise(text), set(), 0
        while start < len(words):
            spans = (tuple(words[start : start + n]) for n in range(self._longest, 0, -1))
            match = next((span for span in spans if _in_plural(span) in self._tag_of), None)
            if match:
                found.add(self._tag_of[_in_plural(match)])
            start += len(match) if match else 1
        return found


def _in_plural(words: tuple[str, ...]) -> tuple[str, ...]:
    return (*words[:-1], plural(words[-1]))


def tag_counts(
    captions: Sequence[str], tags: Sequence[Collection[str]], known: Iterable[str]
) -> Counts:
    """Images without tags are ignored. Only `known` tags can count as invented (hallucinated)."""
    find, rows = TagFinder({*known, *(tag for own in tags for tag in own)}), []
    for caption, own in zip(captions, tags, strict=True):
        there = set().union(*map(find, own))
        said = find(caption) if own else set()
        rows.append([len(said & there), len(there), len(said - there), len(said), bool(own)])
    counts = np.array(rows, float)
    return {
        "tags.named": counts[:, [0, 1]],
        "tags.invented": counts[:, [2, 3]],
        "tags.named_per_caption": counts[:, [0, 4]],
        "tags.invented_per_caption": counts[:, [2, 4]],
    }
