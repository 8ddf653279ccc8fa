"""Runs of words that occur twice in a caption."""

from collections.abc import Sequence


def repeats(words: Sequence[str], size: int) -> int:
    """How many runs of `size` words have occurred before."""
    runs = [tuple(words[start : start + size]) for start in range(len(words) - size + 1)]
    return len(runs) - len(set(runs))


def least_repeating(
    skeleton: list[str], choices: list[list[tuple[list[str], float]]], size: int
) -> list[tuple[list[str], float]]:
    """For each skeleton word in turn, the first of its scored attributes that repeats least."""
    caption: list[str] = []
    chosen = []
    for word, phrases in zip(skeleton, choices, strict=True):
        counts = [repeats([*caption, *attributes, word], size) for attributes, _ in phrases]
        chosen.append(phrases[counts.index(min(counts))])
        caption += [*chosen[-1][0], word]
    return chosen
