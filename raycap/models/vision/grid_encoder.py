"""The default encoder: the feature map of a timm, torchvision or transformers network, pooled.

Each library is imported when first needed, since each takes seconds to load.
"""

import contextlib
import math
import tempfile
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from raycap.config import EncoderConfig, ModelConfig, Positive
from raycap.errors import RaycapError, first_line
from raycap.models.hub import explained, hub_file
from raycap.models.vision import int8
from raycap.models.vision.encoder import WEIGHTS, EncoderDescription, ImageEncoder
from raycap.models.weights import no_larger_than, verify
from raycap.storage import Location

Statistics = tuple[list[float], list[float]]  # Each channel's mean and deviation, of 0 to 1.
IMAGENET: Statistics = ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_OF_ONE_SIZE = ("siglip_vision_model", "clip_vision_model")  # Unless told to interpolate.


class _Description(EncoderDescription):
    mean: tuple[float, float, float]
    std: tuple[Positive, Positive, Positive]
    bgr: bool = False


class GridEncoder(ImageEncoder):
    mean: Tensor
    std: Tensor

    def __init__(self, config: EncoderConfig, backbone: "_Backbone") -> None:
        super().__init__(config)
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
        config = int8.where_faster(config)
        try:
            with torch.random.fork_rng(devices=[]):
                # Weights that are not published must be the same each time, as they key the cache.
                torch.manual_seed(0)
                encoder = cls(config, _build_backbone(config, None))
            encoder.shape()
        except RaycapError:
            raise
        except Exception as error:  # Three libraries and a hub, each with errors of its own.
            raise RaycapError(
                f"encoder.name: {config.name} cannot be loaded and run at {config.size} px: "
                f"{first_line(error)}\nUse timm/NAME, torchvision/NAME, or a transformers model's "
                "id or folder. For offline use, run `raycap fetch RECIPE` first."
            ) from error
        if config.int8 and not int8.can_quantize(encoder.backbone.network):
            int8.note_unsupported()
        return encoder

    @classmethod
    def load(cls, folder: Location) -> Self:
        description = _Description.read(folder)
        with folder.local_folder() as saved:
            verify(saved, description.sha256, folder)
            with explained(f"{folder}: the encoder cannot be loaded"):
                backbone = _build_backbone(description.config, saved)
        backbone.statistics = (list(description.mean), list(description.std))
        backbone.bgr = description.bgr
        return cls(description.config, backbone)

    def save_weights(self, folder: Location) -> dict[str, Any]:
        with tempfile.TemporaryDirectory() as staging:
            self.backbone.save(Path(staging))
            Location(staging).copy_folder(folder)
        mean, std = self.backbone.statistics
        return {"mean": mean, "std": std} | ({"bgr": True} if self.backbone.bgr else {})

    def forward(self, pixels: Tensor) -> Tensor:
        """uint8 [B, S, S, 3] -> [B, L, D]. The permutation leaves the images channels-last."""
        images = (pixels.permute(0, 3, 1, 2) - self.mean) / self.std
        grid, embedding = self.backbone(images.flip(1) if self.backbone.bgr else images)
        embedding = grid.mean((2, 3)) if embedding is None else embedding.flatten(1)
        if self.config.output == "embedding":
            grid = embedding[:, :, None, None]
        side = min(self.config.grid, grid.shape[-1])
        locations = F.adaptive_avg_pool2d(grid, side).flatten(2).transpose(1, 2)
        if not self.config.pooled:
            return locations
        return torch.cat([locations, embedding[:, None]], dim=1)


class _Backbone(nn.Module):
    """A network from normalised images to a feature map [B, D, H, W].

    Its `forward` also returns the network's embedding of the whole image [B, D], if it has one.
    """

    network: Any
    statistics: Statistics = IMAGENET
    bgr = False  # Whether it takes the channels in reverse.

    def save(self, folder: Path) -> None:
        safetensors.torch.save_model(self.network, str(folder / WEIGHTS))


def _build_backbone(config: EncoderConfig, saved: Path | None) -> _Backbone:
    """`saved` is a folder that `save` wrote. Without it, weights come from their publisher."""
    is_timm = config.name.startswith("timm/")
    if config.stage is not None and not is_timm:
        raise RaycapError("encoder.stage: only timm encoders have stages. Set it to null.")
    if config.name.startswith("torchvision/"):
        return _Torchvision(config, saved)  # It builds a whole classifier, but stores a part.
    if config.output == "classifier" and not is_timm:
        raise RaycapError("encoder.output: a classifier needs a timm or torchvision encoder.")
    kind = _Timm if is_timm else _Transformers
    if not saved:
        return kind(config, None)
    with no_larger_than(*map(Location.of, saved.glob("*.safetensors"))):
        return kind(config, saved)


class _Timm(_Backbone):
    def __init__(self, config: EncoderConfig, saved: Path | None) -> None:
        import timm

        super().__init__()
        self.config = config
        name = config.name.removeprefix("timm/")
        download = config.pretrained and not saved
        options: dict[str, Any] = {} if config.output == "classifier" else {"num_classes": 0}
        published = timm.models.get_pretrained_cfg(name)
        if download and published and published.hf_hub_id:
            file = hub_file(published.hf_hub_id, WEIGHTS)
            options["pretrained_cfg_overlay"] = {"file": str(file), "custom_load": False}
        try:
            self.network = timm.create_model(name, download, img_size=config.size, **options)
        except TypeError:  # Convolutional networks take any size, and no such argument.
            self.network = timm.create_model(name, download, **options)
        if saved:
            safetensors.torch.load_model(self.network, saved / WEIGHTS)
        settings = self.network.pretrained_cfg
        self.statistics = (list(settings["mean"]), list(settings["std"]))

    def forward(self, images: Tensor) -> tuple[Tensor, None]:
        if self.config.output == "classifier":
            return self.network(images)[:, :, None, None], None
        stage = -1 if self.config.stage is None else self.config.stage
        [grid] = self.network.forward_intermediates(
            images, indices=[stage], norm=True, stop_early=True, intermediates_only=True
        )
        return grid, None


class _Torchvision(_Backbone):
    def __init__(self, config: EncoderConfig, saved: Path | None) -> None:
        from torchvision import models

        super().__init__()
        self.config = config
        name = config.name.removeprefix("torchvision/")
        weights = "DEFAULT" if config.pretrained and not saved else None
        whole = models.get_model(name, weights=weights).eval()
        if hasattr(whole, "transform_input"):
            # GoogLeNet and Inception rescale their input only when built with published weights.
            whole.transform_input = config.pretrained
        if name == "googlenet":  # It drops these training heads when built with published weights.
            whole.aux_logits, whole.aux1, whole.aux2 = False, None, None
        self.network = whole if config.output == "classifier" else self._without_head(whole)
        if saved:
            safetensors.torch.load_model(self.network, saved / WEIGHTS)

    def _without_head(self, whole: nn.Module) -> nn.Module:
        from torchvision.models import feature_extraction

        nodes = feature_extraction.get_graph_node_names(whole)[1]
        pools = [i for i, node in enumerate(nodes) if node in ("avgpool", "adaptive_avg_pool2d")]
        if not pools:
            raise RaycapError(
                f"encoder.name: {self.config.name} has no final pooling layer to cut at. "
                "Take this architecture from timm or transformers."
            )
        return feature_extraction.create_feature_extractor(whole, {nodes[pools[-1] - 1]: "grid"})

    def forward(self, images: Tensor) -> tuple[Tensor, None]:
        output = self.network(images)
        if self.config.output == "classifier":
            return output[:, :, None, None], None
        return output["grid"], None


class _Transformers(_Backbone):
    def __init__(self, config: EncoderConfig, saved: Path | None) -> None:
        import transformers

        super().__init__()
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        folder = saved or hub_file(config.name, "config.json").parent
        settings = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        tower = getattr(settings, "vision_config", None)
        if not saved:  # A saved folder has the outcome of these choices.
            if type(tower) in transformers.MODEL_MAPPING:
                settings = tower  # An image-text model such as SigLIP needs no text tower here.
            if settings.model_type == "vit_mae":
                settings.mask_ratio = 0.0
            if config.pretrained:
                hub_file(config.name, WEIGHTS)
        if config.pretrained or saved:
            self.network, report = transformers.AutoModel.from_pretrained(
                folder,
                config=settings,
                use_safetensors=True,
                trust_remote_code=False,
                dtype=torch.float32,
                output_loading_info=True,
            )
            # transformers makes them up. Published weights may lack a head that is never used.
            if (saved or settings is tower) and report["missing_keys"]:
                raise RaycapError(f"its weights lack {min(report['missing_keys'])}.")
        else:
            self.network = transformers.AutoModel.from_config(settings, trust_remote_code=False)
        int8.keep_tokens_contiguous(self.network)
        for module in self.network.modules():
            if isinstance(module, nn.MultiheadAttention) and module.batch_first:
                module.register_forward_pre_hook(_tokens_first_in_memory)
        if not saved:
            self.statistics, self.bgr = _processor_settings(config.name)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor | None]:
        # Image-text models such as CLIP hold the image network as one of their parts.
        network = getattr(self.network, "vision_model", self.network)
        options: dict[str, Any] = {}
        if network.config.model_type in _OF_ONE_SIZE:
            options["interpolate_pos_encoding"] = True
        if network.config.model_type == "vit_mae" and not network.config.mask_ratio:
            # It orders its patches by this noise, even when it masks none.
            patches = network.embeddings.patch_embeddings.num_patches
            options["noise"] = torch.arange(patches, device=images.device).expand(len(images), -1)
        output = network(pixel_values=images, **options)
        grid = output.last_hidden_state
        if grid.ndim == 3:
            # Class and register tokens come first, and are too few to make another row of patches.
            side = math.isqrt(grid.shape[1])
            grid = grid[:, -side * side :].transpose(1, 2).unflatten(2, (side, side))
        return grid, getattr(output, "pooler_output", None)

    def save(self, folder: Path) -> None:
        # Its own format, which later transformers releases convert when they rename weights.
        self.network.save_pretrained(folder)


def _tokens_first_in_memory(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Otherwise SigLIP's pooling head copies its frozen weights for every token."""
    return tuple(x.transpose(0, 1).contiguous().transpose(0, 1) for x in inputs)


def _processor_settings(name: str) -> tuple[Statistics, bool]:
    """How a transformers model wants its pixels: their statistics, and whether they are BGR.

    The processor is loaded, since its class knows what its file omits.
    """
    from transformers import AutoImageProcessor

    file = _processor_file(name)
    if not file:
        return IMAGENET, False
    processor = AutoImageProcessor.from_pretrained(file.parent, trust_remote_code=False)
    normalises = getattr(processor, "do_normalize", False)
    mean, std = (processor.image_mean, processor.image_std) if normalises else (0.0, 1.0)
    white = 255 * processor.rescale_factor if getattr(processor, "do_rescale", False) else 255
    white = round(white, 6)  # So that 255 × 1/255 is 1, in whatever digits the file has it.
    # EfficientNet's may subtract 1 first, and divide by the deviation twice.
    offset = 1 if getattr(processor, "rescale_offset", False) else 0
    power = 2 if getattr(processor, "include_top", False) else 1
    means = [(x + offset) / white for x in _by_channel(mean)]
    deviations = [x**power / white for x in _by_channel(std)]
    return (means, deviations), bool(getattr(processor, "do_flip_channel_order", False))


def _processor_file(name: str) -> Path | None:
    for wanted in _PROCESSOR_FILES:
        with contextlib.suppress(FileNotFoundError):
            if (file := hub_file(name, wanted)).is_file():
                return file
    return None


def _by_channel(values: float | list[float]) -> list[float]:
    return [values] * 3 if isinstance(values, int | float) else list(values)
