"""Models on the Hugging Face hub: telling their names from paths, and downloading them."""

import os
import re
from pathlib import Path

from raycap.errors import RaycapError, first_line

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
