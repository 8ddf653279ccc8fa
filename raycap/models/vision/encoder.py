"""The image encoder: pixels in, a grid of feature vectors v_ij out."""

import hashlib
import tempfile
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from raycap.config import EncoderConfig
from raycap.data.images import PIXELS_VERSION
from raycap.errors import RaycapError
from raycap.models.devices import autocast, to_device
from raycap.models.vision.backbones import Backbone, build_backbone
from raycap.storage import Location, fingerprint

DESCRIPTION = "encoder.json"
FORMAT_VERSION = 1


def stored_config(folder: Location) -> EncoderConfig:
    description = (folder / DESCRIPTION).read_versioned(FORMAT_VERSION)
    return EncoderConfig.checked(description["config"], str(folder / DESCRIPTION))


class GridEncoder(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.backbone, self.config = backbone, backbone.config
        for name, values in zip(("mean", "std"), backbone.statistics, strict=True):
            self.register_buffer(name, 255 * torch.tensor(values).view(1, 3, 1, 1))
        self.eval().requires_grad_(False)

    @classmethod
    def by_name(cls, config: EncoderConfig) -> Self:
        """Build the encoder, downloading its weights unless this machine has them."""
        try:
            with torch.random.fork_rng(devices=[]):
                # Weights that are not published must be the same each time, as they key the cache.
                torch.manual_seed(0)
                encoder = cls(build_backbone(config))
            encoder.shape()
        except RaycapError:
            raise
        except Exception as error:  # Three libraries and a hub, each with errors of its own.
            cause = (str(error).strip() or repr(error)).splitlines()[0]
            raise RaycapError(
                f"encoder.name: {config.name} cannot be loaded and run at {config.size} px: "
                f"{cause}\nUse timm/NAME, torchvision/NAME, or a transformers model's id or "
                "folder. For offline use, run `raycap fetch RECIPE` first."
            ) from error
        return encoder

    @classmethod
    def load(cls, folder: Location) -> Self:
        description = (folder / DESCRIPTION).read_versioned(FORMAT_VERSION)
        config = stored_config(folder)
        try:
            with folder.local_folder() as saved:
                backbone = build_backbone(config, saved)
        except Exception as error:
            raise RaycapError(f"{folder}: the encoder cannot be loaded: {error}") from error
        backbone.statistics = (description["mean"], description["std"])
        return cls(backbone)

    def save(self, folder: Location) -> None:
        mean, std = self.backbone.statistics
        description = {
            "format_version": FORMAT_VERSION,
            "config": self.config.model_dump(),
            "mean": mean,
            "std": std,
            "identity": self.identity(),
            "shape": self.shape(),
        }
        with tempfile.TemporaryDirectory() as staging:
            self.backbone.save(Path(staging))
            Location(staging).copy_folder(folder)
        (folder / DESCRIPTION).write_json(description)

    def identity(self) -> str:
        """Keyed by the weights, not their name, so that features follow a fine-tuned encoder."""
        digest = hashlib.sha256()
        for tensor in self.state_dict().values():
            digest.update(tensor.cpu().contiguous().numpy().tobytes())
        settings = self.config.model_dump(include={"size", "grid", "stage"})
        settings |= self.config.model_dump(exclude={"name", "pretrained"}, exclude_defaults=True)
        return fingerprint(digest.hexdigest(), settings, PIXELS_VERSION)

    def shape(self) -> tuple[int, int]:
        """Locations and channels of one image's features."""
        size = self.config.size
        _, locations, channels = self.encode(np.zeros((1, size, size, 3), np.uint8)).shape
        return locations, channels

    def frozen_on(self, device: torch.device | str) -> Self:
        """Convolutions get their weights channels-last, as their images come. Not for training."""
        for weights in self.to(device).parameters():
            if weights.ndim == 4:
                weights.data = weights.data.contiguous(memory_format=torch.channels_last)
        return self

    def unfreeze(self) -> None:
        """Let the weights that make the grid learn. DDP would wait for the others' gradients."""
        weights, size = list(self.requires_grad_().parameters()), self.config.size
        blank = torch.zeros(1, size, size, 3, dtype=torch.uint8, device=self.mean.device)
        gradients = torch.autograd.grad(self(blank).sum(), weights, allow_unused=True)
        for tensor, gradient in zip(weights, gradients, strict=True):
            tensor.requires_grad_(gradient is not None)

    def forward(self, pixels: Tensor) -> Tensor:
        """uint8 [B, S, S, 3] -> [B, L, D]. The permutation leaves the images channels-last."""
        grid = self.backbone((pixels.permute(0, 3, 1, 2) - self.mean) / self.std)
        side = min(self.config.grid, grid.shape[-1])
        return F.adaptive_avg_pool2d(grid, side).flatten(2).transpose(1, 2)

    @torch.inference_mode()
    def encode(self, pixels: np.ndarray | Tensor) -> np.ndarray:
        """Features in fp16, as cached, so that captioning sees just what training saw."""
        with autocast(self.mean.device):
            features = self(to_device(pixels, self.mean.device))
        limit = torch.finfo(torch.float16).max
        return features.float().clamp(-limit, limit).half().contiguous().cpu().numpy()
