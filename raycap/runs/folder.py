"""A run's folder: what it holds, whose it is, and the lock that keeps it to one process."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import yaml

from raycap.config import Config, DecodeConfig
from raycap.data.cache import DatasetIndex
from raycap.errors import RaycapError
from raycap.recipes import CONFIG_VERSION, changed, load_config, read_values
from raycap.storage import Location
from raycap.storage.lock import Busy, locked

FORMAT_VERSION = 1
# These may change under a run's name: if they change its data, the data's fingerprint says so.
TOLERANCE_SETTINGS = (
    "max_rejected", "skip_damaged", "follow_links", "prefix_keys", "split_folders", "skip_flagged",
    "heic",
)  # fmt: skip
# How runs were read whose config.yaml is from before these settings.
_EARLIER_TOLERANCE = {
    "max_rejected": 1.0,
    "follow_links": True,
    "prefix_keys": False,
    "split_folders": False,
    "heic": False,
    "skip_flagged": False,
}
_HINT = "Choose another --name, or replace that run with --overwrite."


@dataclass
class RunFolder:
    place: Location

    def __post_init__(self) -> None:
        self.cache = self.place.parent / "cache"
        self.record = self.place / "run.json"
        self.config = self.place / "config.yaml"
        self.checkpoints = self.place / "checkpoints"
        self.train_results = self.place / "checkpoint_manager_snapshot.json"  # Ray Train's.
        self.spool = self.place / "spool"
        self.tensorboard = self.place / "tensorboard"
        self.model = self.place / "model"
        self.search = self.place / "search"
        self.search_results = self.search / "results.json"
        self.tune = self.place / "tune"
        self.tune_results = self.tune / "results.json"
        self.scores = self.place / "scores.json"
        self.test_captions = self.place / "captions-test.json"
        self.captions_before = self.place / "captions-test-before.json"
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

    @staticmethod
    def read(file: Location) -> dict[str, Any]:
        """One of the run's JSON files. It is empty until its stage has written it."""
        return file.read_versioned(FORMAT_VERSION) if file.exists() else {}

    def load_config(self) -> Config:
        config = load_config(str(self.config))
        return self._with_data(config, _EARLIER_TOLERANCE)

    def with_stored_tolerance(self, config: Config) -> Config:
        """A run that resumes reads its data as it began to, unless told otherwise."""
        if not self.config.exists():
            return config
        begun = _EARLIER_TOLERANCE | (read_values(str(self.config)).get("data") or {})
        return self._with_data(config, {k: begun[k] for k in TOLERANCE_SETTINGS if k in begun})

    def _with_data(self, config: Config, unless_given: dict[str, Any]) -> Config:
        values = unless_given | config.data.model_dump(exclude_unset=True)
        return config.model_copy(update={"data": config.data.checked(values, str(self.config))})

    def trained_config(self) -> Config:
        """With the settings that the data decided, and that a search chose, once it has."""
        chosen = self.read(self.search_results).get("best", {}).get("settings", {})
        return changed(self.load_config(), self.adapted() | chosen, str(self.search_results))

    def adapted(self) -> dict[str, Any]:
        """What the data changed. config.yaml keeps what was asked for, so that it resumes."""
        return dict(self.read(self.record).get("adapted", {}))

    def tuned(self, settings: DecodeConfig) -> DecodeConfig:
        """With the values that tuning chose, once it has."""
        best = self.read(self.tune_results).get("best", {})
        return settings.updated(**{k: x for k, x in best.items() if k in DecodeConfig.model_fields})

    def dataset_key(self) -> str:
        """Of the features that the model reads, which fine-tuning changes."""
        return str((record := self.read(self.record)).get("final", record["dataset"]))

    def load_index(self) -> DatasetIndex | None:
        """The data as the model's encoder sees it, unless the cache was deleted."""
        key = self.dataset_key()
        exists = DatasetIndex.place(self.cache, key).exists()
        return DatasetIndex.load(self.cache, key) if exists else None

    def record_final_dataset(self, key: str) -> None:
        self.record.write_json(self.read(self.record) | {"final": key})

    def other_settings(self, config: Config) -> dict[str, tuple[Any, Any]]:
        """By name: the run's own value, and that of `config`."""
        before, now = dotted_settings(self.load_config()), dotted_settings(config)
        pairs = {name: (before.get(name), now.get(name)) for name in now | before}
        return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}

    def refuse_other_settings(self, config: Config) -> None:
        if self.record.exists() and (others := self.other_settings(config)):
            listed = "; ".join(f"{n} was {a}, now {b}" for n, (a, b) in [*others.items()][:3])
            hint = _HINT
            if all(name.startswith("tune.") for name in others):
                hint = f"To keep its model, edit its config.yaml and run `raycap tune`. {hint}"
            raise RaycapError(f"{self.place}: holds a run with other settings ({listed}). {hint}")

    def refuse_other_data(self, dataset: str) -> None:
        if self.read(self.record).get("dataset", dataset) != dataset:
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
        self,
        config: Config,
        data: str,
        dataset: str,
        start: str | None,
        overwrite: bool,
        adapted: dict[str, Any] | None = None,
    ) -> None:
        """Record that this is the run of `config` on `data`, whose fingerprint is `dataset`."""
        if overwrite:
            self._clear()
        values = {"format_version": CONFIG_VERSION} | config.model_dump()
        self.config.write_bytes(yaml.safe_dump(values, sort_keys=False).encode())
        record: dict[str, Any] = {"data": data, "dataset": dataset, "start": start}
        record |= {"adapted": adapted} if adapted else {}
        kept = {} if overwrite else self.read(self.record)
        self.record.write_json(kept | {"format_version": FORMAT_VERSION} | record)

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

    def clear_results(self) -> None:
        """Remove what tuning and scoring found, which other weights make untrue."""
        captions = self.test_captions, self.captions_before, self.image_scores
        for output in (self.report, self.scores, *captions, self.tune):
            output.remove()

    def _clear(self) -> None:
        # Later stages go first, so that an interruption leaves an earlier state of the old run.
        self.clear_results()
        model = self.model / "model.json", self.model, self.checkpoints, self.tensorboard
        earlier = self.search_results, self.search, self.stages, self.problems, self.agreement
        for output in (self.train_results, *model, *earlier):
            output.remove()


def dotted_settings(config: Config, for_key: bool = False) -> dict[str, Any]:
    """Dotted names and values, without those that leave the model as it is."""
    data = {"images", "drafts", "drafts_images", *TOLERANCE_SETTINGS}
    places: dict[str, Any] = {"data": data, "text": {"parser_model"}}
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
