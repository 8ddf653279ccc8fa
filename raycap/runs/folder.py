"""A run's folder: what it holds, whose it is, and the lock that keeps it to one process."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import yaml

from raycap.config import Config
from raycap.data.cache.index import DatasetIndex
from raycap.errors import RaycapError
from raycap.recipes import CONFIG_VERSION, changed, load_config
from raycap.runs.resuming import TOLERANCE_SETTINGS
from raycap.storage import Location
from raycap.storage.lock import Busy, locked

FORMAT_VERSION = 1
_HINT = "Choose another --name, or replace that run with --overwrite."


@dataclass
class RunFolder:
    place: Location

    def __post_init__(self) -> None:
        self.cache = self.place.parent / "cache"
        self.record = self.place / "run.json"
        self.config = self.place / "config.yaml"
        self.checkpoints = self.place / "checkpoints"
        self.tensorboard = self.place / "tensorboard"
        self.model = self.place / "model"
        self.search = self.place / "search"
        self.search_results = self.search / "results.json"
        self.tune = self.place / "tune"
        self.tune_results = self.tune / "results.json"
        self.scores = self.place / "scores.json"
        self.test_captions = self.place / "captions-test.json"
        self.image_scores = self.place / "scores-by-image.json"
        self.agreement = self.place / "parser-agreement.json"
        self.stages = self.place / "stages.json"
        self.problems = self.place / "problems.json"
        self.report = self.place / "report.html"
        self.logs = self.place / "logs"
        self.ray_log = self.logs / "ray.log"

    @classmethod
    def named(cls, storage: Location, name: str) -> Self:
        if name in ("", ".", "..", "cache") or "/" in name:
            raise RaycapError(f"--name {name!r}: needs a plain folder name other than 'cache'.")
        run = cls(storage / name)
        names = {child.name for child in run.place.children()} if run.place.is_dir() else set()
        if run.place.is_file() or (names and not {"run.json", ".lock"} & names):
            raise RaycapError(
                f"{run.place}: exists and is not a raycap run. Choose another --name."
            )
        return run

    @classmethod
    def existing(cls, place: str) -> Self:
        run = cls(Location.of(place))
        if not run.record.is_file():
            raise RaycapError(f"{place}: not a raycap run. Name the folder <storage>/<name>.")
        return run

    def load_config(self) -> Config:
        return load_config(str(self.config))

    def trained_config(self) -> Config:
        """With the settings that a search chose, once it has."""
        if not self.search_results.exists():
            return self.load_config()
        chosen = self.search_results.read_versioned(FORMAT_VERSION)["best"]["settings"]
        return changed(self.load_config(), chosen, str(self.search_results))

    def dataset_key(self) -> str:
        return str(self.record.read_versioned(FORMAT_VERSION)["dataset"])

    def final_dataset_key(self) -> str:
        """Of the features that the model reads, which fine-tuning changes."""
        return str(self.record.read_versioned(FORMAT_VERSION).get("final", self.dataset_key()))

    def load_index(self) -> DatasetIndex | None:
        """The data as the model's encoder sees it, unless the cache was deleted."""
        key = self.final_dataset_key()
        exists = DatasetIndex.place(self.cache, key).exists()
        return DatasetIndex.load(self.cache, key) if exists else None

    def record_final_dataset(self, key: str) -> None:
        self.record.write_json(self.record.read_versioned(FORMAT_VERSION) | {"final": key})

    def refuse_other_settings(self, config: Config) -> None:
        if not self.record.exists():
            return
        before, now = dotted_settings(self.load_config()), dotted_settings(config)
        if others := [name for name in now | before if before.get(name) != now.get(name)]:
            listed = "; ".join(f"{n} was {before.get(n)}, now {now.get(n)}" for n in others[:3])
            hint = _HINT
            if all(name.startswith("tune.") for name in others):
                hint = f"To keep its model, edit its config.yaml and run `raycap tune`. {hint}"
            raise RaycapError(f"{self.place}: holds a run with other settings ({listed}). {hint}")

    def refuse_other_data(self, dataset: str) -> None:
        if self.record.exists() and self.dataset_key() != dataset:
            raise RaycapError(
                f"{self.place}: holds a run on other data (the images, captions, parser model or "
                f"encoder weights differ). {_HINT}"
            )

    def refuse_other_start(self, checksum: str | None) -> None:
        if self.record.exists() and self.record.read_json().get("start") != checksum:
            raise RaycapError(
                f"{self.place}: began from other weights than train.start_from now holds. {_HINT}"
            )

    def claim(
        self, config: Config, data: str, dataset: str, start: str | None, overwrite: bool
    ) -> None:
        """Record that this is the run of `config` on `data`, whose fingerprint is `dataset`."""
        if overwrite:
            self._clear()
        values = {"format_version": CONFIG_VERSION} | config.model_dump()
        self.config.write_bytes(yaml.safe_dump(values, sort_keys=False).encode())
        record = {
            "format_version": FORMAT_VERSION,
            "data": data,
            "dataset": dataset,
            "start": start,
        }
        kept = self.record.read_json() if self.record.exists() and not overwrite else {}
        self.record.write_json(kept | record)

    @contextlib.contextmanager
    def locked(self, stop: Callable[[RaycapError], None] = lambda _: None) -> Iterator[None]:
        """A dead holder's lock is taken over. If this one's is, `stop` is called with the cause."""
        lost = RaycapError(
            f"{self.place}: another raycap process took this run over while this one was cut off "
            "from the storage, so this one has stopped."
        )
        try:
            with locked(self.place / ".lock", on_loss=lambda: stop(lost)):
                yield
        except Busy as holder:
            raise RaycapError(
                f"{self.place}: {holder} is working on this run. "
                "Wait for it, or choose another --name."
            ) from None

    def _clear(self) -> None:
        # Later stages go first, so that an interruption leaves an earlier state of the old run.
        for output in (
            self.report,
            self.scores,
            self.test_captions,
            self.image_scores,
            self.tune,
            self.model / "model.json",
            self.model,
            self.checkpoints,
            self.tensorboard,
            self.search_results,
            self.search,
            self.stages,
            self.problems,
            self.agreement,
        ):
            output.remove()


def dotted_settings(config: Config, for_key: bool = False) -> dict[str, Any]:
    """Dotted names and values, without those that leave the model as it is."""
    places: dict[str, Any] = {"data": {"images", *TOLERANCE_SETTINGS}, "text": {"parser_model"}}
    places |= dict.fromkeys(("resources", "evaluate", "tracking"), True)
    dump = config.for_key if for_key else config.model_dump
    return dict(_flattened("", dump(exclude=places)))


def _flattened(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list) and isinstance(value[0], dict):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        yield name, value
        return
    for key, inner in value.items():
        yield from _flattened(f"{name}.{key}".lstrip("."), inner)
