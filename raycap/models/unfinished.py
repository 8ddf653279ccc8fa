"""The best epoch so far of a run that is still training, as a temporary `model/` folder.

It only reads the run, and takes no lock, so training goes on undisturbed.
"""

import tempfile
from pathlib import Path

import torch

from raycap.config import Phase, TrainingArguments
from raycap.data.cache import DatasetIndex
from raycap.errors import RaycapError
from raycap.models.base import model_class
from raycap.models.checkpoint_files import CheckpointFiles
from raycap.models.folder import ModelFolder
from raycap.models.vision.description import DESCRIPTION
from raycap.models.weights import with_prefix
from raycap.progress import say
from raycap.recipes import changed, load_config
from raycap.storage import Location, fingerprint
from raycap.storage.mirror import local_copy

_RUN_VERSION = 1
# Each lasts as long as the process: a model may read its files late, and so may a server's replica.
_made: dict[str, tempfile.TemporaryDirectory[str]] = {}


def is_unfinished(run: Location) -> bool:
    return (run / "run.json").is_file() and not ModelFolder(run / "model").description.is_file()


def best_so_far(run: Location, until: str | None = None) -> ModelFolder:
    """As at the end of training: the best epoch of the last phase that has one, or of `until`."""
    args, record = _arguments(run), (run / "run.json").read_versioned(_RUN_VERSION)
    states = {phase.name: _checkpoints(run, phase).load_state() for phase in args.phases}
    phases = [phase for phase in args.phases if states[phase.name].history]
    while until and phases and phases[-1].name != until:
        phases.pop()
    if not phases:
        why = "its search has no winner" if (run / "search").is_dir() else "no epoch has ended"
        raise RaycapError(f"{run}: holds no trained model yet, as {why}.")
    last = states[phases[-1].name]
    key = fingerprint(run.uri, last.key, last.history[: (last.best_epoch or 0) + 1])
    if key not in _made:
        made = tempfile.TemporaryDirectory(prefix="raycap-model-")
        target = ModelFolder(Location.of(made.name))
        _write(target, run, args.of_phase(phases[-1]), phases, _data(run, record["dataset"]))
        _made[key] = made
    return ModelFolder(Location.of(_made[key].name))


def _write(
    target: ModelFolder,
    run: Location,
    args: TrainingArguments,
    phases: list[Phase],
    data: DatasetIndex,
) -> None:
    *earlier, phase = phases
    state, weights = _checkpoints(run, phase).load_best()
    with torch.random.fork_rng(devices=[]):
        model = model_class(args.model).from_data(args.model, args.text, data)
    model.load_trained_state_dict(with_prefix("decoder.", weights))
    model.configure(phase, earlier)
    if tuned := [one for one in phases if one.tunes_encoder]:
        own = weights if phase.tunes_encoder else _checkpoints(run, tuned[-1]).load_best()[1]
        encoder = model.encoder_class.load(data.encoder)
        encoder.load_state_dict(with_prefix("encoder.", own))
        encoder.save(target.encoder)
    else:
        _link(data.encoder, Path(target.encoder.path))
    target.save_decoding(model.for_validation(args.decode, [])[0])
    target.save_description(model.config, model.save(target.place))
    epoch, scored = state.best_epoch or 0, args.model.partial_scores(phases)
    what = "has no finished model, so this is its best epoch so far"
    what = what if is_unfinished(run) else "has a finished model, but this is a checkpoint"
    say(
        f"Note: {run} {what}: epoch {epoch + 1} "
        f"of phase '{phase.name}', with validation {state.metric} "
        f"{state.history[epoch][state.metric]:.3f}{f' ({scored})' if scored else ''}. "
        "Its decoding settings are not tuned."
    )


def _arguments(run: Location) -> TrainingArguments:
    config, results = load_config(str(run / "config.yaml")), run / "search/results.json"
    record = run / "run.json"
    config = changed(config, record.read_versioned(_RUN_VERSION).get("adapted", {}), str(record))
    if results.exists():
        chosen = results.read_versioned(_RUN_VERSION)["best"]["settings"]
        config = changed(config, chosen, str(results))
    return config.training


def _checkpoints(run: Location, phase: Phase) -> CheckpointFiles:
    return CheckpointFiles(run / "checkpoints" / phase.name)


def _data(run: Location, key: str) -> DatasetIndex:
    if not DatasetIndex.place(cache := run.parent / "cache", key).exists():
        raise RaycapError(
            f"{run}: holds no trained model, and its checkpoints need the prepared data that "
            f"{cache} has lost. Repeat the `raycap run` command, which rebuilds that."
        )
    return DatasetIndex.load(cache, key)


def _link(encoder: Location, target: Path) -> None:
    """Not a copy: a vlm's encoder is its whole base model."""
    key = fingerprint(encoder.uri, (encoder / DESCRIPTION).read_json())
    target.mkdir()
    for file in local_copy(encoder, key).iterdir():
        (target / file.name).symlink_to(file)
