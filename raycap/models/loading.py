"""Finding a trained model, on disk, on S3 or on the Hugging Face hub, and loading it."""

import os
from collections.abc import Sequence
from typing import NamedTuple

import torch

from raycap.config import DecodeConfig
from raycap.errors import RaycapError
from raycap.models.base import CaptionModel
from raycap.models.confidence import CALIBRATION_FILES, Calibration
from raycap.models.devices import best_device
from raycap.models.folder import ModelFolder
from raycap.models.hub import download, is_on_hub
from raycap.models.unfinished import best_so_far, is_unfinished
from raycap.models.vision.encoder import ImageEncoder
from raycap.models.vision.int8 import note_fallback
from raycap.storage import Location

_OWN_FILES = ["model.json", "decoding.json", "dials.json", *CALIBRATION_FILES]
_ENCODER_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "model*.safetensors"]


class LoadedModel(NamedTuple):
    encoder: ImageEncoder
    model: CaptionModel
    tuned: DecodeConfig
    calibration: Calibration


def load_model(model: str | os.PathLike[str], device: str | None = None) -> LoadedModel:
    folder = find_model(model)
    try:
        target = torch.empty(0, device=device or best_device()).device
    except (RuntimeError, AssertionError) as error:
        raise RaycapError(f"device {device!r}: torch cannot use it here: {error}") from error
    try:
        loaded, tuned = folder.load_model().to(target), folder.decoding()
        encoder = folder.load_encoder().to_inference(target)
        if encoder.config.int8:
            note_fallback()
        return LoadedModel(encoder, loaded, tuned, Calibration.load(folder.place, loaded))
    except torch.OutOfMemoryError as error:
        raise RaycapError(f"{model}: does not fit in the memory of {target}.") from error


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
    """A model of transformers, or a run in training, is set up as a model folder here."""
    if is_pretrained(model):
        from raycap.models.vlm.pretrained import pretrained_folder

        return pretrained_folder(str(model) if is_on_hub(model) else Location.of(model).uri)
    if not is_on_hub(model):
        place = Location.of(model)
        if _is_phase(place):
            return best_so_far(place.parent.parent, place.name)
        run = _unfinished_run(place)
        return best_so_far(run) if run else ModelFolder.find(place).check()
    # Only the model's own files: a repository may hold a whole run, whose checkpoints are large.
    snapshot = _download(str(model), ["model.json"])
    try:
        folder = ModelFolder.find(snapshot)
    except RaycapError:
        raise RaycapError(
            f"{model}: this Hugging Face repository holds no raycap model, and none of "
            "transformers. It needs the files of a run's model/ folder, or a config.json."
        ) from None
    files = [*_OWN_FILES, *(f"encoder/{name}" for name in _ENCODER_FILES)]
    return ModelFolder.find(_download(str(model), [*files, *folder.config().files])).check()


def is_downloaded(model: str) -> bool:
    """Whether `find_model` gives a folder that only this machine has."""
    if is_on_hub(model) or is_pretrained(model):
        return True
    return _is_phase(place := Location.of(model)) or bool(_unfinished_run(place))


def is_pretrained(model: str | os.PathLike[str]) -> bool:
    """Whether it is a model of transformers, rather than one that raycap trained."""
    marks = ["model.json", "config.json"]
    place = _download(str(model), marks) if is_on_hub(model) else Location.of(model)
    is_own = any((folder / "model.json").is_file() for folder in (place, place / "model"))
    return not is_own and (place / "config.json").is_file()


def _is_phase(place: Location) -> bool:
    """Whether it is `checkpoints/PHASE` of a run, as Ray Train lists them."""
    return place.parent.name == "checkpoints" and (place / "state.json").is_file()


def _unfinished_run(place: Location) -> Location | None:
    """`place` may name the run, or the `model/` that it does not have yet."""
    runs = [place, place.parent] if place.name == "model" else [place]
    return next(filter(is_unfinished, runs), None)


def _download(model: str, files: list[str]) -> Location:
    return Location.of(download(model, [top + name for top in ("", "model/") for name in files]))
