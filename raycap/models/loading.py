"""Finding a trained model, on disk, on S3 or on the Hugging Face hub, and loading it."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from raycap.config import DecodeConfig
from raycap.errors import RaycapError, first_line
from raycap.models.base import CaptionModel
from raycap.models.devices import best_device
from raycap.models.folder import ModelFolder
from raycap.models.vision.encoder import ImageEncoder
from raycap.storage import Location

_HUB = "hf://"
_REPOSITORY = re.compile(r"\w[\w-]*/\w[\w.-]*(@(refs/pr/)?[\w.-]+)?", re.ASCII)
_DEFAULT_STORAGE = "runs"


class LoadedModel(NamedTuple):
    encoder: ImageEncoder
    model: CaptionModel
    tuned: DecodeConfig


def load_model(model: str | os.PathLike[str], device: str | None = None) -> LoadedModel:
    folder = find_model(model)
    try:
        target = torch.empty(0, device=device or best_device()).device
    except (RuntimeError, AssertionError) as error:
        raise RaycapError(f"device {device!r}: torch cannot use it here: {error}") from error
    loaded, tuned = folder.load_model().to(target), folder.decoding()
    return LoadedModel(folder.load_encoder().to_inference(target), loaded, tuned)


def load_ensemble(
    models: Sequence[str | os.PathLike[str]], device: str | None = None
) -> list[LoadedModel]:
    """Members with the same encoder share one copy, so that an image is encoded once."""
    members = [load_model(model, device) for model in models]
    if len(members) == 1:
        return members
    first, encoders = members[0].model, dict[str, ImageEncoder]()
    for name, member in zip(models, members, strict=True):
        try:
            if member.model.config.family != first.config.family:
                raise RaycapError("it is of another family.")
            first.ensemble([member.model])
        except RaycapError as cause:
            refusal = f"{name}: cannot join {models[0]} in an ensemble, as {cause}"
            raise RaycapError(refusal) from None
    return [
        member._replace(encoder=encoders.setdefault(member.encoder.identity(), member.encoder))
        for member in members
    ]


def find_model(model: str | os.PathLike[str]) -> ModelFolder:
    if not is_on_hub(model):
        return ModelFolder.find(Location.of(model))
    # Only the model's own files: a repository may hold a whole run, whose checkpoints are large.
    snapshot = _download(str(model), ["model.json"])
    try:
        folder = ModelFolder.find(Location.of(snapshot))
    except RaycapError:
        raise RaycapError(
            f"{model}: this Hugging Face repository holds no raycap model. "
            "It needs the files of a run's model/ folder."
        ) from None
    files = ["model.json", "decoding.json", "encoder/*.json", "encoder/model*.safetensors"]
    return ModelFolder.find(Location.of(_download(str(model), [*files, *folder.config().files])))


def is_on_hub(model: str | os.PathLike[str]) -> bool:
    """`owner/name` is a path, mistyped or not, wherever `owner` is a folder or raycap's `runs`."""
    if not isinstance(model, str) or not _REPOSITORY.fullmatch(model.removeprefix(_HUB)):
        return False
    owner = model.partition("/")[0]
    return model.startswith(_HUB) or not (owner == _DEFAULT_STORAGE or Path(owner).exists())


def _download(model: str, files: list[str]) -> str:
    from huggingface_hub import errors, snapshot_download

    repository, _, revision = model.removeprefix(_HUB).partition("@")
    patterns = [folder + name for folder in ("", "model/") for name in files]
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
        cause = f"failed: {first_line(error).rstrip('.')}"
    local = "" if model.startswith(_HUB) else f"no such folder in {Path.cwd()}, and "
    raise RaycapError(f"{model}: {local}the Hugging Face hub {cause}.")
