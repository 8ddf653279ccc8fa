"""The default encoder: any pretrained backbone's feature map, pooled to a grid."""

import tempfile
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from raycap.config import EncoderConfig, ModelConfig, Positive
from raycap.errors import RaycapError, first_line
from raycap.models.vision import int8
from raycap.models.vision.backbones import Backbone, build_backbone
from raycap.models.vision.encoder import EncoderDescription, ImageEncoder
from raycap.models.weights import verify
from raycap.storage import Location


class _Description(EncoderDescription):
    mean: tuple[float, float, float]
    std: tuple[Positive, Positive, Positive]
    bgr: bool = False


class GridEncoder(ImageEncoder):
    mean: Tensor
    std: Tensor

    def __init__(self, backbone: Backbone) -> None:
        super().__init__(backbone.config)
        self.backbone = backbone
        for name, values in zip(("mean", "std"), backbone.statistics, strict=True):
            self.register_buffer(name, 255 * torch.tensor(values).view(1, 3, 1, 1))
        self.eval().requires_grad_(False)
        self._identity: str | None = None

    def identity(self) -> str:
        return self._identity or super().identity()

    def to_inference(self, device: torch.device | str) -> Self:
        if not self.config.int8:
            return super().to_inference(device)
        self._identity = self.identity()  # While it has the weights that the key is made of.
        int8.quantize(super().to_inference(device).backbone.network)
        return self

    @property
    def key_prefix(self) -> bytes:
        """The weights do not show in which order the network takes the channels."""
        return b"bgr" if self.backbone.bgr else b""

    @classmethod
    def from_config(cls, config: EncoderConfig, model: ModelConfig | None = None) -> Self:
        try:
            with torch.random.fork_rng(devices=[]):
                # Weights that are not published must be the same each time, as they key the cache.
                torch.manual_seed(0)
                encoder = cls(build_backbone(config))
            encoder.shape()
        except RaycapError:
            raise
        except Exception as error:  # Three libraries and a hub, each with errors of its own.
            cause = first_line(error)
            raise RaycapError(
                f"encoder.name: {config.name} cannot be loaded and run at {config.size} px: "
                f"{cause}\nUse timm/NAME, torchvision/NAME, or a transformers model's id or "
                "folder. For offline use, run `raycap fetch RECIPE` first."
            ) from error
        if config.int8:
            int8.note_fallback(int8.can_quantize(encoder.backbone.network))
        return encoder

    @classmethod
    def load(cls, folder: Location) -> Self:
        description = _Description.read(folder)
        with folder.local_folder() as saved:
            verify(saved, description.sha256, folder)
            try:
                backbone = build_backbone(description.config, saved)
            except Exception as error:
                cause = first_line(error)
                raise RaycapError(f"{folder}: the encoder cannot be loaded: {cause}") from error
        backbone.statistics = (list(description.mean), list(description.std))
        backbone.bgr = description.bgr
        return cls(backbone)

    def save_weights(self, folder: Location) -> dict[str, Any]:
        with tempfile.TemporaryDirectory() as staging:
            self.backbone.save(Path(staging))
            Location(staging).copy_folder(folder)
        mean, std = self.backbone.statistics
        return {"mean": mean, "std": std} | ({"bgr": True} if self.backbone.bgr else {})

    def forward(self, pixels: Tensor) -> Tensor:
        """uint8 [B, S, S, 3] -> [B, L, D]. The permutation leaves the images channels-last."""
        images = (pixels.permute(0, 3, 1, 2) - self.mean) / self.std
        images = images.flip(1) if self.backbone.bgr else images
        if not self.config.pooled:
            return self._locations(self.backbone(images))
        grid, embedding = self.backbone.with_embedding(images)
        return torch.cat([self._locations(grid), embedding[:, None]], dim=1)

    def _locations(self, grid: Tensor) -> Tensor:
        side = min(self.config.grid, grid.shape[-1])
        return F.adaptive_avg_pool2d(grid, side).flatten(2).transpose(1, 2)
