"""The layers of the vision transformers that raycap has been tuned on."""

from typing import Any

from torch import nn

# transformers' classes that hold only a list of layers.
DINOV2, SIGLIP = ("Dinov2Encoder",), ("SiglipEncoder", "Idefics3Encoder")


def find_layers(network: nn.Module, kinds: tuple[str, ...] = DINOV2 + SIGLIP) -> Any:
    tower = getattr(network, "vision_model", network)  # SigLIP's text tower has the same class.
    return next((next(x.children()) for x in tower.modules() if type(x).__name__ in kinds), None)


def keep_tokens_contiguous(network: nn.Module) -> None:
    """SigLIP's patches come channel by channel, and each layer norm would transpose them again."""
    if layers := find_layers(network, SIGLIP):
        layers[0].register_forward_pre_hook(_contiguous)


def _contiguous(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return *(tokens.contiguous() for tokens in inputs[:1]), *inputs[1:]
