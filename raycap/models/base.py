"""The one interface through which training, Tune, evaluation, serving and the report see a model.

A family implements `collator`, `forward` and `generate`. The other methods have defaults.
"""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from raycap.config import DecodeConfig, ModelConfig, Phase, TextConfig
from raycap.data.cache import DatasetIndex
from raycap.data.loader import Batch, Collator
from raycap.errors import RaycapError
from raycap.models.generation.constraints import Constraints
from raycap.models.outputs import AttentionStep, Hypothesis, Losses, ModelDescription, as_asked
from raycap.models.vision.encoder import ImageEncoder
from raycap.models.vision.grid_encoder import GridEncoder
from raycap.models.vision.word_vectors import WordVectors
from raycap.models.weights import write_tensors
from raycap.storage import Location
from raycap.text.decompose import ParsedCaption

References = list[list[ParsedCaption]]  # Each image's reference captions.
AllGather = Callable[[list[Any]], list[Any]]  # Joins a list from each training worker.
# As `generate`, with features for each member.
Ensemble = Callable[[Sequence[np.ndarray], DecodeConfig, int], list[list[Hypothesis]]]


class CaptionModel(nn.Module, ABC):
    """From an encoder's features [images, locations, channels] to losses and captions."""

    encoder_class: ClassVar[type[ImageEncoder]] = GridEncoder

    def __init__(self, config: ModelConfig, shape: tuple[int, int]) -> None:
        super().__init__()
        self.config, self.shape = config, shape
        self.loss_weights = {"caption": 1.0}  # For each loss that `forward` returns.
        self._restored: set[str] = set()

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def has_attention(self) -> bool:
        return self.config.capabilities.attention and self.shape[0] > 1

    # Building, saving and loading

    @classmethod
    def from_data(cls, config: ModelConfig, text: TextConfig, data: DatasetIndex) -> Self:
        """An untrained model. The caller has seeded torch."""
        return cls(config, data.shape)

    @classmethod
    def from_files(cls, config: ModelConfig, folder: Location, metadata: dict[str, Any]) -> Self:
        """The model that `save` wrote, before its trained weights are loaded."""
        return cls(config, metadata["shape"])

    @classmethod
    def check_weights(cls, config: ModelConfig, weights: Mapping[str, Tensor]) -> None:
        """Before `from_files`: raise ValueError if the weights contradict a size in `config`."""

    def save(self, folder: Location) -> dict[str, Any]:
        """Write `config.files`, and return metadata for `model.json`."""
        write_tensors(folder / self.config.files[0], self.trained_state_dict())
        return {"shape": self.shape}

    def trained_state_dict(self) -> dict[str, Tensor]:
        """What is stored: trainable and restored weights, and their modules' buffers."""
        kept = {k for k, x in self.named_parameters() if x.requires_grad} | self._restored
        owners = {name.rpartition(".")[0] for name in kept}
        kept |= {k for k, _ in self.named_buffers() if k.rpartition(".")[0] in owners}
        return {k: x for k, x in self.state_dict().items() if k in kept}

    def load_trained_state_dict(self, weights: Mapping[str, Tensor]) -> None:
        if unknown := self.load_state_dict(weights, strict=False).unexpected_keys:
            raise KeyError(unknown[0])
        self._restored |= weights.keys()

    @classmethod
    def uses_word_vectors(cls, config: ModelConfig) -> bool:
        """Whether `prepare` should embed the training words, for `init_words`."""
        return False

    def init_words(self, vectors: WordVectors) -> None:
        """Called before training and before `init_from`, if the encoder has a text tower."""

    def init_from(self, source: Self) -> None:
        """Take over the weights of `train.start_from`."""
        self.load_trained_state_dict(source.trained_state_dict())

    # Training

    @abstractmethod
    def collator(self, max_words: int) -> Collator:
        """The function that tokenises captions into `Batch.targets`.

        It is called on each batch, unless it is also a `TokenCollator`.
        """

    def configure(self, phase: Phase, earlier: list[Phase]) -> None:
        """Set `requires_grad` on the weights that learn in `phase`, and `loss_weights`."""

    @abstractmethod
    def forward(self, batch: Batch, features: Tensor) -> Losses:
        """`features` are the batch's, on the device. The loop divides by the tokens."""

    def on_epoch_begin(self, phase: Phase, epoch: int) -> None:
        """Called before each epoch, and when one resumes."""

    def on_epoch_end(self, all_gather: AllGather) -> None:
        """Called on every worker, after validation."""

    def for_validation(
        self, settings: DecodeConfig, references: References
    ) -> tuple[DecodeConfig, References]:
        """What validation decodes with and compares against, in the configured phase."""
        return settings, references

    # Generation

    def check_settings(self, settings: DecodeConfig) -> None:
        """Raise RaycapError if the model cannot caption with these settings."""
        asked = settings.constraints
        if settings.prompt is not None:
            asked = ["prompt", *asked]
        for name in asked:
            if name not in self.config.capabilities.settings:
                raise RaycapError(f"{name}: a {self.config.family} model takes none.")
        if settings.constraints:
            Constraints(settings)

    @abstractmethod
    def generate(
        self, features: np.ndarray | Tensor, settings: DecodeConfig, count: int = 1
    ) -> list[list[Hypothesis]]:
        """For each image, up to `count` captions, best first. With top_p, `count` samples."""

    def generate_best(self, features: np.ndarray, settings: DecodeConfig) -> list[Hypothesis]:
        return [as_asked(some, settings)[0] for some in self.generate(features, settings)]

    def generate_grid(
        self, features: np.ndarray, grid: Sequence[DecodeConfig]
    ) -> Iterator[list[Hypothesis]]:
        """`generate_best` for each of the settings in turn. A family may share work among them."""
        return (self.generate_best(features, settings) for settings in grid)

    def ensemble(self, others: Sequence[Self]) -> Ensemble:
        """Raises RaycapError with the cause if these models cannot generate together."""
        raise RaycapError(f"the family {self.config.family} has no ensembles.")

    def embed(self, features: np.ndarray) -> np.ndarray | None:
        """[images, channels] Embeddings for confidence, close for similar images, or None."""
        return features.mean(1, dtype=np.float32)

    def word_cosine(self, features: np.ndarray, caption: Hypothesis) -> float:
        """For confidence: how well the caption's words fit the one image. 0 if it is not known."""
        return 0.0

    # The report

    def attention_steps(self, features: np.ndarray, caption: Hypothesis) -> list[AttentionStep]:
        """Where the model looked in one image. Called only if the model `has_attention`."""
        raise NotImplementedError

    def describe(self) -> ModelDescription:
        count = sum(tensor.numel() for tensor in self.trained_state_dict().values())
        return ModelDescription({"Trained weights": f"{count:,}"})


def model_class(config: ModelConfig) -> type[CaptionModel]:
    return pkgutil.resolve_name(config.model_path)
