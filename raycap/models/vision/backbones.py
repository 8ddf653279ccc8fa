"""Image networks from timm, torchvision and transformers, each giving a grid [B, D, H, W].

Every library is imported when first needed, since each takes seconds to load.
"""

from pathlib import Path
from typing import Any, ClassVar

import safetensors.torch
import torch
from torch import Tensor, nn

from raycap.config import EncoderConfig
from raycap.errors import RaycapError
from raycap.models.hub import hub_file
from raycap.models.vision.normalisation import IMAGENET, processor_settings
from raycap.models.vision.vit_layers import keep_tokens_contiguous
from raycap.models.weights import no_larger_than
from raycap.storage import Location

_OF_ONE_SIZE = ("siglip_vision_model", "clip_vision_model")  # Unless told to interpolate.
WEIGHTS = "model.safetensors"


class Backbone(nn.Module):
    """`saved` is a folder that `save` wrote; without it, weights come from their publisher."""

    prefix: ClassVar[str]
    network: Any
    statistics: tuple[list[float], list[float]] = IMAGENET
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
