"""`raycap.read` and `raycap.run`: the whole job from Python."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from raycap.errors import RaycapError
from raycap.recipes import load_config, run_name
from raycap.runs import RunFolder
from raycap.storage import Location
from raycap.storage.location import as_filesystem

if TYPE_CHECKING:
    from ray.data import Dataset
    from ray.train import Checkpoint
    from ray.tune import ResultGrid
    from ray.tune.schedulers import TrialScheduler
    from ray.tune.search import Searcher

    Data = str | os.PathLike[str] | Dataset


@dataclass(frozen=True)
class RunResult:
    path: str  # The run's folder.
    model: str  # Its model folder, for Captioner.load.
    scores: dict[str, Any]  # The content of scores.json.

    @cached_property
    def checkpoint(self) -> "Checkpoint":
        """The tuned model, for `Captioner.load` and `BatchCaptioner`."""
        from ray.train import Checkpoint

        files, path = as_filesystem(Location.of(self.model))
        return Checkpoint(path, files)

    @cached_property
    def tune(self) -> "ResultGrid | None":
        """The trials of decoding settings, if any. Tune unpickles its files to read them."""
        from raycap.runtime.experiments import best_of, read_results

        run = RunFolder(Location.of(self.path))
        if not run.tune_results.exists():  # The run kept the model that it started from.
            return None
        return read_results(run.tune, best_of(run.load_config().train.select_by))

    @cached_property
    def search(self) -> "ResultGrid | None":
        """The trials of training settings, if there was a `search.space`."""
        from raycap.runtime.experiments import read_results

        run = RunFolder(Location.of(self.path))
        return read_results(run.search, "score") if run.search_results.exists() else None


def read(
    data: str | os.PathLike[str],
    *,
    settings: Mapping[str, Any] | None = None,
    columns: Sequence[str] = (),
) -> "Dataset":
    """A row for each image, with `key`, `image` (the file's bytes), `captions` and `split`.

    `settings` are those under `data.`, as for `run`. `columns` adds `paragraphs`, `tags`,
    `image_id` or fields of the source. Without a running Ray, one is started until Python exits.
    """
    from raycap.ray_dataset import read_dataset

    columns = [columns] if isinstance(columns, str) else columns
    return read_dataset(str(data), load_config("default", settings).data, columns)


def run(
    data: "Data | Sequence[Data]",
    *more: "Data",
    recipe: str | os.PathLike[str] = "default",
    storage: str | os.PathLike[str] = "runs",
    name: str | None = None,
    settings: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    address: str | None = None,
    searcher: "Searcher | None" = None,
    scheduler: "TrialScheduler | None" = None,
) -> RunResult:
    """Train, tune and score a model on `data`, as `raycap run` does. Calling it again resumes.

    `data` is a location, or a Dataset with the columns of `read`. Several, as arguments or as a
    list, are trained on together. The `default` recipe chooses a model to suit the data and the
    machines. `settings` maps dotted names to values, like `--set`. Tune's domains among them are
    searched, by any `searcher` and `scheduler`. A Ray that the caller has started is used and left
    running. Raises RaycapError for what the caller can fix.
    """
    from raycap.stages.pipeline import run_stages
    from raycap.stages.settings import settings_for
    from raycap.stages.train.tune_objects import TuneObjects

    listed = [*data, *more] if isinstance(data, list | tuple) and data else [data, *more]
    source = list(map(_as_source, listed))
    objects, settings = TuneObjects.take_from(settings or {}, searcher, scheduler)
    folder = RunFolder.named(Location.of(storage), run_name(str(recipe)) if name is None else name)
    chosen = settings_for(folder, str(recipe), settings, overwrite)
    objects.check(chosen.config)
    scores = run_stages(source, chosen, folder, "evaluate", overwrite, address, objects)
    assert scores is not None
    return RunResult(str(folder.place), str(folder.model), scores)


def _as_source(data: Any) -> "str | Dataset":
    if hasattr(data, "map_batches"):
        return data
    is_table = hasattr(data, "column_names") or hasattr(data, "columns")
    if is_table or isinstance(data, list | tuple | dict):
        raise RaycapError(
            f"data: a {type(data).__name__} is neither a location nor a Ray Dataset. Make one with "
            "ray.data.from_items, from_pandas, from_arrow or from_huggingface."
        )
    return str(data)
