"""Tensors in safetensors files, on any storage, and the checksums that vouch for them.

safetensors checks only a file's header and length. The JSON file beside the weights has their
SHA-256, and without that they load unchecked.
"""

import contextlib
import hashlib
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated

import safetensors
import safetensors.torch
from pydantic import Field
from torch import Tensor, nn

from raycap.errors import RaycapError
from raycap.storage import Location

Checksums = dict[Annotated[str, Field(pattern=r"^[^/]+\.safetensors$")], str]  # By file name.


def write_tensors(target: Location, tensors: dict[str, Tensor]) -> str:
    """Returns the file's checksum."""
    return write_snapshot(target, snapshot(tensors))


def snapshot(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Copies on the host. safetensors refuses tensors that share memory, as tied embeddings do."""
    return {name: x.detach().to("cpu", copy=True).contiguous() for name, x in tensors.items()}


def write_snapshot(target: Location, copies: dict[str, Tensor]) -> str:
    content = safetensors.torch.save(copies)
    target.write_bytes(content)
    return hashlib.sha256(content).hexdigest()


def read_tensors(file: Location, checksums: Mapping[str, str] | None = None) -> dict[str, Tensor]:
    content = file.read_bytes()
    expected = (checksums or {}).get(file.name)
    if expected is not None and hashlib.sha256(content).hexdigest() != expected:
        raise _damaged(file, "they do not match their checksum")
    try:
        return safetensors.torch.load(content)
    except safetensors.SafetensorError as error:
        raise _damaged(file, str(error)) from error


def with_prefix(prefix: str, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {k.removeprefix(prefix): x for k, x in weights.items() if k.startswith(prefix)}


def checksums_of(folder: Location) -> Checksums:
    return {x.name: _sha256(x) for x in folder.children() if x.name.endswith(".safetensors")}


def verify(copy: Path, checksums: Mapping[str, str], original: Location | None = None) -> None:
    """Check files that a library loads. If they are a temporary copy, errors name `original`."""
    for name, expected in checksums.items():
        file = Location.of(copy / name)
        named = original / name if original else file
        if not file.is_file():
            raise _damaged(named, "the file is missing")
        if _sha256(file) != expected:
            raise _damaged(named, "they do not match their checksum")


@contextlib.contextmanager
def no_larger_than(*files: Location) -> Iterator[None]:
    """Refuse to build a network far larger than its fp32 weights, as an edited size would.

    A layer registers its weights before it fills them, so their memory is never touched.
    """
    # One weight for each byte: tied weights are made twice, and transformers registers each again.
    left = sum(file.info().size or 0 for file in files)
    thread = threading.get_ident()

    def count(_module: nn.Module, _name: str, weights: nn.Parameter | None) -> None:
        nonlocal left
        if weights is not None and threading.get_ident() == thread:
            left -= weights.numel()
            if left < 0:
                raise RuntimeError("its settings describe more weights than are stored")

    with nn.modules.module.register_module_parameter_registration_hook(count):
        yield


def _sha256(file: Location) -> str:
    with file.open() as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _damaged(file: Location, cause: str) -> RaycapError:
    return RaycapError(
        f"{file}: damaged weights ({cause}). Copy the file again. "
        "If raycap can make it again, as in a cache, delete its folder."
    )
