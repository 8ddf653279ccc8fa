"""Finding a trained model, on disk, on S3 or on the Hugging Face hub, and loading it."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from raycap.config import DecodeConfig
from raycap.errors import RaycapError
from raycap.models.devices import best_device
from raycap.models.folder import ModelFolder
from raycap.models.skeleton_key.decoders import Decoder
from raycap.models.vision.encoder import GridEncoder
from raycap.storage import Location

_HUB = "hf://"
_REPOSITORY = re.compile(r"\w[\w-]*/\w[\w.-]*(@(refs/pr/)?[\w.-]+)?", re.ASCII)
_DEFAULT_STORAGE = "runs"
# A repository may hold a whole run, whose checkpoints are large.
_MODEL_FILES = [
    "model.json",
    "decoding.json",
    "vocabularies.json",
    "decoder.safetensors",
    "encoder/*.json",
    "encoder/model*.safetensors",
]


class LoadedModel(NamedTuple):
    encoder: GridEncoder
    decoder: Decoder
    tuned: DecodeConfig


def load_model(model: str | os.PathLike[str], device: str | None = None) -> LoadedModel:
    folder = find_model(model)
    try:
        target = torch.empty(0, device=device or best_device()).device
    except (RuntimeError, AssertionError) as error:
        raise RaycapError(f"device {device!r}: torch cannot use it here: {error}") from error
    decoder, tuned = folder.decoder().to(target), folder.decoding()
    return LoadedModel(GridEncoder.load(folder.encoder).frozen_on(target), decoder, tuned)


def load_ensemble(
    models: Sequence[str | os.PathLike[str]], device: str | None = None
) -> list[LoadedModel]:
    """Members with the same encoder share one copy, so that an image is encoded once."""
    members = [load_model(model, device) for model in models]
    if len(members) == 1:
        return members
    encoders: dict[str, GridEncoder] = {}
    for model, member in zip(models, members, strict=True):
        if _language(member.decoder) != _language(members[0].decoder):
            raise RaycapError(
                f"{model}: cannot join {models[0]} in an ensemble, as its vocabulary, decoder or "
                "level differs. Train both on the same data, with the same text settings."
            )
    return [
        member._replace(encoder=encoders.setdefault(member.encoder.identity(), member.encoder))
        for member in members
    ]


def _language(decoder: Decoder) -> object:
    return decoder.config.level, {part: known.words for part, known in decoder.vocabularies.items()}


def find_model(model: str | os.PathLike[str]) -> ModelFolder:
    if not is_on_hub(model):
        return ModelFolder.find(Location.of(model))
    snapshot = _download(str(model))
    try:
        return ModelFolder.find(Location.of(snapshot))
    except RaycapError:
        raise RaycapError(
            f"{model}: this Hugging Face repository holds no raycap model. "
            "It needs the files of a run's model/ folder."
        ) from None


def is_on_hub(model: str | os.PathLike[str]) -> bool:
    """`owner/name` is a path, mistyped or not, wherever `owner` is a folder or raycap's `runs`."""
    if not isinstance(model, str) or not _REPOSITORY.fullmatch(model.removeprefix(_HUB)):
        return False
    owner = model.partition("/")[0]
    return model.startswith(_HUB) or not (owner == _DEFAULT_STORAGE or Path(owner).exists())


def _download(model: str) -> str:
    from huggingface_hub import errors, snapshot_download

    repository, _, revision = model.removeprefix(_HUB).partition("@")
    patterns = [folder + name for folder in ("", "model/") for name in _MODEL_FILES]
    try:
        return snapshot_download(repository, revision=revision or None, allow_patterns=patterns)
    except errors.RepositoryNotFoundError:
        cause = "has no such repository. For a private or gated one, set HF_TOKEN"
    except errors.RevisionNotFoundError:
        cause = f"has no revision {revision or 'main'} of it"
    except errors.HFValidationError:
        cause = "allows no such name"
    except errors.LocalEntryNotFoundError:
        cause = "cannot be reached. Check the network, HF_ENDPOINT and HF_HUB_OFFLINE"
    except Exception as error:  # Its HTTP client and its file transfer have errors of their own.
        cause = f"failed: {(str(error).strip() or repr(error)).splitlines()[0].rstrip('.')}"
    local = "" if model.startswith(_HUB) else f"no such folder in {Path.cwd()}, and "
    raise RaycapError(f"{model}: {local}the Hugging Face hub {cause}.")
