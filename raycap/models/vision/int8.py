"""Linear layers in 8-bit integers, which an x86 CPU multiplies at least twice as fast as floats.

Each token has a scale and an offset of its own, so nothing is calibrated, and an image's features
do not depend on the rest of its batch. The kernels are no public API of torch, so they are tried
once. Where they do not run, a new encoder is made without int8. One that was made with it rounds
the same numbers in floats, so that a cache and a model see one kind of features on any machine.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from raycap.config import EncoderConfig
from raycap.errors import first_line
from raycap.progress import say

# Without VNNI instructions, two products are summed in 16 bits: 2 × 255 × 63 just fits.
_LARGEST_WEIGHT, _LARGEST_INPUT = 63, 255
_TINY = 1e-12
# In this share of SigLIP's layers, from the end, a few inputs of the last product dwarf all others.
_SHARE_WITH_OUTLIERS = 0.25
# transformers' classes that hold only a list of layers.
_DINOV2, _SIGLIP = ("Dinov2Encoder",), ("SiglipEncoder", "Idefics3Encoder")
_say_once = functools.cache(say)


class Int8Linear(nn.Module):
    """With x ≈ low + step · q, x Wᵀ is step · q Wᵀ + low · (the sums of W's rows)."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        weight = linear.weight.detach()
        rounded, self.scales = _rounded_weights(weight)
        self.integers = rounded.to(torch.int8)
        self.zeros = torch.zeros(len(weight), dtype=torch.long)
        self.sums = rounded.sum(1) * self.scales
        self.bias = torch.zeros(len(weight)) if linear.bias is None else linear.bias.detach()

    @functools.cached_property
    def _packed(self) -> Tensor:
        return torch.ops.onednn.qlinear_prepack(self.integers, None)

    def __getstate__(self) -> dict[str, Any]:
        """oneDNN's layout cannot be pickled, and depends on the CPU."""
        return {name: x for name, x in super().__getstate__().items() if name != "_packed"}

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.flatten(0, -2)
        low, step = _low_and_step(rows)
        scaled = (rows - (low - step / 2)).div_(step)
        # The cast rounds down. NumPy's is five times as fast as torch's.
        integers = torch.from_numpy(scaled.numpy().astype("uint8"))
        product = torch.ops.onednn.qlinear_pointwise(
            integers, 1.0, 0, self._packed, self.scales, self.zeros, None,
            1.0, 0, torch.float32, "none", [], "",
        )  # fmt: skip
        outputs = torch.addcmul(self.bias, product, step, out=product).addcmul_(low, self.sums)
        return outputs.unflatten(0, inputs.shape[:-1])


class RoundedLinear(nn.Module):
    """What `Int8Linear` computes, on any device and in any type of float, with no gain in speed."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        rounded, scales = _rounded_weights(linear.weight.detach().float())
        self.weight, self.bias = (rounded * scales[:, None]).to(linear.weight.dtype), linear.bias

    def forward(self, inputs: Tensor) -> Tensor:
        low, step = _low_and_step(inputs.float())
        rounded = low + step * ((inputs - low) / step).round()
        return nn.functional.linear(rounded.to(self.weight.dtype), self.weight, self.bias)


def _rounded_weights(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Whole numbers, and each row's scale."""
    scales = weight.abs().amax(1).clamp(min=_TINY) / _LARGEST_WEIGHT
    return (weight / scales[:, None]).round(), scales


def _low_and_step(tokens: Tensor) -> tuple[Tensor, Tensor]:
    low, high = tokens.amin(-1, keepdim=True), tokens.amax(-1, keepdim=True)
    return low, (high - low).clamp_(min=_TINY) / _LARGEST_INPUT


@functools.cache
def int8_trouble() -> str | None:
    """Why this machine would be no faster in int8, or would compute something else."""
    if not torch.cpu.get_capabilities().get("avx2"):
        return "the CPU has no AVX2 instructions"
    linear = nn.utils.skip_init(nn.Linear, 64, 16, bias=False)
    nn.init.ones_(linear.weight)
    inputs = torch.ones(8, 64)
    inputs[:, 0] = 0  # All other products are then the largest there are.
    try:
        is_right = Int8Linear(linear)(inputs).allclose(torch.tensor(63.0))
    except Exception as error:  # Any release may remove them, or change their arguments.
        return f"this torch lacks oneDNN's kernels ({first_line(error).rstrip('.')})"
    return None if is_right else "this torch's kernels give wrong sums"


def can_quantize(network: nn.Module) -> bool:
    return _find_layers(network) is not None


def quantize(network: nn.Module) -> None:
    """In place, for inference."""
    layers = _find_layers(network)
    if not layers:
        return
    is_fp32_on_cpu = all(x.is_cpu and x.dtype == torch.float32 for x in layers.parameters())
    kind = Int8Linear if is_fp32_on_cpu and not int8_trouble() else RoundedLinear
    exact = round(_SHARE_WITH_OUTLIERS * len(layers)) if _find_layers(network, _SIGLIP) else 0
    in_floats = {layer.mlp.fc2 for layer in layers[len(layers) - exact :]}
    for parent in list(layers.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.Linear) and child not in in_floats:
                setattr(parent, name, kind(child))
            elif type(child).__name__ == "GELUTanh":  # Within 0.0005, and four times as fast.
                setattr(parent, name, nn.GELU())


def where_faster(config: EncoderConfig, on_gpus: bool = False) -> EncoderConfig:
    """The settings of a new encoder: without int8, and under that key, where it gains nothing."""
    if not config.int8:
        return config
    if not on_gpus and not torch.cuda.is_available():
        if not (trouble := int8_trouble()):
            return config
        _say_once(f"Note: the encoder runs in plain PyTorch, without int8, as {trouble}.")
    return config.model_copy(update={"int8": False})


def note_fallback() -> None:
    """For a stored model that was trained on int8 features."""
    if not torch.cuda.is_available() and (trouble := int8_trouble()):
        _say_once(f"Note: the encoder imitates int8 in floats, which is slower, as {trouble}.")


def note_unsupported() -> None:
    _say_once(
        "Note: the encoder runs in plain PyTorch, without int8, as it is for DINOv2, SigLIP, and "
        "SmolVLM on the fast path."
    )


def keep_tokens_contiguous(network: nn.Module) -> None:
    """SigLIP's patches come channel by channel, and each layer norm would transpose them again."""
    if layers := _find_layers(network, _SIGLIP):
        layers[0].register_forward_pre_hook(_contiguous)


def _contiguous(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return *(tokens.contiguous() for tokens in inputs[:1]), *inputs[1:]


def _find_layers(network: nn.Module, kinds: tuple[str, ...] = _DINOV2 + _SIGLIP) -> Any:
    """The list of layers of a vision transformer of one of these `kinds`, or None."""
    tower = getattr(network, "vision_model", network)  # SigLIP's text tower has the same class.
    return next((next(x.children()) for x in tower.modules() if type(x).__name__ in kinds), None)
