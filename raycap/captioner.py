"""Captioning images with a trained model, in this process and without Ray."""

import contextlib
import itertools
import os
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Protocol, Self, runtime_checkable

import numpy as np

from raycap.config.decoding import Setting
from raycap.errors import RaycapError
from raycap.models.loading import LoadedModel, load_ensemble
from raycap.models.outputs import Hypothesis, as_asked
from raycap.models.vision.inputs import ImageLike, transform_images
from raycap.storage.filesystem import location_on
from raycap.text.keywords import keywords

_BATCH = 32
MOST_CAPTIONS = 100


@dataclass(frozen=True)
class _Words:
    caption: str
    skeleton: list[str]
    attributes: list[list[str]]  # For each skeleton word, the words that stand before it.


@dataclass(frozen=True)
class _Scored(_Words):
    """A base of its own keeps `score` the fourth field."""

    score: float  # The log-probability, plus γ for each word.


@dataclass(frozen=True)
class Caption(_Words):
    _: KW_ONLY
    # From 0 to 1. If `calibrated`, the chance that it beats the model's median caption.
    confidence: float = field(default=0.0, compare=False)
    calibrated: bool = field(default=False, compare=False)
    keywords: Sequence[str] = field(default=(), compare=False)


@dataclass(frozen=True)
class ScoredCaption(Caption, _Scored):
    @classmethod
    def of(cls, found: Hypothesis, confidence: float = 0.0, calibrated: bool = False) -> Self:
        parts = found.parts
        own = found.text, parts.skeleton, parts.attributes, found.score
        return cls(*own, confidence=confidence, calibrated=calibrated, keywords=keywords(parts))


@runtime_checkable
class Checkpoint(Protocol):
    """`ray.train.Checkpoint`, without importing Ray."""

    path: str
    filesystem: Any

    def as_directory(self) -> contextlib.AbstractContextManager[str]: ...


ModelLike = str | os.PathLike[str] | Checkpoint


def _place(model: ModelLike, downloads: contextlib.ExitStack) -> str | os.PathLike[str]:
    if not isinstance(model, Checkpoint):
        return model
    own = location_on(model.filesystem, model.path)
    return own.uri if own else downloads.enter_context(model.as_directory())


class Captioner:
    """Make one with `Captioner.load`."""

    def __init__(self, models: list[LoadedModel]) -> None:
        self._encoders = [model.encoder for model in models]
        self._model, self._tuned = models[0].model, models[0].tuned
        self._calibration = models[0].calibration
        others = [member.model for member in models[1:]]
        self._ensemble = self._model.ensemble(others) if others else None

    @classmethod
    def load(cls, model: ModelLike, *others: ModelLike, device: str | None = None) -> Self:
        """Load a run or its `model/` folder, by default onto a GPU if there is one.

        `model` is a folder, an S3 URI, a Ray Checkpoint, or a hub's `owner/name[@revision]`.
        It may also be any image-text-to-text model of transformers, which captions as it is.
        Where `owner` is also a local folder, the repository is written `hf://owner/name`.
        With `others` that have its vocabulary it is an ensemble, which has its tuned settings.
        """
        with contextlib.ExitStack() as downloads:
            return cls(load_ensemble([_place(x, downloads) for x in (model, *others)], device))

    def caption(
        self, images: ImageLike | Iterable[ImageLike], **settings: Setting
    ) -> list[Caption]:
        """A caption for each image: a path, a file's bytes, a PIL image or an array.

        An array, of numpy or torch, is [H, W], [H, W, C] or [C, H, W]: grey, RGB or RGBA, in uint8
        or in floats from 0 to 1. One with four axes is a batch.

        `settings` override the tuned ones: skeleton_gamma (how many things are named),
        attribute_gamma (how richly each is described), skeleton_beam, attribute_beam,
        skeleton_words and attribute_words. For paragraphs, also stop_threshold (higher writes more
        sentences) and sentences (the most). Also candidates (skeletons that are ranked with their
        attributes), no_repeat (the length of runs of words that may not recur), repeat_penalty,
        and top_p and temperature, which sample with torch's global generator. plain=True gives
        normalised words. A vision-language model also reads prompt and max_tokens.
        max_chars, ban, require (lists of words or phrases) and prefix constrain the search.
        """
        found = (vars(best) for best, *_ in self.n_best(images, 1, **settings))
        return [Caption(**{k: x for k, x in best.items() if k != "score"}) for best in found]

    def n_best(
        self, images: ImageLike | Iterable[ImageLike], n: int, **settings: Setting
    ) -> list[list[ScoredCaption]]:
        """For each image, up to `n` different captions, best first. With top_p, `n` samples."""
        if not isinstance(n, int) or not 1 <= n <= MOST_CAPTIONS:
            raise RaycapError(f"n_best: {n!r} is not a whole number from 1 to {MOST_CAPTIONS}.")
        chosen, distinct = self._tuned.updated(**settings), list(dict.fromkeys(self._encoders))
        self._model.check_settings(chosen)
        stream = transform_images(images, [encoder.transform for encoder in distinct])
        captions = []
        while batch := list(itertools.islice(stream, _BATCH)):
            by_encoder = zip(distinct, zip(*batch, strict=True), strict=True)
            encoded = {encoder: encoder.encode(own) for encoder, own in by_encoder}
            features = [encoded[encoder] for encoder in self._encoders]
            if self._ensemble:
                generated = self._ensemble(features, chosen, n)
            else:
                generated = self._model.generate(features[0], chosen, n)
            for own, some in zip(features[0], generated, strict=True):
                captions.append([self._scored(own, one) for one in as_asked(some, chosen)])
        return captions

    def _scored(self, features: np.ndarray, found: Hypothesis) -> ScoredCaption:
        """An ensemble's confidence is on its first member's scale, which was not fitted to it."""
        calibrated = self._calibration.is_fitted and not self._ensemble
        return ScoredCaption.of(found, self._calibration.confidence(features, found), calibrated)
