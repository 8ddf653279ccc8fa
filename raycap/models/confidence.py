"""How far to trust a caption, and the calibration in `model/` that says so.

It weighs the caption's log-probability, in all and per word, how familiar the image is, and how
well the encoder finds the words to fit it. A decoder alone is a poor guide to strange images: it
describes noise almost as fluently as a photo.
"""

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple, Self

import numpy as np
import torch
from pydantic import Field

from raycap.config import Checked, Count
from raycap.config.section import Positive
from raycap.errors import RaycapError
from raycap.migrations import read_stored, write_stored
from raycap.models.base import CaptionModel
from raycap.models.outputs import Hypothesis
from raycap.models.weights import Checksums, read_tensors, write_tensors
from raycap.storage import Location

_FIT, _PROTOTYPES = "confidence.json", "confidence.safetensors"
CALIBRATION_FILES = _FIT, _PROTOTYPES
_NEAREST = 3
_DIGITS = 4


@dataclass(frozen=True)
class Prototypes:
    """The training images' embeddings, clustered."""

    centre: np.ndarray  # [channels]
    directions: np.ndarray  # [prototypes, channels] From the centre, of unit length.

    def familiarity(self, embeddings: np.ndarray) -> np.ndarray:
        """For each image, its mean cosine with the nearest few."""
        cosines = unit(embeddings - self.centre) @ self.directions.T
        return np.sort(cosines, axis=1)[:, -_NEAREST:].mean(1)


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)


class Signals(NamedTuple):
    log_p: float
    log_p_per_word: float
    familiarity: float
    word_cosine: float


class Probit(Checked):
    """P(better than the median caption) = Φ(bias + the weighted signals)."""

    images: Count  # Of the validation set that it was fitted to.
    bias: float
    weights: tuple[float, float, float, float]
    # Validation says nothing of images less familiar than its own, so there confidence fades.
    least_familiar: float
    fade: Positive

    def __call__(self, signals: Signals) -> float:
        z = self.bias + float(np.dot(self.weights, signals))
        beyond = max(self.least_familiar - signals.familiarity, 0) / self.fade
        return NormalDist().cdf(z) * math.exp(-beyond)


class _Stored(Checked):
    probit: Probit
    sha256: Checksums = Field(default_factory=dict)


@dataclass(frozen=True)
class Calibration:
    model: CaptionModel
    probit: Probit | None = None
    prototypes: Prototypes | None = None

    @property
    def is_fitted(self) -> bool:
        return self.probit is not None

    def confidence(self, features: np.ndarray, caption: Hypothesis) -> float:
        """One caption's confidence. If not fitted: the geometric mean of its words' chances."""
        signals = self.signals(features, caption)
        value = self.probit(signals) if self.probit else math.exp(signals.log_p_per_word)
        return round(value, _DIGITS)

    def signals(self, features: np.ndarray, caption: Hypothesis) -> Signals:
        log_p = min(caption.score if caption.log_p is None else caption.log_p, 0)
        per_word = log_p / (len(caption.parts.words()) + 1)  # With the end.
        word_cosine = self.model.word_cosine(features, caption)
        return Signals(log_p, per_word, self._familiarity(features), word_cosine)

    def _familiarity(self, features: np.ndarray) -> float:
        if self.prototypes is None or (embeddings := self.model.embed(features[None])) is None:
            return 0.0
        return float(self.prototypes.familiarity(embeddings).item())

    def save(self, folder: Location) -> None:
        assert self.probit
        (folder / _FIT).remove()  # Until both files are new, the model is uncalibrated.
        checksums = {}
        if self.prototypes:
            tensors = {name: torch.tensor(x) for name, x in vars(self.prototypes).items()}
            checksums[_PROTOTYPES] = write_tensors(folder / _PROTOTYPES, tensors)
        stored = _Stored(probit=self.probit, sha256=checksums)
        write_stored(folder / _FIT, stored.model_dump())

    @classmethod
    def load(cls, folder: Location, model: CaptionModel) -> Self:
        if not is_calibrated(folder):
            return cls(model)
        stored = _Stored.checked(read_stored(folder / _FIT), str(folder / _FIT))
        prototypes = None
        if stored.sha256:
            tensors = read_tensors(folder / _PROTOTYPES, stored.sha256)
            prototypes = Prototypes(**{name: x.numpy() for name, x in tensors.items()})
            blank = model.embed(np.ones((1, *model.shape), np.float16))
            if blank is None or blank.shape[1:] != prototypes.centre.shape:
                raise RaycapError(
                    f"{folder / _FIT}: belongs to another model. Delete it, or copy the folder "
                    "again."
                )
        return cls(model, stored.probit, prototypes)


def is_calibrated(folder: Location) -> bool:
    return (folder / _FIT).is_file()
