"""Awkward text, and a short notation for decompositions."""

import random

from raycap.text.decompose import Decomposition

AWKWARD = [
    "",
    " \t\n",
    "?!... ,",
    "🐕 🎉",
    "一只狗在草地上跑。",
    "a\0dog",
    "a \ud83d dog",
    "'s",
    "the",
    "(a dog) -LRB- <s> <pause>",
    "a red dog runs . " * 60,
    "x" * 2000,
]
_PIECES = [
    *"aAsStnNdoOJ'''..--/_,:019    \0\u2019\u0130Σ\u0308\u030c\u200dé中!&(\udc80🐕",
    *["n't", "can", "not", "Mr", "'s", "ma'am", " a ", " dog ", " and ", " while ", " red "],
]


def random_texts(count: int) -> list[str]:
    rng = random.Random(0)
    return ["".join(rng.choices(_PIECES, k=rng.randint(1, 14))) for _ in range(count)]


def show(parse: Decomposition) -> str:
    """Write each skeleton word that has attributes as "[attributes word]"."""
    pairs = zip(parse.skeleton, parse.attributes, strict=True)
    return " ".join(f"[{' '.join(before)} {word}]" if before else word for word, before in pairs)
