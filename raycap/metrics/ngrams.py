# MOVED
# ruff: noqa
from raycap.metrics.scorer import (
    NgramIndex,
    NgramWeights,
    References,
    Words,
    bleu_from_counts,
    score_in_parts,
)  # noqa: F401
