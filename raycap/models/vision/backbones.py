"""Image networks from timm, torchvision and transformers, each giving a grid [B, D, H, W].

Every library is imported when first needed, since each takes seconds to load.
"""

import contextlib
from pathlib import Path
from typing import Any, ClassVar

import safetensors.torch
import torch
from torch import Tensor, nn

from raycap.config import EncoderConfig
from raycap.errors import RaycapError
from raycap.models.hub import hub_file
from raycap.models.weights import no_larger_than
from raycap.storage import Location

_OF_ONE_SIZE = ("siglip_vision_model", "clip_vision_model")  # Unless told to interpolate.
WEIGHTS = "model.safetensors"
Statistics = tuple[list[float], list[float]]  # Each channel's mean and deviation, of 0 to 1.
IMAGENET: Statistics = ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
# transformers' classes that hold only a list of layers.
DINOV2, SIGLIP = ("Dinov2Encoder",), ("SiglipEncoder", "Idefics3Encoder")


class Backbone(nn.Module):
    """`saved` is a folder that `save` wrote; without it, weights come from their publisher."""

    prefix: ClassVar[str]
    network: Any
    statistics: Statistics = IMAGENET
    bgr = False  # Whether it takes the channels in reverse.

    def __init__(self, config: EncoderConfig, saved: Path | None) -> None:
        super().__init__()
        self.config = config
        self.build(config.name.removeprefix(self.prefix), config.pretrained and not saved, saved)

    def build(self, name: str, download: bool, saved: Path | None) -> None:
        raise NotImplementedError

    def with_embedding(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The grid, and an embedding of the whole image [B, D]: the network's own, or the mean."""
        grid = self(images)
        return grid, grid.mean((2, 3))

    def save(self, folder: Path) -> None:
        safetensors.torch.save_model(self.network, str(folder / WEIGHTS))


class TimmBackbone(Backbone):
    prefix = "timm/"

    def build(self, name: str, download: bool, saved: Path | None) -> None:
        import timm

        options: dict[str, Any] = {"num_classes": 0} if self.config.output == "grid" else {}
        published = timm.models.get_pretrained_cfg(name)
        if download and published and published.hf_hub_id:
            file = hub_file(published.hf_hub_id, WEIGHTS)
            options["pretrained_cfg_overlay"] = {"file": str(file), "custom_load": False}
        try:
            self.network = timm.create_model(name, download, img_size=self.config.size, **options)
        except TypeError:  # Convolutional networks take any size, and no such argument.
            self.network = timm.create_model(name, download, **options)
        if saved:
            safetensors.torch.load_model(self.network, saved / WEIGHTS)
        settings = self.network.pretrained_cfg
        self.statistics = (list(settings["mean"]), list(settings["std"]))

    def forward(self, images: Tensor) -> Tensor:
        if self.config.output == "classifier":
            return self.network(images)[:, :, None, None]
        stage = -1 if self.config.stage is None else self.config.stage
        return self.network.forward_intermediates(
            images, indices=[stage], norm=True, stop_early=True, intermediates_only=True
        )[0]


class TorchvisionBackbone(Backbone):
    prefix = "torchvision/"

    def build(self, name: str, download: bool, saved: Path | None) -> None:
        from torchvision import models

        whole = models.get_model(name, weights="DEFAULT" if download else None).eval()
        if hasattr(whole, "transform_input"):
            # GoogLeNet and Inception rescale their input only when built with published weights.
            whole.transform_input = self.config.pretrained
        if name == "googlenet":  # It drops these training heads when built with published weights.
            whole.aux_logits, whole.aux1, whole.aux2 = False, None, None
        self.network = whole if self.config.output == "classifier" else self._cut(whole)
        if saved:
            safetensors.torch.load_model(self.network, saved / WEIGHTS)

    def _cut(self, whole: nn.Module) -> nn.Module:
        from torchvision.models import feature_extraction

        nodes = feature_extraction.get_graph_node_names(whole)[1]
        pools = [i for i, node in enumerate(nodes) if node in ("avgpool", "adaptive_avg_pool2d")]
        if not pools:
            raise RaycapError(
                f"encoder.name: {self.config.name} has no final pooling layer to cut at. "
                "Take this architecture from timm or transformers."
            )
        return feature_extraction.create_feature_extractor(whole, {nodes[pools[-1] - 1]: "grid"})

    def forward(self, images: Tensor) -> Tensor:
        found = self.network(images)
        return found["grid"] if self.config.output == "grid" else found[:, :, None, None]


class TransformersBackbone(Backbone):
    prefix = ""

    def build(self, name: str, download: bool, saved: Path | None) -> None:
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        folder = saved or hub_file(name, "config.json").parent
        if download:
            hub_file(name, WEIGHTS)
        settings = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        tower = getattr(settings, "vision_config", None)
        if not saved and type(tower) in transformers.MODEL_MAPPING:
            settings = tower  # Of an image-text model such as SigLIP, the text tower is not needed.
        if not saved and settings.model_type == "vit_mae":
            settings.mask_ratio = 0.0
        if download or saved:
            network, report = transformers.AutoModel.from_pretrained(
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
            network = transformers.AutoModel.from_config(settings, trust_remote_code=False)
        self.network = network
        keep_tokens_contiguous(network)
        for module in network.modules():
            if isinstance(module, nn.MultiheadAttention) and module.batch_first:
                module.register_forward_pre_hook(_tokens_first)
        if not saved:
            self.statistics, self.bgr = processor_settings(name)

    def forward(self, images: Tensor) -> Tensor:
        return _as_grid(self._outputs(images).last_hidden_state)

    def with_embedding(self, images: Tensor) -> tuple[Tensor, Tensor]:
        found = self._outputs(images)
        if getattr(found, "pooler_output", None) is None:
            return super().with_embedding(images)
        return _as_grid(found.last_hidden_state), found.pooler_output.flatten(1)

    def _outputs(self, images: Tensor) -> Any:
        # Image-text models such as CLIP hold the image network as one of their parts.
        network = getattr(self.network, "vision_model", self.network)
        if network.config.model_type in _OF_ONE_SIZE:
            return network(pixel_values=images, interpolate_pos_encoding=True)
        if network.config.model_type == "vit_mae" and not network.config.mask_ratio:
            # It orders its patches by this noise, even when it masks none.
            order = torch.arange(
                network.embeddings.patch_embeddings.num_patches, device=images.device
            )
            return network(pixel_values=images, noise=order.expand(len(images), -1))
        return network(pixel_values=images)

    def save(self, folder: Path) -> None:
        # Its own format, which later transformers releases convert when they rename weights.
        self.network.save_pretrained(folder)


def _tokens_first(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """In memory. Otherwise SigLIP's pooling head copies its frozen weights for every token."""
    return tuple(x.transpose(0, 1).contiguous().transpose(0, 1) for x in inputs)


def _as_grid(states: Tensor) -> Tensor:
    if states.ndim == 4:
        return states
    # Class and register tokens come first, and are too few to make another row of patches.
    side = int(states.shape[1] ** 0.5)
    return states[:, -side * side :].transpose(1, 2).unflatten(2, (side, side))


def build_backbone(config: EncoderConfig, saved: Path | None = None) -> Backbone:
    kinds = (TimmBackbone, TorchvisionBackbone, TransformersBackbone)
    kind = next(kind for kind in kinds if config.name.startswith(kind.prefix))
    if config.stage is not None and kind is not TimmBackbone:
        raise RaycapError("encoder.stage: only timm encoders have stages. Set it to null.")
    if config.output == "classifier" and kind is TransformersBackbone:
        raise RaycapError("encoder.output: a classifier needs a timm or torchvision encoder.")
    # torchvision builds a whole classifier, of which only a part may be stored.
    if not saved or kind is TorchvisionBackbone:
        return kind(config, saved)
    with no_larger_than(*map(Location.of, saved.glob("*.safetensors"))):
        return kind(config, saved)


def processor_settings(name: str) -> tuple[Statistics, bool]:
    """How a transformers model wants its pixels: their statistics, and whether they are BGR.

    The processor is loaded, since its class knows what its file omits.
    """
    from transformers import AutoImageProcessor

    if not (file := _processor_file(name)):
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


def find_layers(network: nn.Module, kinds: tuple[str, ...] = DINOV2 + SIGLIP) -> Any:
    """The list of layers of a vision transformer of one of these `kinds`, or None."""
    tower = getattr(network, "vision_model", network)  # SigLIP's text tower has the same class.
    return next((next(x.children()) for x in tower.modules() if type(x).__name__ in kinds), None)


def keep_tokens_contiguous(network: nn.Module) -> None:
    """SigLIP's patches come channel by channel, and each layer norm would transpose them again."""
    if layers := find_layers(network, SIGLIP):
        layers[0].register_forward_pre_hook(_contiguous)


def _contiguous(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return *(tokens.contiguous() for tokens in inputs[:1]), *inputs[1:]
