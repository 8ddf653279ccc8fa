"""ROUGE-L as pycocoevalcap computes it, with the longest common subsequence found bit-parallel."""

from collections.abc import Sequence

_BETA = 1.2


def rouge_l(candidate: Sequence[str], references: Sequence[Sequence[str]]) -> float:
    places: dict[str, int] = {}
    for place, word in enumerate(candidate):
        places[word] = places.get(word, 0) | 1 << place
    common = [_common_length(places, len(candidate), words) for words in references]
    if not any(common):
        return 0.0
    precision = max(common) / len(candidate)
    recall = max(n / len(words) for n, words in zip(common, references, strict=True) if n)
    return (1 + _BETA**2) * precision * recall / (recall + _BETA**2 * precision)


def _common_length(places: dict[str, int], length: int, other: Sequence[str]) -> int:
    """One integer holds a row of the usual table: a zero bit is a place where its value rises."""
    ones = row = (1 << length) - 1
    for word in other:
        if matched := row & places.get(word, 0):
            row = ((row + matched) | (row - matched)) & ones
    return length - row.bit_count()
