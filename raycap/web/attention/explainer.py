"""One image, looked at closely: its caption, the attention behind it, and the dials' effect."""

from dataclasses import dataclass

import numpy as np

from raycap.config import DecodeConfig
from raycap.data.images import pixels
from raycap.models.devices import best_device
from raycap.models.folder import ModelFolder
from raycap.models.outputs import Hypothesis
from raycap.models.skeleton_key.decoders import SkeletonDecoder
from raycap.models.vision.encoder import GridEncoder
from raycap.text.decompose import FULL_STOP, Decomposition

# Those of Skeleton Key's Figure 4.
_GAMMA_PAIRS = ((-1.0, -1.0), (1.5, -1.0), (-1.0, 1.5), (1.5, 1.5))
_FLAT_GAMMAS = (-1.0, -0.5, 0.5, 1.5)


@dataclass(frozen=True)
class Step:
    """A skeleton word with its attributes, or a paragraph's sentence."""

    parts: Decomposition
    maps: dict[str, np.ndarray]  # By the kind of attention: α [L].


@dataclass(frozen=True)
class DialExample:
    skeleton_gamma: float
    attribute_gamma: float | None  # A flat model has one dial.
    parts: Decomposition


@dataclass(frozen=True)
class Explanation:
    parts: Decomposition
    steps: list[Step]  # Empty if the model cannot attend.
    dialled: list[DialExample]


class Explainer:
    def __init__(self, model: ModelFolder, settings: DecodeConfig, gpu: bool = True) -> None:
        device = best_device() if gpu else "cpu"
        self.decoder = model.decoder().to(device)
        self.encoder = GridEncoder.load(model.encoder).frozen_on(device)
        self.settings = settings

    def encode(self, image: bytes) -> np.ndarray:
        return self.encoder.encode(np.stack([pixels(image, self.encoder.config)]))

    def caption(self, features: np.ndarray, **settings: float | None) -> Hypothesis:
        return self.decoder.decode(features, self.settings.updated(**settings))[0]

    def study(self, features: np.ndarray) -> Explanation:
        decoded = self.caption(features)
        return Explanation(decoded.parts, self._steps(features, decoded), self._dialled(features))

    def _steps(self, features: np.ndarray, decoded: Hypothesis) -> list[Step]:
        if decoded.attention.shape[1] < 2:
            return []
        if self.decoder.config.level == "paragraph":
            return _by_sentence(decoded)
        maps = [{"attention": alpha} for alpha in decoded.attention]
        if isinstance(self.decoder, SkeletonDecoder) and self.decoder.config.sequence == "lstm":
            both = self.decoder.both_alphas(features, decoded.parts.skeleton)
            maps = [{"pre-word": before, "post-word": after} for before, after in both]
        words = zip(decoded.parts.skeleton, decoded.parts.attributes, maps, strict=True)
        return [Step(Decomposition([word], [more]), alphas) for word, more, alphas in words]

    def _dialled(self, features: np.ndarray) -> list[DialExample]:
        two = isinstance(self.decoder, SkeletonDecoder)
        pairs = _GAMMA_PAIRS if two else tuple((gamma, None) for gamma in _FLAT_GAMMAS)
        return [
            DialExample(s, a, self.caption(features, skeleton_gamma=s, attribute_gamma=a).parts)
            for s, a in pairs
        ]


def _by_sentence(decoded: Hypothesis) -> list[Step]:
    """The attention of a full stop is the topic LSTM's."""
    ends = [n + 1 for n, word in enumerate(decoded.parts.skeleton) if word == FULL_STOP]
    maps = np.split(decoded.attention, ends[:-1])
    return [
        Step(sentence, {"topic": alpha[-1], "words": alpha[:-1].mean(0)})
        for sentence, alpha in zip(decoded.parts.sentences(), maps, strict=True)
    ]


def runs_of(parts: Decomposition) -> list[tuple[str, bool]]:
    """The caption in pieces, each with whether it is an attribute. Spaces go between them."""
    runs: list[tuple[str, bool]] = []
    for word, attributes in zip(parts.skeleton, parts.attributes, strict=True):
        if attributes:
            runs.append((" ".join(attributes), True))
        if word == FULL_STOP and runs:
            word = runs.pop()[0] + word
        runs.append((word, False))
    return runs
