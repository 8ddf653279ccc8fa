"""Finding a trained model, on disk, on S3 or on the Hugging Face hub, and loading it.

A run that is still training gives its best epoch so far, as a temporary `model/` folder. That only
reads the run, and takes no lock, so training goes on undisturbed.
"""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from raycap.config import DecodeConfig, Phase, TrainingArguments
from raycap.errors import RaycapError
from raycap.models.base import CaptionModel, model_class
from raycap.models.confidence import CALIBRATION_FILES, Calibration
from raycap.models.devices import best_device
from raycap.models.folder import ModelFolder
from raycap.models.hub import download, is_on_hub
from raycap.models.vision.encoder import DESCRIPTION, ImageEncoder
from raycap.models.vision.int8 import note_fallback
from raycap.models.weights import with_prefix
from raycap.progress import say
from raycap.runs.checkpoints import CheckpointFiles, TrainerState
from raycap.runs.folder import RunFolder
from raycap.storage import Location, fingerprint
from raycap.storage.lock import local_copy

_MODEL_FILES = ["model.json", "decoding.json", "dials.json", *CALIBRATION_FILES]
_ENCODER_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "model*.safetensors"]
# Each lasts as long as the process: a model may read its files late, and so may a server's replica.
_made: dict[str, tempfile.TemporaryDirectory[str]] = {}
_LUCKY_IMAGES = 5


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
    first = members[0].model
    for name, member in zip(models, members, strict=True):
        try:
            if member.model.config.family != first.config.family:
                raise RaycapError("it is of another family.")
            first.ensemble([member.model])
        except RaycapError as cause:
            refusal = f"{name}: cannot join {models[0]} in an ensemble, as {cause}"
            raise RaycapError(refusal) from None
    encoders: dict[str, ImageEncoder] = {}
    return [
        member._replace(encoder=encoders.setdefault(member.encoder.identity(), member.encoder))
        for member in members
    ]


def find_model(model: str | os.PathLike[str]) -> ModelFolder:
    """A model of transformers, or a run in training, is set up as a model folder here."""
    if is_pretrained(model):
        from raycap.models.vlm.convert import pretrained_folder

        return pretrained_folder(str(model) if is_on_hub(model) else Location.of(model).uri)
    if not is_on_hub(model):
        place = Location.of(model)
        if _is_phase(place):
            return best_so_far(RunFolder(place.parent.parent), place.name)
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
    files = [*_MODEL_FILES, *(f"encoder/{name}" for name in _ENCODER_FILES)]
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
    is_raycaps = any((folder / "model.json").is_file() for folder in (place, place / "model"))
    return not is_raycaps and (place / "config.json").is_file()


def _is_phase(place: Location) -> bool:
    """Whether it is `checkpoints/PHASE` of a run, as Ray Train lists them."""
    run = RunFolder(place.parent.parent)
    return place.parent == run.checkpoints and CheckpointFiles(place).state_file.is_file()


def _unfinished_run(place: Location) -> RunFolder | None:
    """`place` may name the run, or the `model/` that it does not have yet."""
    runs = [place, place.parent] if place.name == "model" else [place]
    return next(filter(is_unfinished, map(RunFolder, runs)), None)


def _download(model: str, files: list[str]) -> Location:
    return Location.of(download(model, [top + name for top in ("", "model/") for name in files]))


def is_unfinished(run: RunFolder) -> bool:
    return run.record.is_file() and not ModelFolder(run.model).description.is_file()


def best_so_far(run: RunFolder, until: str | None = None) -> ModelFolder:
    """The model of the best epoch of the best phase so far, or of the phase `until`."""
    args = run.trained_config().training
    states = {phase.name: _checkpoints(run, phase).load_state() for phase in args.phases}
    phases = [phase for phase in args.phases if states[phase.name].history]
    while until and phases and phases[-1].name != until:
        phases.pop()
    if not phases:
        why = "its search has no winner" if run.search.is_dir() else "no epoch has ended"
        raise RaycapError(f"{run.place}: holds no trained model yet, as {why}.")
    if not until:
        phases = phases[: best_phase(args, [states[phase.name] for phase in phases]) + 1]
    last = states[phases[-1].name]
    key = fingerprint(run.place.uri, last.key, last.history[: (last.best_epoch or 0) + 1])
    if key not in _made:
        made = tempfile.TemporaryDirectory(prefix="raycap-model-")
        _write(ModelFolder(Location.of(made.name)), run, args.of_phase(phases[-1]), phases)
        _made[key] = made
    return ModelFolder(Location.of(_made[key].name))


def best_phase(args: TrainingArguments, states: list[TrainerState]) -> int:
    """Of the first phases, whose `states` these are, the best that gives a whole model.

    Of equals it is the later one, and if none gives a whole model, the last.
    """
    phases = args.phases
    scores = {
        number: state.best_score
        for number, state in enumerate(states)
        if not (phases[number].is_scaffold or args.model.partial_scores(phases[: number + 1]))
    }
    return max(reversed(scores), key=scores.__getitem__, default=len(states) - 1)


def beats_start(state: TrainerState, start: dict[str, Any]) -> bool:
    """Whether a phase's best epoch is ahead of the model in `start.json`, and not by luck.

    Its gain, summed over the validation images, must exceed what the starting model scores on a few
    images (their root mean square). So on three images the score must more than double, and on
    hundreds nearly any lead counts. A single image shows nothing.
    """
    gain = (state.best_score - start["score"]) * start["images"]
    return bool(start["images"] > 1 and gain > _LUCKY_IMAGES * start["rms"])


def _write(
    target: ModelFolder, run: RunFolder, args: TrainingArguments, phases: list[Phase]
) -> None:
    if not (data := run.first_index()):
        raise RaycapError(
            f"{run.place}: holds no trained model, and its checkpoints need the prepared data that "
            f"{run.cache} has lost. Repeat the `raycap run` command, which rebuilds that."
        )
    *earlier, phase = phases
    state, weights = _checkpoints(run, phase).load_best()
    with torch.random.fork_rng(devices=[]):
        model = model_class(args.model).from_data(args.model, args.text, data)
    model.load_trained_state_dict(with_prefix("decoder.", weights))
    model.configure(phase, earlier)
    if fine_tuning := [one for one in phases if one.tunes_encoder]:
        if not phase.tunes_encoder:
            _, weights = _checkpoints(run, fine_tuning[-1]).load_best()
        encoder = model.encoder_class.load(data.encoder)
        encoder.load_state_dict(with_prefix("encoder.", weights))
        encoder.save(target.encoder)
    else:
        _link(data.encoder, Path(target.encoder.path))
    target.save_decoding(model.for_validation(args.decode, [])[0])
    target.save_description(model.config, model.save(target.place))

    if is_unfinished(run):
        what = "has no finished model, so this is its best epoch so far"
    else:
        what = "has a finished model, but this is a checkpoint"
    epoch = state.best_epoch or 0
    score = f"{state.metric} {state.best_score:.3f}"
    if scored_on := args.model.partial_scores(phases):
        score += f" ({scored_on})"
    elif (start := run.read(run.start)) and not beats_start(state, start):
        score += f", which is no clear gain on the {start['score']:.3f} before training"
    say(
        f"Note: {run.place} {what}: epoch {epoch + 1} of phase '{phase.name}', with validation "
        f"{score}. Its decoding settings are not tuned."
    )


def _checkpoints(run: RunFolder, phase: Phase) -> CheckpointFiles:
    return CheckpointFiles(run.checkpoints / phase.name)


def _link(encoder: Location, target: Path) -> None:
    """Link an encoder's files. A copy would be large, as a vlm's is its whole base model."""
    key = fingerprint(encoder.uri, (encoder / DESCRIPTION).read_json())
    target.mkdir()
    for file in local_copy(encoder, key).iterdir():
        (target / file.name).symlink_to(file)
