"""Fitting a model's confidence to the CIDEr of its validation captions."""

from dataclasses import replace
from statistics import NormalDist

import numpy as np

from raycap.config import DecodeConfig
from raycap.data.cache import Block, with_readers
from raycap.metrics.scorer import Scorer
from raycap.models.base import CaptionModel
from raycap.models.confidence import Calibration, Probit, Prototypes, Signals, unit

MIN_IMAGES = 20
_PROTOTYPES, _IMAGES_A_PROTOTYPE, _KMEANS_ROUNDS = 256, 2, 10
# On few images a weight may come out negative by chance, so each is drawn towards a small one.
_PRIOR_WEIGHT, _PRIOR_IMAGES, _LEAST_WEIGHT = 0.1, 20, 0.02
_UNFAMILIAR_SHARE = 0.02
_FADE = 0.5  # In standard deviations of the validation images' familiarity.
_TINY = 1e-3


def calibrate(
    model: CaptionModel, settings: DecodeConfig, train: list[Block], validation: list[Block]
) -> Calibration:
    """`train` is a sample of the training images. Features are held a block at a time."""
    embedded = (model.embed(block.read(reader).features) for block, reader in with_readers(train))
    embeddings = [rows for rows in embedded if rows is not None]
    unfitted = Calibration(model, None, cluster(np.concatenate(embeddings)) if embeddings else None)
    captions, references = [], []
    signals: list[Signals] = []
    for samples in (block.read(reader) for block, reader in with_readers(validation)):
        generated = model.generate_best(samples.features, settings)
        captions += generated
        signals += map(unfitted.signals, samples.features, generated)
        references += [[parts.words() for parts in row.parses] for row in samples.parsed]
    _, ciders = Scorer(references).index.score([caption.parts.words() for caption in captions])
    return replace(unfitted, probit=fit_probit(signals, ciders))


def cluster(embeddings: np.ndarray) -> Prototypes:
    """Spherical k-means."""
    centre = embeddings.mean(0)
    points = unit(embeddings - centre)
    count = min(max(len(points) // _IMAGES_A_PROTOTYPE, 1), _PROTOTYPES)
    directions = points[np.linspace(0, len(points) - 1, count, dtype=int)]
    for _ in range(_KMEANS_ROUNDS):
        sums = _TINY * directions  # One without members stays where it is.
        np.add.at(sums, (points @ directions.T).argmax(1), points)
        directions = unit(sums)
    return Prototypes(centre, directions)


def fit_probit(signals: list[Signals], ciders: np.ndarray) -> Probit:
    """Ridge regression on the ranks' normal scores, which tell more than "above the median"."""
    rows, target = np.array(signals), _normal_scores(ciders)
    mean, spread = rows.mean(0), rows.std(0).clip(_TINY)
    standard = (rows - mean) / spread
    gram = standard.T @ standard + _PRIOR_IMAGES * np.eye(len(mean))
    weights = np.linalg.solve(gram, standard.T @ target + _PRIOR_IMAGES * _PRIOR_WEIGHT)
    weights = weights.clip(_LEAST_WEIGHT)
    weights = weights / (target - standard @ weights).std(ddof=len(weights)).clip(0.3) / spread
    return Probit(
        images=len(ciders),
        bias=-weights @ mean,
        weights=tuple(weights),
        least_familiar=np.quantile([one.familiarity for one in signals], _UNFAMILIAR_SHARE),
        fade=_FADE * Signals(*spread).familiarity,
    )


def _normal_scores(values: np.ndarray) -> np.ndarray:
    """Equal values share their mean rank."""
    ordered = np.sort(values)
    ranks = (ordered.searchsorted(values, "left") + ordered.searchsorted(values, "right")) / 2
    return np.array([NormalDist().inv_cdf(share) for share in ranks / len(values)])
