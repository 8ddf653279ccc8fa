"""The model's side of the server: a batch of requests in, a result for each out."""

import math
from collections import OrderedDict, defaultdict
from dataclasses import dataclass

import numpy as np

from raycap.config import DecodeConfig
from raycap.data.images import pixels
from raycap.models.loading import LoadedModel
from raycap.models.outputs import Hypothesis
from raycap.models.skeleton_key.generator import Generator
from raycap.web.server.schema import Attention

_CACHE_BYTES = 128_000_000
_CACHE_IMAGES = 4096


@dataclass
class Job:
    """It comes with the image's pixels, or with features from an earlier request."""

    settings: DecodeConfig
    pixels: np.ndarray | None = None
    features: np.ndarray | None = None
    count: int = 1


class FeatureCache:
    """The features of the images last used. For one thread only."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._features: OrderedDict[str, np.ndarray] = OrderedDict()

    def get(self, key: str) -> np.ndarray | None:
        if key in self._features:
            self._features.move_to_end(key)
        return self._features.get(key)

    def put(self, key: str, features: np.ndarray) -> None:
        self._features[key] = features
        if len(self._features) > self._most:
            self._features.popitem(last=False)


class Engine:
    def __init__(self, model: LoadedModel) -> None:
        self.encoder, self.decoder, self.tuned = model
        self.images_encoded = self.encoder_batches = 0
        image_bytes = 2 * math.prod(self.decoder.shape)
        self.cache = FeatureCache(min(max(_CACHE_BYTES // image_bytes, 1), _CACHE_IMAGES))

    @property
    def attends(self) -> bool:
        return self.decoder.config.attention is not None and self.decoder.shape[0] > 1

    def settings_read(self) -> dict[str, int | float]:
        config, unread = self.decoder.config, set()
        if config.decoder == "flat":
            unread |= {"attribute_beam", "attribute_gamma", "attribute_words", "candidates"}
        if config.level == "sentence":
            unread |= {"stop_threshold", "sentences"}
        return self.tuned.model_dump(exclude=unread)

    def pixels(self, content: bytes) -> np.ndarray:
        return pixels(content, self.encoder.config)

    def run(self, jobs: list[Job]) -> list[list[Hypothesis] | Exception]:
        """Fills in each job's features. A job that fails costs the others nothing but time."""
        try:
            self._encode([job for job in jobs if job.features is None])
            return list(self._decode(jobs))
        except Exception as error:  # Such as a GPU's memory, which may suffice for each alone.
            return [error] if len(jobs) == 1 else [self.run([job])[0] for job in jobs]

    def attention(self, found: Hypothesis) -> Attention | None:
        if not self.attends:
            return None
        # As `pixels` squashes the image to a square and crops that in the centre.
        size = self.encoder.config.size
        side = self.encoder.config.resize or size
        near = (side - size) // 2 / side
        far = near + size / side
        cells = math.isqrt(self.decoder.shape[0])
        maps = found.attention.astype(np.float64).round(5).reshape(-1, cells, cells)
        return Attention(box=(near, near, far, far), maps=maps.tolist())

    def _encode(self, jobs: list[Job]) -> None:
        if not jobs:
            return
        batch = self.encoder.encode(np.array([job.pixels for job in jobs]))
        for job, features in zip(jobs, batch, strict=True):
            job.features = features.copy()  # In the cache, a view would keep the whole batch alive.
        self.images_encoded += len(jobs)
        self.encoder_batches += 1

    def _decode(self, jobs: list[Job]) -> list[list[Hypothesis]]:
        alike: defaultdict[tuple[DecodeConfig, int], list[int]] = defaultdict(list)
        for number, job in enumerate(jobs):
            alike[job.settings, job.count].append(number)
        found: dict[int, list[Hypothesis]] = {}
        for (settings, count), numbers in alike.items():
            features = np.array([jobs[number].features for number in numbers])
            written = Generator([self.decoder]).write([features], settings, count)
            found.update(zip(numbers, written, strict=True))
        return [found[number] for number in range(len(jobs))]
