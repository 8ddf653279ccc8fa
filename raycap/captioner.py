"""Captioning images in this process, without Ray.

`CaptionEngine` does the work for every way of captioning: `Captioner`, the commands, the server,
Ray Data's actors and evaluation. They differ in where images come from and where captions go.
"""

import contextlib
import io
import itertools
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, asdict, dataclass, field
from functools import partial
from typing import Any, Protocol, Self, runtime_checkable

import numpy as np
import torch
from PIL import Image

from raycap.config.decoding import DecodeConfig, Setting
from raycap.data.image_decoders import ImageDecoders
from raycap.data.loader import Transform
from raycap.data.samples import BadSample
from raycap.errors import EmptyCaption, RaycapError, first_line
from raycap.models.base import CaptionModel, Ensemble
from raycap.models.confidence import Calibration
from raycap.models.out_of_memory import DeviceOutOfMemory, in_parts_that_fit
from raycap.models.outputs import Hypothesis, as_asked, non_empty
from raycap.models.vision.encoder import ImageEncoder
from raycap.progress import say
from raycap.runs.loading import load_ensemble
from raycap.storage import Location
from raycap.storage.location import location_on
from raycap.text.parsers import keywords

Array = np.ndarray | torch.Tensor
Bytes = bytes | bytearray | memoryview
ImageLike = str | os.PathLike[str] | Bytes | Image.Image | Array

BATCH_SIZE = 32
_MOST_DECODERS = 8
_MOST_CAPTIONS = 100
_CHANNELS = (1, 3, 4)  # Grey, RGB and RGBA.
_ROUNDING = 0.5 / 255


@dataclass(frozen=True)
class Caption:
    caption: str
    skeleton: list[str]
    attributes: list[list[str]]  # For each skeleton word, the words that stand before it.
    _: KW_ONLY
    # From 0 to 1. If `calibrated`, the chance that it beats the model's median caption.
    confidence: float = field(default=0.0, compare=False)
    calibrated: bool = field(default=False, compare=False)
    keywords: Sequence[str] = field(default=(), compare=False)


@dataclass(frozen=True, kw_only=True)
class ScoredCaption(Caption):
    score: float  # The log-probability, plus γ for each word.


@dataclass
class CaptionJob:
    """One image on its way to captions. Each step of the engine fills in its part, or `error`."""

    settings: DecodeConfig
    count: int = 1  # How many captions are wanted.
    pixels: dict[ImageEncoder, np.ndarray] = field(default_factory=dict)
    features: list[np.ndarray] = field(default_factory=list)  # For each model of the ensemble.
    hypotheses: list[Hypothesis] = field(default_factory=list)  # As the search found them.
    captions: list[ScoredCaption] = field(default_factory=list)  # Best first.
    error: Exception | None = None

    def best(self) -> dict[str, Any]:
        """The fields of the best `Caption`. Raises the error of a job that failed."""
        if self.error:
            raise self.error
        fields = asdict(self.captions[0])
        del fields["score"]
        return fields


@dataclass
class CaptionEngine:
    """Captions in three steps, which may run on different threads: decode, encode and search.

    A failure is recorded in the job that caused it, and costs the others nothing but time.
    """

    model: CaptionModel
    tuned: DecodeConfig
    calibration: Calibration
    encoders: Sequence[ImageEncoder] = ()  # One for each model. Not needed for cached features.
    ensemble: Ensemble | None = None

    def settings(self, **overrides: Setting) -> DecodeConfig:
        """The tuned settings with `overrides`. Checked here, or every image would fail on them."""
        settings = self.tuned.updated(**overrides)
        self.model.check_settings(settings)
        return settings

    def caption_all(
        self, images: Iterable[ImageLike], settings: DecodeConfig, count: int = 1
    ) -> Iterator[CaptionJob]:
        """A finished job for each image, in order. About two batches of pixels are held."""
        decode = partial(self.decode, settings=settings, count=count)
        jobs: Iterator[Any] = map(decode, images)
        if _can_be_read_ahead(images):
            threads = min(os.cpu_count() or 1, _MOST_DECODERS)
            decoders = ImageDecoders(threads, self.encoders[0].config.size)
            jobs = (job for _, job in decoders.map(decode, enumerate(images)))
        while batch := list(itertools.islice(jobs, BATCH_SIZE)):
            self.run(batch)
            yield from batch

    def run(self, jobs: list[CaptionJob]) -> None:
        """Finish a batch of jobs, each of which has pixels, features or an error."""
        if unencoded := [job for job in jobs if not job.features and not job.error]:
            _isolating_failures(self._encode_together, unencoded)
        self.search(jobs)

    def decode(self, image: ImageLike, settings: DecodeConfig, count: int = 1) -> CaptionJob:
        """A new job, with the image's pixels for each different encoder."""
        encoders = list(dict.fromkeys(self.encoders))
        try:
            pixels = to_pixels(image, [encoder.transform for encoder in encoders])
        except (BadSample, RaycapError) as error:
            return CaptionJob(settings, count, error=error)
        return CaptionJob(settings, count, dict(zip(encoders, pixels, strict=True)))

    def search(self, jobs: list[CaptionJob]) -> None:
        """Give the jobs their captions. Jobs with equal settings share one search."""
        groups: defaultdict[tuple[DecodeConfig, int], list[CaptionJob]] = defaultdict(list)
        for job in jobs:
            if not job.error:
                groups[job.settings, job.count].append(job)
        for group in groups.values():
            _isolating_failures(self._search_together, group)

    def _encode_together(self, jobs: list[CaptionJob]) -> None:
        features = {
            encoder: encoder.encode([job.pixels[encoder] for job in jobs])
            for encoder in dict.fromkeys(self.encoders)
        }
        for row, job in enumerate(jobs):
            job.features = [features[encoder][row] for encoder in self.encoders]

    def _search_together(self, jobs: list[CaptionJob]) -> None:
        settings, count = jobs[0].settings, jobs[0].count
        features = [np.stack(rows) for rows in zip(*(job.features for job in jobs), strict=True)]
        if self.ensemble:
            generated = self.ensemble(features, settings, count)
        else:
            generated = self.model.generate(features[0], settings, count)
        for job, hypotheses in zip(jobs, generated, strict=True):
            job.hypotheses = non_empty(as_asked(hypotheses, settings))
            job.captions = [self._scored(job.features[0], one) for one in job.hypotheses]

    def _scored(self, features: np.ndarray, hypothesis: Hypothesis) -> ScoredCaption:
        return ScoredCaption(
            hypothesis.text,
            hypothesis.parts.skeleton,
            hypothesis.parts.attributes,
            confidence=self.calibration.confidence(features, hypothesis),
            # An ensemble's confidence is on its first model's scale, which was not fitted to it.
            calibrated=self.calibration.is_fitted and not self.ensemble,
            keywords=keywords(hypothesis.parts),
            score=hypothesis.score,
        )


def _can_be_read_ahead(images: Iterable[ImageLike]) -> bool:
    """A generator may reuse or close what it gave, and two threads cannot share an open file."""
    return isinstance(images, Sequence) and not any(
        isinstance(image, Image.Image | io.IOBase) for image in images
    )


def _isolating_failures(step: Callable[[list[CaptionJob]], None], jobs: list[CaptionJob]) -> None:
    """Run `step` on all the jobs together, and if that fails, on each alone.

    Constraints may hold for some images only.
    """
    try:
        in_parts_that_fit(step, jobs)
        return
    except DeviceOutOfMemory as error:
        for job in jobs:
            job.error = error
        return
    except Exception as error:
        if len(jobs) == 1:
            jobs[0].error = error
            return
        cause = first_line(error)
    for job in jobs:  # Outside the handler, whose traceback holds the failed batch's tensors.
        _isolating_failures(step, [job])
    if not any(job.error for job in jobs):
        say(f"Warning: a batch of {len(jobs)} images failed, so each was done alone: {cause}")


@runtime_checkable
class Checkpoint(Protocol):
    """`ray.train.Checkpoint`, without importing Ray."""

    path: str
    filesystem: Any

    def as_directory(self) -> contextlib.AbstractContextManager[str]: ...


ModelLike = str | os.PathLike[str] | Checkpoint


def load_engine(models: Sequence[ModelLike], device: str | None = None) -> CaptionEngine:
    """One model or an ensemble, in any form that `Captioner.load` takes."""
    with contextlib.ExitStack() as downloads:
        places: list[str | os.PathLike[str]] = []
        for model in models:
            if not isinstance(model, Checkpoint):
                places.append(model)
            elif location := location_on(model.filesystem, model.path):
                places.append(location.uri)
            else:
                places.append(downloads.enter_context(model.as_directory()))
        first, *others = members = load_ensemble(places, device)
    ensemble = first.model.ensemble([other.model for other in others]) if others else None
    encoders = [member.encoder for member in members]
    return CaptionEngine(first.model, first.tuned, first.calibration, encoders, ensemble)


class Captioner:
    """Make one with `Captioner.load`."""

    def __init__(self, engine: CaptionEngine) -> None:
        self._engine = engine

    @classmethod
    def load(cls, model: ModelLike, *others: ModelLike, device: str | None = None) -> Self:
        """Load a run or its `model/` folder, by default onto a GPU if there is one.

        `model` is a folder, an S3 URI, a Ray Checkpoint, or a hub's `owner/name[@revision]`.
        It may also be any image-text-to-text model of transformers, which captions as it is.
        Where `owner` is also a local folder, the repository is written `hf://owner/name`.
        With `others` that have its vocabulary it is an ensemble, which has its tuned settings.
        """
        return cls(load_engine([model, *others], device))

    def caption(
        self, images: ImageLike | Iterable[ImageLike], **settings: Setting
    ) -> list[Caption]:
        """A caption for each image: a path, a file's bytes, a PIL image or an array.

        An array, of numpy or torch, is [H, W], [H, W, C] or [C, H, W]: grey, RGB or RGBA, in uint8
        or in floats from 0 to 1. One with four axes is a batch.

        `settings` override the tuned ones. They are the flags of `raycap caption --help`, such as
        skeleton_gamma (how many things are named), attribute_gamma (how richly each is described)
        and ban (a list of words or phrases). top_p samples with torch's global generator.
        """
        return [Caption(**job.best()) for job in self._jobs(images, 1, settings)]

    def n_best(
        self, images: ImageLike | Iterable[ImageLike], n: int, **settings: Setting
    ) -> list[list[ScoredCaption]]:
        """For each image, up to `n` different captions, best first. With top_p, `n` samples."""
        if not isinstance(n, int) or not 1 <= n <= _MOST_CAPTIONS:
            raise RaycapError(f"n_best: {n!r} is not a whole number from 1 to {_MOST_CAPTIONS}.")
        return [job.captions for job in self._jobs(images, n, settings)]

    def _jobs(
        self, images: object, count: int, overrides: dict[str, Setting]
    ) -> Iterator[CaptionJob]:
        """Stops at the first image that fails."""
        settings = self._engine.settings(**overrides)
        for number, job in enumerate(self._engine.caption_all(each_image(images), settings, count)):
            if isinstance(job.error, BadSample):
                raise RaycapError(f"images[{number}]: {job.error}.") from job.error
            if isinstance(job.error, EmptyCaption):
                raise EmptyCaption(f"an empty caption for images[{number}]")
            if job.error:
                raise job.error
            yield job


def each_image(images: Any) -> Iterable[Any]:
    """The images in `images`, which is one image, a batch as an array, or any iterable."""
    if isinstance(images, Array):
        return images if images.ndim == 4 else [images]
    if not isinstance(images, Iterable) or isinstance(images, str | Bytes | io.IOBase):
        return [images]
    return images


def to_pixels(image: ImageLike, transforms: list[Transform]) -> list[np.ndarray]:
    """One image's pixels from each transform. Raises BadSample, or RaycapError for a named file."""
    if isinstance(image, str | os.PathLike):
        try:
            return to_pixels(Location.of(image).read_bytes(), transforms)
        except BadSample as error:
            raise RaycapError(f"{image}: {error}.") from error
    readable = _readable(image)
    return [transform(readable) for transform in transforms]


def _readable(image: object) -> bytes | Image.Image:
    if isinstance(image, io.IOBase):
        image = image.read()
    if isinstance(image, Bytes):
        return bytes(image)
    if isinstance(image, torch.Tensor):
        tensor = image.detach().cpu()
        image = (tensor.float() if tensor.is_floating_point() else tensor).numpy()  # No bf16 there.
    if isinstance(image, np.ndarray):
        return Image.fromarray(_as_uint8(_channels_last(image)))
    if not isinstance(image, Image.Image):
        raise BadSample(f"a {type(image).__name__} is no path, bytes, PIL image or array")
    try:
        image.load()
    except (OSError, ValueError) as error:  # Pillow reads a file only when it must.
        raise BadSample(f"the image cannot be decoded: {error}") from error
    return image


def _channels_last(array: np.ndarray) -> np.ndarray:
    """[H, W] for grey, else [H, W, C]."""
    shape = array.shape
    first, last = (array.ndim == 3 and shape[axis] in _CHANNELS for axis in (0, -1))
    if not array.size or not (array.ndim == 2 or first or last):
        raise BadSample(
            f"an array of shape {shape} is no image. Give [H, W], [H, W, C] or [C, H, W] with "
            "1, 3 or 4 channels. A batch has four axes, and is not put in a list"
        )
    if first and last:
        raise BadSample(
            f"an array of shape {shape} could have its channels first or last. "
            "Give it as a PIL image"
        )
    array = np.moveaxis(array, 0, -1) if first else array
    return array[:, :, 0] if array.shape[2:] == (1,) else array


def _as_uint8(array: np.ndarray) -> np.ndarray:
    if array.dtype == np.uint8:
        return array
    if array.dtype.kind not in "fb":
        raise BadSample(
            f"an array of {array.dtype} has no known value for white. "
            "Give uint8, or floats from 0 to 1"
        )
    values = array.astype(np.float32)
    low, high = values.min(), values.max()
    if not (low >= -_ROUNDING and high <= 1 + _ROUNDING):  # NaN fails too.
        raise BadSample(
            f"floats must be from 0 to 1, and these are from {low:.3g} to {high:.3g}. "
            "Divide by 255, or undo any normalising: the encoder does its own"
        )
    return (values * 255).round().clip(0, 255).astype(np.uint8)
