"""The family's image encoder. Its folder holds the whole base model, for every node to read."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any, Self, cast

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from raycap.config import EncoderConfig, ModelConfig
from raycap.data.loader import Transform
from raycap.errors import RaycapError
from raycap.machine import release_freed_memory
from raycap.models.devices import autocast
from raycap.models.vision import int8
from raycap.models.vision.backbones import keep_tokens_contiguous
from raycap.models.vision.encoder import DESCRIPTION, ImageEncoder, as_features
from raycap.models.vlm.backbone import Backbone
from raycap.models.vlm.config import VLMConfig
from raycap.models.vlm.fast_path import decoder_inputs, to_rows
from raycap.models.vlm.inputs import fit, pack
from raycap.models.vlm.install import OVERSIZE, inspect_model, install
from raycap.progress import say
from raycap.storage import Location

_SHRINK = 0.9


class VLMEncoder(ImageEncoder):
    def __init__(self, backbone: Backbone) -> None:
        self.backbone = backbone
        super().__init__(backbone.description.config)

    @classmethod
    def from_config(cls, config: EncoderConfig, model: ModelConfig) -> Self:
        model = cast(VLMConfig, model)
        if not config.pretrained:
            raise RaycapError("encoder.pretrained: a vlm's features need its published weights.")
        encoder = cls.load(install(model, config))
        if cause := encoder.backbone.description.why_plain:
            say(
                f"Note: {model.name} takes the plain path, as {cause}. That is several times "
                "slower: it encodes an image again for each caption."
            )
        if config.int8:
            int8.note_fallback(encoder.backbone.description.quantizes)
        return encoder

    @classmethod
    def check_config(cls, config: EncoderConfig, model: ModelConfig) -> None:
        inspect_model(cast(VLMConfig, model))

    @classmethod
    def load(cls, folder: Location) -> Self:
        return cls(Backbone.at(folder))

    def save(self, folder: Location) -> None:
        Location.of(self.backbone.folder).copy_folder(folder, last=DESCRIPTION)

    def identity(self) -> str:
        return self.backbone.description.identity

    def shape(self) -> tuple[int, int]:
        return self.backbone.description.shape

    def disk_size(self) -> int:
        return sum(file.stat().st_size for file in self.backbone.folder.glob("*.safetensors"))

    @property
    def transform(self) -> Transform:
        oversize = OVERSIZE if self.backbone.is_fast else 1
        return partial(fit, side=oversize * self.config.size)

    def forward(self, pixels: Tensor) -> Tensor:
        raise NotImplementedError("Its images differ in size, and it never learns: use `encode`.")

    @torch.inference_mode()
    def encode(self, pixels: Sequence[np.ndarray] | np.ndarray | Tensor) -> np.ndarray:
        """An image with fewer tokens than the most is padded with zeros."""
        if not self.backbone.is_fast:
            return np.stack([pack(np.asarray(one), self.config.size) for one in pixels])
        features = np.zeros((len(pixels), *self.shape()), np.float16)
        for padded, one in zip(features, pixels, strict=True):
            rows = self._rows(Image.fromarray(np.asarray(one)))
            padded[: len(rows)] = as_features(rows)
        return features

    def _rows(self, image: Image.Image) -> Tensor:
        template, network = self.backbone.template, self._network
        inputs = template.inputs(image, None)
        span = template.image_span(inputs)
        if span.stop - span.start > self.shape()[0]:  # An odd shape, rounded up on both sides.
            longest = int(max(image.size) * _SHRINK)
            return self._rows(image.resize((min(image.width, longest), min(image.height, longest))))
        inputs = {name: values.to(network.device) for name, values in inputs.items()}
        with autocast(network.device), decoder_inputs(network.get_decoder(), stop=True) as recorded:
            network(**inputs, use_cache=False)
        return to_rows(recorded, span)

    @cached_property
    def _network(self) -> Any:
        """The model, loaded for the first image, without the layers that never run here."""
        network = self.backbone.load_network()
        network.get_decoder().layers = nn.ModuleList()
        network.set_output_embeddings(nn.Identity())
        keep_tokens_contiguous(network.to(self.blank.device).base_model)
        if self.config.int8:
            int8.quantize(network.base_model)
        release_freed_memory()
        return network
