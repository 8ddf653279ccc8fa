"""The trials of the training search. Each runs the one loop on one worker, through all phases."""

from dataclasses import replace
from typing import Any

import torch
from ray import tune
from ray.tune.schedulers import ASHAScheduler

from raycap.config import Phase
from raycap.errors import RaycapError
from raycap.models.devices import claim_device
from raycap.progress import say
from raycap.stages.capacity import Pool
from raycap.stages.experiments import run_experiment
from raycap.stages.run_folder import RunFolder
from raycap.storage import Location
from raycap.training import loop
from raycap.training.checkpoints import Position
from raycap.training.curves import Curves
from raycap.training.plan import Training

_FIELDS = ("trial", "phase", "epoch", "score", "finished", "failure")


def run_trials(
    trials: list[Training],
    draws: list[dict[str, Any]],
    pool: Pool,
    folder: Location,
    callbacks: list[tune.Callback],
    log: Location,
) -> list[dict[str, Any]]:
    """The last word of each trial. `folder` keeps their checkpoints, from which they resume."""
    config, last = trials[0].config, {}

    def hear(result: dict[str, Any]) -> None:
        number = result["trial"]
        last[number] = {name: result[name] for name in _FIELDS} | {"settings": draws[number - 1]}
        news = f"epoch {result['epoch']}, best {config.train.select_by} {result['score']:.3f}"
        say(f"search trial {number}: {result['failure'] or news}")

    epochs = sum(phase.epochs for phase in config.phases)
    asha = ASHAScheduler(
        time_attr="epoch",
        metric="score",
        mode="max",
        max_t=max(epochs, config.search.grace) + 1,
        grace_period=config.search.grace,
        reduction_factor=config.search.reduction,
    )
    trainable = tune.with_parameters(_trial, trials=trials, pool=pool, folder=folder / "work")
    space = {"drawn": tune.grid_search([{"trial": n} | x for n, x in enumerate(draws, 1)])}
    if cause := run_experiment(trainable, space, pool, folder, _name, hear, callbacks, asha):
        raise RaycapError(
            f"The search failed: {cause}\nThe details are in {log}. The same command resumes."
        )
    return [last[number] for number in sorted(last)]


def _name(trial: Any) -> str:
    return f"trial-{trial.config['drawn']['trial']}"


def _trial(config: dict[str, Any], trials: list[Training], pool: Pool, folder: Location) -> None:
    number = config["drawn"]["trial"]
    own = RunFolder(folder / str(number))
    training = replace(trials[number - 1], checkpoints=own.checkpoints)
    reporter = _Reporter(number, training.config.phases, Curves(own.tensorboard))
    try:
        # ASHA starts afresh on a resume, so it hears of the earlier epochs again.
        for phase in training.config.phases:
            position = training.of_phase(phase).position()
            for epoch in range(1, position.epoch + 1):
                reporter.report(phase, position, epoch)
        device = claim_device(pool.gpus > 0, pool.threads)
        loop.train(training, range(len(training.config.phases)), device, loop.read_here, reporter)
    except (loop.Diverged, torch.OutOfMemoryError) as error:  # Its settings are at fault.
        failure = str(error).partition(". ")[0]
        failed = {"phase": "", "epoch": 0, "score": 0.0, "finished": False, "failure": failure}
        tune.report({"trial": number} | failed)
    finally:
        reporter.curves.close()


class _Reporter:
    def __init__(self, number: int, phases: list[Phase], curves: Curves) -> None:
        self.number, self.phases, self.curves = number, phases, curves
        self.stepped = curves.stepped

    def validated(self, phase: Phase, position: Position, pace: dict[str, float]) -> None:
        self.curves.validated(phase, position, pace)
        self.report(phase, position, position.epoch)

    def report(self, phase: Phase, position: Position, epoch: int) -> None:
        """Earlier phases count whole, so that trials of the same epoch are in the same phase."""
        before = sum(earlier.epochs for earlier in self.phases[: self.phases.index(phase)])
        ends = position.finished and epoch == position.epoch and phase == self.phases[-1]
        score = max(row[position.metric] for row in position.history[:epoch])
        place = {"trial": self.number, "phase": phase.name, "epoch": before + epoch}
        tune.report(place | {"score": score, "finished": ends, "failure": ""})
