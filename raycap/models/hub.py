"""Published models: telling Hugging Face's names from paths, downloading, and loading.

`download` asks the hub for its latest files, and falls back on the cache. `hub_file` looks in the
cache first, so that an image encoder and the features that it keys stay the same.
"""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from raycap.errors import RaycapError, first_line
from raycap.progress import say

WEIGHT_FILES = "model*.safetensors"
_HUB = "hf://"
_REPOSITORY = re.compile(r"\w[\w-]*/\w[\w.-]*(@(refs/pr/)?[\w.-]+)?", re.ASCII)
_DEFAULT_STORAGE = "runs"


def is_on_hub(model: str | os.PathLike[str]) -> bool:
    """`owner/name` is a path, mistyped or not, wherever `owner` is a folder or raycap's `runs`."""
    if not isinstance(model, str) or not _REPOSITORY.fullmatch(model.removeprefix(_HUB)):
        return False
    owner = model.partition("/")[0]
    return model.startswith(_HUB) or not (owner == _DEFAULT_STORAGE or Path(owner).exists())


def hub_file(repository: str, name: str) -> Path:
    """A file of a Hugging Face model. The hub is asked only for what is not on this machine."""
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    if Path(repository).is_dir():
        return Path(repository, name)
    cached = try_to_load_from_cache(repository, name)
    if isinstance(cached, str):
        return Path(cached)
    try:
        if cached is None:  # Otherwise the cache remembers that the repository lacks this file.
            return Path(hf_hub_download(repository, name))
    except errors.LocalEntryNotFoundError as error:  # Also for a 503. It is a FileNotFoundError.
        raise ConnectionError(f"the Hugging Face hub did not answer for {name}") from error
    except errors.RemoteEntryNotFoundError:
        pass
    raise FileNotFoundError(f"{repository} has no {name}")


def download(model: str, patterns: list[str]) -> Path:
    """The model's folder in the cache, with at least the files that match `patterns`."""
    from huggingface_hub import errors, snapshot_download

    repository, _, revision = model.removeprefix(_HUB).partition("@")
    try:
        return Path(
            snapshot_download(repository, revision=revision or None, allow_patterns=patterns)
        )
    except errors.GatedRepoError:
        raise RaycapError(
            f"{model}: is gated. Accept its terms on its Hugging Face page, and set HF_TOKEN."
        ) from None
    except errors.RepositoryNotFoundError:
        cause = "has no such repository. For a private or gated one, set HF_TOKEN"
    except errors.RevisionNotFoundError:
        cause = f"has no revision {revision or 'main'} of it"
    except errors.HFValidationError:
        cause = "allows no such name"
    except errors.LocalEntryNotFoundError:
        cause = "cannot be reached. Check the network, HF_ENDPOINT and HF_HUB_OFFLINE"
    except Exception as error:  # Its HTTP client and its file transfer have errors of their own.
        cause = f"failed: {first_line(error).rstrip('.')}"
    local = "" if model.startswith(_HUB) else f"no such folder in {Path.cwd()}, and "
    raise RaycapError(f"{model}: {local}the Hugging Face hub {cause}.")


def download_weights(model: str, folder: Path) -> None:
    """Add the weights to `folder`, which has the model's small files, unless it is a local one."""
    if is_on_hub(model):
        if not any(folder.glob(WEIGHT_FILES)):
            say(f"Downloading {model}")
        download(model, [WEIGHT_FILES])
    if not any(folder.glob(WEIGHT_FILES)):
        raise RaycapError(
            f"{model}: has no {WEIGHT_FILES}, and raycap never unpickles weights. "
            "Load it with transformers, call save_pretrained, and name that folder."
        )


def load_pretrained(model_class: Any, folder: Path, name: object, **options: Any) -> Any:
    """A transformers model, frozen. It is refused if transformers would make up some weights."""
    with explained(f"{name}: its weights cannot load"):
        network, report = model_class.from_pretrained(
            folder, use_safetensors=True, output_loading_info=True, **options
        )
    if missing := report["missing_keys"]:
        raise RaycapError(f"{name}: its weights lack {min(missing)}. Copy the model again.")
    return network.eval().requires_grad_(False)


@contextlib.contextmanager
def explained(problem: str) -> Iterator[None]:
    """Report any error as that problem's cause: each architecture and tokenizer has its own."""
    try:
        yield
    except Exception as error:
        raise RaycapError(f"{problem}: {first_line(error)}") from error
