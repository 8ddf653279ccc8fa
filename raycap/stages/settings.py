"""The settings that a run gets: the defaults that it began with, and what its data decides."""

from collections.abc import Callable, Collection, Sized
from functools import partial
from typing import Any

from raycap.config import Config
from raycap.data.cache import DatasetIndex
from raycap.progress import say
from raycap.recipes.defaults import DEFAULTS, LATEST
from raycap.runs import RunFolder
from raycap.storage import Location


def config_for(run: RunFolder, load: Callable[[int], Config], overwrite: bool) -> Config:
    """`load` takes a version of the defaults. Earlier ones serve what was made with them."""
    latest = load(LATEST)
    differences: Callable[[Config], Sized]
    if run.record.exists() and not overwrite:
        made, differences = run.place, run.other_settings
    elif latest.train.start_from:
        # Imported here, so that a mistake in the settings is reported before torch loads.
        from raycap.models.folder import ModelFolder
        from raycap.stages.checks import unlike_start

        start = ModelFolder.find(Location.of(latest.train.start_from))
        made, differences = start.place, partial(unlike_start, start)
    else:
        return latest
    if not differences(latest):
        return latest
    earlier = (load(version) for version in sorted(DEFAULTS, reverse=True)[1:])
    nearest = min(latest, *earlier, key=lambda config: len(differences(config)))
    if nearest is not latest and not differences(nearest):
        say(f"Note: {made} was made with an earlier release's defaults, so this run keeps them.")
    return nearest


def changes_for_data(config: Config, index: DatasetIndex, given: Collection[str]) -> dict[str, Any]:
    """By dotted name. What the user chose stays."""
    changes, reason = config.model.changes_for_data(config.text, index.word_counts)
    if reason and "model.decoder" in given:
        return {}
    if reason:
        say(f"Note: {reason}")
    return {name: value for name, value in changes.items() if name not in given}
