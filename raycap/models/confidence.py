"""How far to trust a caption, and the calibration in `model/` that says so.

Two signs go into it: the caption's log-probability per word, and how familiar the image is. A
decoder alone is no guide to strange images: it describes noise as fluently as a photo.
"""

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import Self

import numpy as np
import torch
from pydantic import Field

from raycap.config import Checked, Count
from raycap.config.section import Positive
from raycap.errors import RaycapError
from raycap.models.base import FORMAT_VERSION, CaptionModel
from raycap.models.outputs import Hypothesis
from raycap.models.weights import Checksums, read_tensors, write_tensors
from raycap.storage import Location

CALIBRATION_FILES = _FIT, _PROTOTYPES = "confidence.json", "confidence.safetensors"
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


class Probit(Checked):
    """P(better than the median caption) = Φ(bias + the weighted signs)."""

    images: Count  # Of the validation set that it was fitted to.
    bias: float
    log_p_weight: float
    familiarity_weight: float
    # Validation says nothing of images less familiar than its own, so there confidence fades.
    least_familiar: float
    fade: Positive

    def __call__(self, log_p: float, familiarity: float) -> float:
        z = self.bias + self.log_p_weight * log_p + self.familiarity_weight * familiarity
        beyond = max(self.least_familiar - familiarity, 0) / self.fade
        return NormalDist().cdf(z) * math.exp(-beyond)


class _Stored(Checked):
    key: str
    probit: Probit
    sha256: Checksums = Field(default_factory=dict)


@dataclass(frozen=True)
class Calibration:
    model: CaptionModel
    probit: Probit | None = None
    prototypes: Prototypes | None = None
    key: str = ""  # Of the data and the decoding settings that it was fitted with.

    @property
    def is_fitted(self) -> bool:
        return self.probit is not None

    def confidence(self, features: np.ndarray, caption: Hypothesis) -> float:
        """For one image. If not fitted, it is the geometric mean of the words' probabilities."""
        if self.probit is None:
            return round(math.exp(caption.log_p_per_word), _DIGITS)
        [familiarity] = self.familiarity(features[None]).tolist()
        return round(self.probit(caption.log_p_per_word, familiarity), _DIGITS)

    def familiarity(self, features: np.ndarray) -> np.ndarray:
        if self.prototypes is None or (embeddings := self.model.embed(features)) is None:
            return np.zeros(len(features))
        return self.prototypes.familiarity(embeddings)

    def save(self, folder: Location) -> None:
        (folder / _FIT).remove()
        if self.probit is None:
            return
        checksums = {}
        if self.prototypes:
            tensors = {name: torch.tensor(x) for name, x in vars(self.prototypes).items()}
            checksums[_PROTOTYPES] = write_tensors(folder / _PROTOTYPES, tensors)
        stored = _Stored(key=self.key, probit=self.probit, sha256=checksums)
        (folder / _FIT).write_json({"format_version": FORMAT_VERSION} | stored.model_dump())

    @classmethod
    def load(cls, folder: Location, model: CaptionModel) -> Self:
        if not (stored := _read(folder)):
            return cls(model)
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
        return cls(model, stored.probit, prototypes, stored.key)


def calibration_key(folder: Location) -> str | None:
    stored = _read(folder)
    return stored.key if stored else None


def _read(folder: Location) -> _Stored | None:
    if not (file := folder / _FIT).is_file():
        return None
    return _Stored.checked(file.read_versioned(FORMAT_VERSION), str(file))
