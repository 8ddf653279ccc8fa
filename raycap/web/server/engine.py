"""The model's side of the server: a batch of requests in, a result for each out."""

import math
from collections import defaultdict
from dataclasses import asdict, dataclass
from typing import Self

import numpy as np
from cachetools import LRUCache

from raycap.captioner import ScoredCaption
from raycap.config import DecodeConfig
from raycap.models.loading import LoadedModel, find_model, load_model
from raycap.models.outputs import Hypothesis, as_asked
from raycap.web.server.schema import Attention, Scored
from raycap.web.server.sliders import Sliders

_CACHE_BYTES = 128_000_000
_CACHE_IMAGES = 4096


@dataclass
class CaptionJob:
    """It comes with the image's pixels, or with features from an earlier request."""

    settings: DecodeConfig
    pixels: np.ndarray | None = None
    features: np.ndarray | None = None
    count: int = 1


class Engine:
    def __init__(self, model: LoadedModel, sliders: Sliders | None = None) -> None:
        self.encoder, self.model, self.tuned, self.calibration = model
        self.sliders = sliders or Sliders()
        self.images_encoded = self.encoder_batches = 0
        image_bytes = 2 * math.prod(self.model.shape)
        images = min(max(_CACHE_BYTES // image_bytes, 1), _CACHE_IMAGES)
        self.cache = LRUCache[str, np.ndarray](images)  # Only the event loop's thread uses it.

    @classmethod
    def load(cls, model: str, device: str | None, prompt: str | None = None) -> Self:
        folder = find_model(model)
        loaded = load_model(str(folder.place), device)
        return cls(loaded._replace(tuned=loaded.tuned.updated(prompt=prompt)), Sliders.of(folder))

    def run(self, jobs: list[CaptionJob]) -> list[list[Hypothesis] | Exception]:
        """Fills in each job's features. A job that fails costs the others nothing but time."""
        try:
            self._encode([job for job in jobs if job.features is None])
        except Exception as error:  # Such as a GPU's memory, which may suffice for each alone.
            return [error] if len(jobs) == 1 else [self.run([job])[0] for job in jobs]
        groups: defaultdict[tuple[DecodeConfig, int], list[int]] = defaultdict(list)
        for number, job in enumerate(jobs):
            groups[job.settings, job.count].append(number)
        found: dict[int, list[Hypothesis] | Exception] = {}
        for numbers in groups.values():
            found |= zip(numbers, self._generate([jobs[n] for n in numbers]), strict=True)
        return [found[number] for number in range(len(jobs))]

    def scored(self, features: np.ndarray, found: list[Hypothesis]) -> list[Scored]:
        """One image's captions, with their confidence and keywords."""
        confidence, calibrated = self.calibration.confidence, self.calibration.is_fitted
        captions = (ScoredCaption.of(one, confidence(features, one), calibrated) for one in found)
        return [Scored(**asdict(caption)) for caption in captions]

    def attention(self, found: Hypothesis) -> Attention | None:
        if not self.model.has_attention:
            return None
        # The transform squashes the image to a square and crops that in the centre.
        size = self.encoder.config.size
        side = self.encoder.config.resize or size
        near = (side - size) // 2 / side
        far = near + size / side
        cells = math.isqrt(self.model.shape[0])
        maps = found.attention.astype(np.float64).round(5).reshape(-1, cells, cells)
        return Attention(box=(near, near, far, far), maps=maps.tolist())

    def _encode(self, jobs: list[CaptionJob]) -> None:
        if not jobs:
            return
        batch = self.encoder.encode([job.pixels for job in jobs if job.pixels is not None])
        for job, features in zip(jobs, batch, strict=True):
            job.features = features.copy()  # In the cache, a view would keep the whole batch alive.
        self.images_encoded += len(jobs)
        self.encoder_batches += 1

    def _generate(self, jobs: list[CaptionJob]) -> list[list[Hypothesis] | Exception]:
        """The jobs have equal settings, and share one search."""
        settings, count = jobs[0].settings, jobs[0].count
        try:
            features = np.array([job.features for job in jobs])
            return [as_asked(x, settings) for x in self.model.generate(features, settings, count)]
        except Exception as error:  # Constraints may hold for some images and not for others.
            return [error] if len(jobs) == 1 else [self._generate([job])[0] for job in jobs]
