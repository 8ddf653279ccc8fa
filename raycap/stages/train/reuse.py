"""Taking a finished phase from a sibling run, so that a baseline need not fine-tune again."""

from raycap.errors import RaycapError
from raycap.progress import say
from raycap.runs.folder import RunFolder
from raycap.training.checkpoints import Checkpoints
from raycap.training.plan import TrainingPlan


def reuse_phases(run: RunFolder, training: TrainingPlan, numbers: range) -> None:
    """A run always trains its last phase itself, and any phase that it has begun."""
    for number in numbers:
        phase = training.config.phases[number]
        mine = training.of_phase(phase)
        if mine.position().finished:
            continue
        if phase == training.config.phases[-1] or mine.position().total_steps:
            return
        siblings, key = map(RunFolder, run.place.parent.children()), training.key(number)
        lender = next((other for other in siblings if _has_finished(other, phase.name, key)), None)
        if lender is None:
            return
        say(f"train {phase.name}: taken from {lender.place}, which has the same data and settings")
        (lender.tensorboard / phase.name).copy_folder(run.tensorboard / phase.name)
        (lender.checkpoints / phase.name).copy_folder(mine.folder, last=mine.state.name)


def _has_finished(run: RunFolder, phase: str, key: str) -> bool:
    try:
        position = Checkpoints(run.checkpoints / phase).position()
    except (RaycapError, OSError):  # Another run's trouble is no reason to stop this one.
        return False
    return position.finished and position.key == key
