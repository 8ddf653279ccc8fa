"""Bootstrap intervals. Each score is a function of per-image sums, so resampling is a matmul."""

import numpy as np

from raycap.metrics.meteor import meteor_from_counts
from raycap.metrics.ngrams import bleu_from_counts

RESAMPLES = 2000
_AT_ONCE = 100

# By a score's full name, such as test.CIDEr: [images, counts]. BLEU's four share test.Bleu.
Counts = dict[str, np.ndarray]


def mean_counts(values: np.ndarray) -> np.ndarray:
    """Per-image (sum, count) rows for a mean that ignores NaN values."""
    values = np.asarray(values, float)
    return np.stack([np.nan_to_num(values), ~np.isnan(values)], axis=1)


def scores_of(name: str, sums: np.ndarray) -> dict[str, np.ndarray]:
    """Compute the scores called `name` from counts summed over images, [..., counts]."""
    if name.endswith(".Bleu"):
        orders = np.moveaxis(bleu_from_counts(sums), -1, 0)
        return {f"{name}_{order}": values for order, values in enumerate(orders, 1)}
    if name.endswith(".METEOR"):
        return {name: meteor_from_counts(sums)}
    return {name: sums[..., 0] / np.where(sums[..., 1] > 0, sums[..., 1], np.nan)}


def bootstrap_scores(counts: Counts) -> dict[str, np.ndarray]:
    """Each score on each resample. Runs on equally many images get the same resamples."""
    images = len(next(iter(counts.values())))
    random, sums = np.random.default_rng(0), []
    for _ in range(RESAMPLES // _AT_ONCE):
        weights = random.multinomial(images, np.full(images, 1 / images), _AT_ONCE).astype(float)
        sums.append({name: weights @ rows for name, rows in counts.items()})
    scores: dict[str, np.ndarray] = {}
    for name in counts:
        scores |= scores_of(name, np.concatenate([chunk[name] for chunk in sums]))
    return scores


def confidence_interval(values: np.ndarray) -> tuple[float, float]:
    """The 95% percentile interval."""
    low, high = np.nanpercentile(values, [2.5, 97.5]).tolist()
    return low, high
