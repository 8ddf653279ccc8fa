"""`raycap.run`: the whole job from Python."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from raycap.recipes import load_config, run_name
from raycap.recipes.ignored import given_names, warn_of_ignored
from raycap.runs import RunFolder
from raycap.storage import Location


@dataclass(frozen=True)
class RunResult:
    path: str  # The run's folder.
    model: str  # Its model folder, for Captioner.load.
    scores: dict[str, Any]  # The content of scores.json.


def run(
    data: str | os.PathLike[str],
    *,
    recipe: str | os.PathLike[str] = "default",
    storage: str | os.PathLike[str] = "runs",
    name: str | None = None,
    settings: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    address: str | None = None,
) -> RunResult:
    """Train, tune and score a model on `data`, as `raycap run` does. Calling it again resumes.

    `settings` maps dotted names to values, like `--set`. A Ray that the caller has started is used
    and left running. Raises RaycapError for what the caller can fix.
    """
    from raycap.stages.pipeline import run_stages
    from raycap.stages.settings import config_for

    folder = RunFolder.named(Location.of(storage), run_name(str(recipe)) if name is None else name)
    config = config_for(folder, partial(load_config, str(recipe), settings), overwrite)
    warn_of_ignored(config, given := given_names(str(recipe), settings or {}))
    scores = run_stages(str(data), config, folder, "evaluate", overwrite, address, given)
    assert scores is not None
    return RunResult(str(folder.place), str(folder.model), scores)
