"""A caption as a model wrote it."""

from dataclasses import dataclass

import numpy as np

from raycap.text.decompose import Decomposition


@dataclass(frozen=True)
class Hypothesis:
    parts: Decomposition
    score: float  # Eq. 7, summed over the skeleton and its attributes.
    attention: np.ndarray  # [skeleton words, L] Post-word α if the model uses it, else pre-word.


def best_first(captions: list[Hypothesis]) -> list[Hypothesis]:
    """Each text once: two skeletons can merge into the same caption."""
    distinct: dict[str, Hypothesis] = {}
    for caption in sorted(captions, key=lambda caption: -caption.score):
        distinct.setdefault(caption.parts.text(), caption)
    return list(distinct.values())
