"""What the overlap metrics do not show of test captions.

Which of an image's tagged objects a caption names and which it invents, and how well confidence
tells good captions from bad ones.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np

from raycap.metrics.coco_eval import Counts
from raycap.text.lexicon import plural
from raycap.text.tokens import normalise

MIN_IMAGES = 10  # For `quality_by_confidence`.
_FIFTHS, _STEPS = 5, 20
# SketchyScene tags them all "people", and asks its writers for the more exact word.
_PEOPLE = ("people", "person", "man", "woman", "boy", "girl", "child", "kid", "lady", "baby")


class TagFinder:
    """Finds known tags in a text, singular or plural. The longest wins: a hot dog is no dog."""

    def __init__(self, tags: Iterable[str]) -> None:
        spelled = {tag: words for tag in sorted(tags) if (words := normalise(tag))}
        # Keyed by the plural, so that singular and plural forms both match.
        self._tag_of = {_in_plural(words): tag for tag, words in spelled.items()}
        if people := next((tag for tag in ("people", "person") if tag in spelled), None):
            self._tag_of = {(plural(word),): people for word in _PEOPLE} | self._tag_of
        self._longest = max(map(len, self._tag_of), default=1)

    def __call__(self, text: str) -> set[str]:
        words = normalise(text)
        found, start = set(), 0
        while start < len(words):
            for end in range(min(start + self._longest, len(words)), start, -1):
                if tag := self._tag_of.get(_in_plural(words[start:end])):
                    found.add(tag)
                    break
            start = end
        return found


def _in_plural(words: list[str]) -> tuple[str, ...]:
    return (*words[:-1], plural(words[-1]))


def tag_counts(
    captions: Sequence[str], tags: Sequence[Collection[str]], known: Iterable[str]
) -> Counts:
    """Images without tags are ignored. Only `known` tags can count as invented (hallucinated)."""
    find = TagFinder(set(known).union(*tags))
    rows = []
    for caption, tagged in zip(captions, tags, strict=True):
        there = set().union(*map(find, tagged))
        said = find(caption) if tagged else set()
        rows.append([len(said & there), len(there), len(said - there), len(said), bool(tagged)])
    counts = np.array(rows, float)
    return {
        "tags.named": counts[:, [0, 1]],
        "tags.invented": counts[:, [2, 3]],
        "tags.named_per_caption": counts[:, [0, 4]],
        "tags.invented_per_caption": counts[:, [2, 4]],
    }


def quality_by_confidence(confidences: np.ndarray, ciders: np.ndarray) -> dict[str, Any]:
    """`fifths` and `kept` both begin with the most confident captions."""
    order = np.argsort(-confidences, kind="stable")
    fifths = [
        {
            "confidence": float(confidences[rows].mean()),
            "CIDEr": float(ciders[rows].mean()),
            "above_median": float((ciders[rows] > np.median(ciders)).mean()),
        }
        for rows in np.array_split(order, _FIFTHS)
    ]
    counts = np.unique(np.ceil(np.arange(1, _STEPS + 1) * len(order) / _STEPS).astype(int))
    kept = [
        {
            "share": count / len(order),
            "min_confidence": float(confidences[order[count - 1]]),
            "CIDEr": float(ciders[order[:count]].mean()),
        }
        for count in counts.tolist()
    ]
    return {"fifths": fifths, "kept": kept}
