"""The base model in an `encoder/` folder: transformers' own files, and `encoder.json`."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

import torch
import transformers
from pydantic import model_validator

from raycap.config import Count
from raycap.errors import RaycapError, first_line
from raycap.machine import require_memory
from raycap.models.devices import runs_on_bf16_cpu
from raycap.models.vision.encoder import EncoderDescription
from raycap.models.vlm.download import read_config, trusts_remote_code
from raycap.models.vlm.template import Template
from raycap.models.weights import verify
from raycap.storage import Location, fingerprint
from raycap.storage.lock import local_copy

transformers.utils.logging.disable_progress_bar()

# A CPU compiles bf16 kernels for each length of sequence, and would keep 1,024: half a gigabyte.
_KERNEL_CACHES, _KERNELS_KEPT = ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"), 64


class _Description(EncoderDescription):
    weights: Count
    memory: Count
    dtype: Literal["float32", "bfloat16"]
    may_halve: bool
    why_plain: str | None
    axes: int | None = None

    @model_validator(mode="after")
    def _has_what_the_fast_path_needs(self) -> Self:
        if self.why_plain is None and self.axes is None:
            raise ValueError("axes: is missing")
        return self


@dataclass(frozen=True)
class Backbone:
    folder: Path
    description: dict[str, Any]

    @classmethod
    def at(cls, folder: Location) -> Self:
        description = _Description.read(folder).model_dump()
        backbone = cls(local_copy(folder, fingerprint(folder.uri, description)), description)
        if backbone.dtype == "bfloat16":  # Now, as the first kernel that runs reads them.
            for name in _KERNEL_CACHES:
                os.environ.setdefault(name, str(_KERNELS_KEPT))
        return backbone

    @property
    def dtype(self) -> str:
        """A model folder moves between machines, so each picks its own type to run in."""
        halved = self.description["may_halve"] and runs_on_bf16_cpu()
        return "bfloat16" if halved else self.description["dtype"]

    @property
    def is_fast(self) -> bool:
        return self.description["why_plain"] is None

    @cached_property
    def template(self) -> Template:
        config = read_config(self.folder, str(self.folder))
        return Template(load_processor(self.folder, str(self.folder)), config, self.folder)

    def load_network(self, to_run: bool = True) -> Any:
        """Frozen, on the CPU."""
        require_memory(str(self.folder), self.description["memory"])
        verify(self.folder, self.description["sha256"])
        dtype = self.dtype if to_run else self.description["dtype"]
        return load_network(self.folder, dtype, str(self.folder))


def load_processor(folder: Path, name: str) -> Any:
    trust = trusts_remote_code()
    try:
        return transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=trust)
    except Exception as error:  # Its tokenizer and image processor have errors of their own.
        raise RaycapError(f"{name}: its processor cannot load: {first_line(error)}") from error


def load_network(folder: Path, dtype: str, name: str) -> Any:
    options = {"dtype": getattr(torch, dtype), "trust_remote_code": trusts_remote_code()}
    auto: Any = transformers.AutoModelForImageTextToText
    try:
        network, report = auto.from_pretrained(
            folder, use_safetensors=True, output_loading_info=True, **options
        )
    except Exception as error:
        raise RaycapError(f"{name}: its weights cannot load: {first_line(error)}") from error
    if missing := sorted(report["missing_keys"]):  # transformers would make them up.
        raise RaycapError(f"{name}: its weights lack {missing[0]}. Copy the model again.")
    return network.eval().requires_grad_(False)
