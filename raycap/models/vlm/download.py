"""From a model's name to its files on this machine. What cannot work is refused before that."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from huggingface_hub.constants import HF_HUB_CACHE

from raycap.errors import RaycapError, first_line
from raycap.machine import require_disk, require_memory
from raycap.models import hub
from raycap.progress import say
from raycap.storage import Location, fingerprint
from raycap.storage.lock import local_copy

# Consent is the user's, so it is no setting: a downloaded model's files could grant that.
TRUST_VARIABLE = "RAYCAP_TRUST_REMOTE_CODE"
WEIGHTS = "model*.safetensors"
_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]
_LARGE_MODEL = 1_000_000_000


class Download(NamedTuple):
    folder: Path
    dtype: str  # To load it in.
    weights: int

    @property
    def memory(self) -> int:
        return self.weights * int(getattr(torch, self.dtype).itemsize)


def trusts_remote_code() -> bool:
    return os.environ.get(TRUST_VARIABLE) == "1"


def inspect_model(name: str, dtype: str) -> Download:
    """Fetch the small files alone, and check the model against this machine."""
    if hub.is_on_hub(name):
        folder = hub.download(name, _SMALL_FILES + ["*.py"] * trusts_remote_code())
    else:
        place = Location.of(name)
        stamps = [] if place.is_local else [file.stamp() for file in place.children()]
        folder = local_copy(place, fingerprint(place.uri, stamps))
    config = read_config(folder, name)
    try:
        with torch.device("meta"):
            network = transformers.AutoModelForImageTextToText.from_config(
                config, trust_remote_code=trusts_remote_code()
            )
    except ValueError:
        raise RaycapError(
            f"{name}: is a {config.model_type} model, which writes no text about images. raycap "
            "takes its own models, and those that AutoModelForImageTextToText loads."
        ) from None
    weights = sum(tensor.numel() for tensor in network.parameters())
    if dtype == "auto":
        dtype = "bfloat16" if weights >= _LARGE_MODEL else "float32"
    found = Download(folder, dtype, weights)
    require_memory(name, found.memory)
    if hub.is_on_hub(name) and not any(folder.glob(WEIGHTS)):
        stored = weights * (config.dtype or torch.float32).itemsize
        require_disk(Location.of(HF_HUB_CACHE), stored, f"{name}'s download", "Or set HF_HOME.")
    return found


def download_model(name: str, dtype: str) -> Download:
    found = inspect_model(name, dtype)
    if hub.is_on_hub(name):
        if not any(found.folder.glob(WEIGHTS)):
            say(f"Downloading {name}, which has {found.weights / 1e6:,.0f} million weights")
        hub.download(name, [WEIGHTS])
    if not any(found.folder.glob(WEIGHTS)):
        raise RaycapError(
            f"{name}: has no {WEIGHTS}, and raycap never unpickles weights. "
            "Load it with transformers, call save_pretrained, and name that folder."
        )
    return found


def read_config(folder: Path, name: str) -> Any:
    if not (file := Location.of(folder / "config.json")).is_file():
        raise RaycapError(f"{name}: is no transformers model, as it has no config.json.")
    stated = file.read_json()
    stated = stated if isinstance(stated, dict) else {}
    is_native = str(stated.get("model_type")) in transformers.CONFIG_MAPPING
    if "auto_map" in stated and not (is_native or trusts_remote_code()):
        raise RaycapError(
            f"{name}: needs to run Python code of its own, which could do anything on this "
            f"machine. If you trust it, set {TRUST_VARIABLE}=1."
        )
    try:
        return transformers.AutoConfig.from_pretrained(
            folder, trust_remote_code=trusts_remote_code()
        )
    except Exception as error:  # Each architecture validates in its own way.
        cause = first_line(error)
        raise RaycapError(f"{name}: transformers cannot read its config.json: {cause}") from error
