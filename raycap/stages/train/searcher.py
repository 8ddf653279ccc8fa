"""Which settings each trial gets. They are recorded, so that a resumed search has the same."""

from typing import Any

import numpy as np
from ray.tune.search import Searcher
from ray.tune.search.variant_generator import generate_variants

from raycap.config import Config
from raycap.progress import describe_settings, say
from raycap.stages.train.tune_objects import METRIC, MODE, TuneObjects
from raycap.storage import Location

Settings = dict[str, Any]


class RecordingSearcher(Searcher):
    """First the recorded trials, then those of the user's searcher or else random ones."""

    def __init__(self, config: Config, objects: TuneObjects, record: Location) -> None:
        super().__init__(METRIC, MODE)
        self.record, self.inner = record, objects.searcher
        self.draws: list[Settings] = record.read_json() if record.exists() else []
        self.recorded, self.numbers = len(self.draws), dict[str, int]()
        if self.inner:
            self.inner.set_search_properties(METRIC, MODE, objects.space(config))
            self.planned, self.total = [], config.search.trials
        else:
            own = objects.domains and _sample(objects.space(config), config)
            self.planned = own or config.trial_settings()
            self.total = len(self.planned)
        self.total = max(self.total, self.recorded)

    def suggest(self, trial_id: str) -> Any:
        if (done := len(self.numbers)) == len(self.draws):
            drawn = self.inner.suggest(trial_id) if self.inner else self.planned[done]
            if not isinstance(drawn, dict):  # It is waiting for results, or has finished.
                return drawn
            self.draws.append(_plain(drawn))
            self.record.write_json(self.draws)
        self.numbers[trial_id] = done + 1
        say(f"search trial {done + 1}: {describe_settings(self.draws[done])}")
        return {"trial": done + 1} | self.draws[done]

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        if self.inner and self.numbers[trial_id] > self.recorded:
            self.inner.on_trial_result(trial_id, result)

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        if not self.inner:
            return
        if (number := self.numbers[trial_id]) > self.recorded:
            self.inner.on_trial_complete(trial_id, result, error)
        elif result and not error:
            try:
                self.inner.add_evaluated_point(self.draws[number - 1], result[METRIC])
            except NotImplementedError:
                say(f"Note: {type(self.inner).__name__} cannot be told of trial {number}.")

    def save(self, checkpoint_path: str) -> None:
        """The record is all that a resume needs."""

    def get_state(self) -> dict[str, Any]:
        return {}


def _sample(space: dict[str, Any], config: Config) -> list[Settings]:
    """As in Tune, each of `search.trials` samples covers any grid. Repeats are left out."""
    generator, drawn = np.random.default_rng(config.seed), list[Settings]()
    wanted = None
    for _ in range(100 * config.search.trials):
        found = [_plain(x) for _, x in generate_variants(space, random_state=generator)]
        wanted = wanted or config.search.trials * len(found)
        for settings in found:
            drawn += [settings] * (settings not in drawn)
        if len(drawn) >= wanted:
            break
    return drawn[:wanted]


def _plain(settings: Settings) -> Settings:
    return {k: x.item() if isinstance(x, np.generic) else x for k, x in settings.items()}
