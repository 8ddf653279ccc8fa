"""Scores as functions of sums over images, which lets a resample be one matrix product."""

from collections.abc import Iterator

import numpy as np

from raycap.metrics.meteor import meteor_of
from raycap.metrics.ngrams import bleu_of

RESAMPLES = 2000
_AT_ONCE = 100

# By a score's full name, such as test.CIDEr: [images, counts]. BLEU's four share test.Bleu.
Counts = dict[str, np.ndarray]


def averaged(values: np.ndarray) -> np.ndarray:
    """The counts of a mean over the images whose value is not NaN."""
    values = np.asarray(values, float)
    return np.stack([np.nan_to_num(values), ~np.isnan(values)], axis=1)


def scores_of(name: str, sums: np.ndarray) -> dict[str, np.ndarray]:
    """The scores that `sums` [..., counts] of the counts with that name stand for."""
    if name.endswith(".Bleu"):
        orders = np.moveaxis(bleu_of(sums), -1, 0)
        return {f"{name}_{order}": values for order, values in enumerate(orders, 1)}
    if name.endswith(".METEOR"):
        return {name: meteor_of(sums)}
    return {name: sums[..., 0] / np.where(sums[..., 1] > 0, sums[..., 1], np.nan)}


def resampled(counts: Counts) -> dict[str, np.ndarray]:
    """Each score on each resample. Runs on equally many images get the same resamples."""
    images = len(next(iter(counts.values())))
    sums = [{name: weights @ rows for name, rows in counts.items()} for weights in _weights(images)]
    return {
        score: values
        for name in counts
        for score, values in scores_of(name, np.concatenate([s[name] for s in sums])).items()
    }


def interval(values: np.ndarray) -> tuple[float, float]:
    """The central 95%."""
    low, high = np.nanpercentile(values, [2.5, 97.5]).tolist()
    return low, high


def _weights(images: int) -> Iterator[np.ndarray]:
    random = np.random.default_rng(0)
    for _ in range(RESAMPLES // _AT_ONCE):
        yield random.multinomial(images, np.full(images, 1 / images), _AT_ONCE).astype(float)
