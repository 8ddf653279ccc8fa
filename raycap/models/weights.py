"""Tensors in safetensors files, on any storage."""

import safetensors
import safetensors.torch
from torch import Tensor

from raycap.errors import RaycapError
from raycap.storage import Location


def write_tensors(target: Location, tensors: dict[str, Tensor]) -> None:
    # Copies, as safetensors refuses tensors that share memory, and tied embeddings do.
    on_cpu = {name: x.detach().to("cpu", copy=True).contiguous() for name, x in tensors.items()}
    target.write_bytes(safetensors.torch.save(on_cpu))


def read_tensors(file: Location) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load(file.read_bytes())
    except safetensors.SafetensorError as error:
        raise RaycapError(f"{file}: damaged weights ({error}). Copy the file again.") from error
