"""The interface of image encoders, from pixels to the features that `prepare` caches."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, Self

import numpy as np
import torch
from PIL import Image
from pydantic import ConfigDict, Field, field_validator
from torch import Tensor, nn

from raycap.config import Checked, Count, EncoderConfig, ModelConfig
from raycap.data.images import pixels
from raycap.data.loader import Transform
from raycap.machine import process_memory
from raycap.migrations import read_stored, write_stored
from raycap.models.devices import autocast, runs_on_bf16_cpu, to_device
from raycap.models.out_of_memory import in_parts_that_fit
from raycap.models.weights import Checksums, checksums_of, read_tensors, write_tensors
from raycap.storage import Location, fingerprint

DESCRIPTION = "encoder.json"
WEIGHTS = "model.safetensors"
IDENTITY_VERSION = 1  # Stored models and runs hold identities, so it stays.


class EncoderDescription(Checked):
    """`encoder.json`: what is known of an encoder without loading it. A subclass may add more."""

    model_config = ConfigDict(extra="allow")

    config: EncoderConfig
    identity: Annotated[str, Field(pattern=r"^[\w-]+$")]  # It names folders of the cache.
    shape: tuple[Count, Count]
    memory: Annotated[int, Field(ge=0)] = 0  # Bytes of weights. 0 for a small encoder.
    sha256: Checksums = Field(default_factory=dict)

    @classmethod
    def read(cls, folder: Location) -> Self:
        file = folder / DESCRIPTION
        return cls.checked(read_stored(file), str(file))

    @field_validator("config", mode="before")
    @classmethod
    def _has_every_setting(cls, stored: Any) -> Any:
        """A default in place of a lost setting would silently give other features."""
        for name in EncoderConfig.model_fields:
            if isinstance(stored, dict) and name not in stored:
                raise ValueError(f"lacks '{name}'. Copy the folder again.")
        return stored


def worker_memory(folder: Location) -> int:
    """The bytes that a process needs to run this encoder's model. 0 if too few to matter."""
    weight_bytes = EncoderDescription.read(folder).memory
    return process_memory(weight_bytes) if weight_bytes else 0


class ImageEncoder(nn.Module, ABC):
    """A subclass implements `forward`. It is built frozen, and in evaluation mode."""

    blank: Tensor

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.config = config
        blank = torch.tensor(self.transform(Image.new("RGB", (1, 1))))[None]
        self.register_buffer("blank", blank, persistent=False)  # Its device is the encoder's.

    @classmethod
    def from_config(cls, config: EncoderConfig, model: ModelConfig) -> Self:
        """The encoder with its published weights, which are downloaded if need be."""
        return cls(config).eval().requires_grad_(False)

    @classmethod
    def check_config(cls, config: EncoderConfig, model: ModelConfig) -> None:
        """For a dry run: raise what `from_config` would, as far as that needs no weights."""

    @classmethod
    def load(cls, folder: Location) -> Self:
        description = EncoderDescription.read(folder)
        encoder = cls(description.config)
        encoder.load_state_dict(read_tensors(folder / WEIGHTS, description.sha256))
        return encoder.eval().requires_grad_(False)

    def save_weights(self, folder: Location) -> dict[str, Any]:
        """Returns what `load` needs in `encoder.json`, besides the config."""
        write_tensors(folder / WEIGHTS, self.state_dict())
        return {}

    @property
    def transform(self) -> Transform:
        """It is pickled for the data readers, and should need no torch."""
        return partial(pixels, config=self.config)

    @abstractmethod
    def forward(self, pixels: Tensor) -> Tensor:
        """A batch from `transform` -> [B, locations, channels]."""

    def save(self, folder: Location) -> None:
        description = {"config": self.config.model_dump(), **self.save_weights(folder)}
        description |= {"identity": self.identity(), "shape": self.shape()}
        write_stored(folder / DESCRIPTION, description | {"sha256": checksums_of(folder)})

    @property
    def key_prefix(self) -> bytes:
        """Part of `identity`, as two classes may make different features with the same weights."""
        return type(self).__name__.encode()

    def identity(self) -> str:
        """Keyed by the weights, not their name, so that features follow a fine-tuned encoder."""
        digest = hashlib.sha256(self.key_prefix)
        for tensor in self.state_dict().values():
            digest.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes())
        settings = self.config.for_key(exclude={"name", "pretrained"})
        return fingerprint(digest.hexdigest(), settings, IDENTITY_VERSION)

    def shape(self) -> tuple[int, int]:
        """Locations and channels of one image's features."""
        _, locations, channels = self.encode(self.blank).shape
        return locations, channels

    def disk_size(self) -> int:
        """About what `save` writes, in bytes."""
        return sum(tensor.nbytes for tensor in self.state_dict().values())

    def to_inference(self, device: torch.device | str) -> Self:
        """Convolutions get their weights channels-last, as their images come. Not for training."""
        for weights in self.to(device).parameters():
            if weights.ndim == 4:
                weights.data = weights.data.contiguous(memory_format=torch.channels_last)
        if self.config.bf16 and runs_on_bf16_cpu():  # Autocast would cast them for each batch.
            for linear in (x for x in self.modules() if isinstance(x, nn.Linear)):
                linear.bfloat16()
        return self

    def unfreeze(self) -> None:
        """Let the weights that make the grid learn. The others would get no gradient."""
        weights = list(self.requires_grad_().parameters())
        gradients = torch.autograd.grad(self(self.blank).sum(), weights, allow_unused=True)
        for tensor, gradient in zip(weights, gradients, strict=True):
            tensor.requires_grad_(gradient is not None)

    @torch.inference_mode()
    def encode(self, pixels: Sequence[np.ndarray] | np.ndarray | Tensor) -> np.ndarray:
        """Features in fp16, as cached, so that captioning sees just what training saw."""
        return np.concatenate(in_parts_that_fit(self._encode_at_once, pixels))

    def _encode_at_once(self, pixels: Sequence[np.ndarray] | np.ndarray | Tensor) -> np.ndarray:
        batch = np.stack(pixels) if isinstance(pixels, Sequence) else pixels
        with autocast(self.blank.device, on_cpu=self.config.bf16):
            return as_features(self(to_device(batch, self.blank.device)))


def as_features(values: Tensor) -> np.ndarray:
    """In fp16, clamped so that no value becomes infinite."""
    limit = torch.finfo(torch.float16).max
    return values.float().clamp(-limit, limit).half().contiguous().cpu().numpy()
