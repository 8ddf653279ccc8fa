"""Linear layers in 8-bit integers, which an x86 CPU multiplies at least twice as fast as floats.

Each token has a scale and an offset of its own, so nothing is calibrated, and an image's features
do not depend on the rest of its batch.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from raycap.errors import first_line
from raycap.progress import say

# Without VNNI instructions, two products are summed in 16 bits: 2 × 255 × 63 just fits.
_LARGEST_WEIGHT, _LARGEST_INPUT = 63, 255
_TINY = 1e-12
# transformers' stacks of layers that were measured, and the share of each, from the end, whose
# last product stays in floats. In SigLIP's, a few huge inputs would drown all others.
_ENCODERS = {"Dinov2Encoder": 0.0, "SiglipEncoder": 0.25, "Idefics3Encoder": 0.25}
_say_once = functools.cache(say)


class Int8Linear(nn.Module):
    """With x ≈ low + step · q, x Wᵀ is step · q Wᵀ + low · (the sums of W's rows)."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        weight = linear.weight.detach()
        self.scales = weight.abs().amax(1).clamp(min=_TINY) / _LARGEST_WEIGHT
        rounded = (weight / self.scales[:, None]).round()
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
        low, high = rows.amin(1, keepdim=True), rows.amax(1, keepdim=True)
        step = (high - low).clamp_(min=_TINY) / _LARGEST_INPUT
        scaled = (rows - (low - step / 2)).div_(step)
        # The cast rounds down. NumPy's is five times as fast as torch's.
        integers = torch.from_numpy(scaled.numpy().astype("uint8"))
        product = torch.ops.onednn.qlinear_pointwise(
            integers, 1.0, 0, self._packed, self.scales, self.zeros, None,
            1.0, 0, torch.float32, "none", [], "",
        )  # fmt: skip
        outputs = torch.addcmul(self.bias, product, step, out=product).addcmul_(low, self.sums)
        return outputs.unflatten(0, inputs.shape[:-1])


@functools.cache
def int8_trouble() -> str | None:
    """Why this machine would be no faster in int8, or would compute something else."""
    if not torch.cpu.get_capabilities().get("avx2"):
        return "the CPU has no AVX2 instructions"
    linear, inputs = nn.utils.skip_init(nn.Linear, 64, 16, bias=False), torch.ones(8, 64)
    nn.init.ones_(linear.weight)
    inputs[:, 0] = 0  # All other products are then the largest there are.
    try:
        is_right = Int8Linear(linear)(inputs).allclose(torch.tensor(63.0))
    except (AttributeError, RuntimeError) as error:
        return f"this torch lacks oneDNN's kernels ({first_line(error).rstrip('.')})"
    return None if is_right else "this torch's kernels give wrong sums"


def can_quantize(network: nn.Module) -> bool:
    return _find_encoder(network) is not None


def quantize(network: nn.Module) -> None:
    """In place, for inference. Only fp32 on a CPU, as a GPU and bf16 are fast already."""
    if not (encoder := _find_encoder(network)) or int8_trouble():
        return
    if not all(x.is_cpu and x.dtype == torch.float32 for x in encoder.parameters()):
        return
    [layers] = encoder.children()
    exact = round(_ENCODERS[type(encoder).__name__] * len(layers))
    kept = {layer.mlp.fc2 for layer in layers[len(layers) - exact :]}
    layers[0].register_forward_pre_hook(_tokens_contiguous)
    for parent in list(layers.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.Linear) and child not in kept:
                setattr(parent, name, Int8Linear(child))
            elif type(child).__name__ == "GELUTanh":  # Within 0.0005, and four times as fast.
                setattr(parent, name, nn.GELU())


def note_fallback(supported: bool = True) -> None:
    """For the driver, as what workers say goes to a log."""
    trouble = None if torch.cuda.is_available() else int8_trouble()
    if not supported:
        trouble = "it is for DINOv2, SigLIP, and SmolVLM on the fast path"
    if trouble:
        _say_once(f"Note: the encoder runs in plain PyTorch, without int8, as {trouble}.")


def _tokens_contiguous(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """SigLIP's patches come channel by channel, and each layer norm would transpose them again."""
    return inputs[0].contiguous(), *inputs[1:]


def _find_encoder(network: nn.Module) -> Any:
    tower = getattr(network, "vision_model", network)  # SigLIP's text tower has the same class.
    return next((x for x in tower.modules() if type(x).__name__ in _ENCODERS), None)
