"""A run's folder: what it holds, whose it is, and the lock that keeps it to one process."""

import contextlib
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import yaml
from pydantic import TypeAdapter, ValidationError

from raycap.config import Config, DecodeConfig
from raycap.data.cache import DatasetIndex
from raycap.data.shards.shard import Shard
from raycap.data.shards.shard_set import check_size, read_manifest
from raycap.errors import RaycapError
from raycap.migrations import format_version, read_stored, write_stored
from raycap.recipes import changed, load_config
from raycap.storage import Location, fingerprint, thread_map
from raycap.storage.lock import Busy, locked

_TABLE_SETTINGS = ("format", "encoding", "image_column", "caption_column", "split_column")
_PATHS = ("images", "drafts", "drafts_images")
_TOLERANCES = ("max_rejected", "skip_damaged", "follow_links", "prefix_keys")
# What a resume may change. If one of these changes the samples, the data's fingerprint says so.
_FREE_ON_RESUME: dict[str, Any] = {
    "data": {*_TABLE_SETTINGS, *_PATHS, *_TOLERANCES, "split_folders", "skip_flagged"},
    "text": {"parser_model"},
    "resources": True,
    "evaluate": True,
    "tracking": True,
}
_CACHE_VERSION = 2
_SHARDS = TypeAdapter(list[Shard])
_HINT = "Choose another --name, or replace that run with --overwrite."


@dataclass
class RunFolder:
    place: Location

    def __post_init__(self) -> None:
        self.cache = self.place.parent / "cache"
        self.record = self.place / "run.json"
        self.lock = self.place / ".lock"
        self.shard_list = self.place / "shards.json"
        self.config = self.place / "config.yaml"
        self.checkpoints = self.place / "checkpoints"
        self.start = self.place / "start.json"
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
        if not file.exists():
            return {}
        return {"format_version": format_version(file.name)} | read_stored(file)

    def load_config(self) -> Config:
        return load_config(str(self.config))

    def trained_config(self) -> Config:
        """The config, with the settings that the data decided and that a search chose."""
        chosen = self.adapted() | self.searched_settings()
        return changed(self.load_config(), chosen, str(self.search_results))

    def adapted(self) -> dict[str, Any]:
        """What the data changed. config.yaml keeps what was asked for, so that it resumes."""
        return dict(self.read(self.record)["adapted"])

    def searched_settings(self) -> dict[str, Any]:
        """The settings of the training search's winner, once there is one."""
        return dict(self.read(self.search_results).get("best", {}).get("settings", {}))

    def tuned_names(self, settings: DecodeConfig) -> list[str]:
        """The names of the `settings` that have the value which tuning chose."""
        best = self.read(self.tune_results).get("best", {})
        return [name for name, value in settings if name in best and best[name] == value]

    def tuned(self, settings: DecodeConfig) -> DecodeConfig:
        """`settings` with the values that tuning chose, once it has."""
        best = self.read(self.tune_results).get("best", {})
        return settings.updated(**{k: x for k, x in best.items() if k in DecodeConfig.model_fields})

    def keeps_start(self) -> bool:
        """Whether `model/` is the model that the run started from, as training did not beat it."""
        return bool(self.read(self.start).get("kept"))

    def dataset_key(self) -> str:
        """The key of the features that the model reads, which fine-tuning changes."""
        return str((record := self.read(self.record)).get("final", record["dataset"]))

    def load_index(self, key: str | None = None) -> DatasetIndex | None:
        """A dataset's index, by default the final one. None if the cache was deleted."""
        key = key or self.dataset_key()
        exists = DatasetIndex.place(self.cache, key).exists()
        return DatasetIndex.load(self.cache, key) if exists else None

    def first_index(self) -> DatasetIndex | None:
        """The data as the run began with it, before any fine-tuning of the encoder."""
        return self.load_index(self.read(self.record)["dataset"])

    def shards(self) -> list[Shard]:
        """The shards that the run trains on, in the order of its index. Empty if unknown."""
        if not self.shard_list.exists():
            return self._legacy_shards()
        try:
            listed = _SHARDS.validate_python(self.read(self.shard_list)["shards"])
        except (KeyError, ValidationError) as error:
            raise RaycapError(f"{self.shard_list}: is damaged. Delete it.") from error
        return [replace(shard, location=self._absolute(shard.location)) for shard in listed]

    def _absolute(self, place: Location) -> Location:
        return place if "://" in place.uri or place.uri.startswith("/") else self.cache / place.uri

    def _legacy_shards(self) -> list[Shard]:
        """A run under the first keys lists none, but those of a table are found in the cache."""
        if not self.is_legacy() or not (index := self.first_index()):
            return []
        cached: dict[str, Shard] = {}
        for folder in (self.cache / "shards").children():
            if "." not in folder.name:
                with contextlib.suppress(RaycapError):  # Another run may be writing it.
                    cached |= {shard.identity(): shard for shard in read_manifest(folder).shards}
        identities = [files.features.name.removesuffix(".parquet") for files in index.shards]
        return [cached[name] for name in identities] if cached.keys() >= set(identities) else []

    def intact_shards(self) -> list[Shard]:
        """The run's shards if they are all still there and as they were, or else none."""
        with contextlib.suppress(RaycapError):
            shards, index = self.shards(), self.first_index()
            thread_map(check_size, shards)
            names = [f"{name}.parquet" for name in thread_map(Shard.identity, shards)]
            if not index or names == [files.captions.name for files in index.shards]:
                return shards
        return []

    def record_shards(self, shards: list[Shard], chunker: dict[str, Any] | None = None) -> None:
        """`chunker` says which of them the chunker of `text.distill` was trained on."""
        # Those in the cache get relative paths, so that the storage folder can move.
        inside = f"{self.cache}/"
        listed = [
            replace(x, location=Location(x.location.uri.removeprefix(inside))) for x in shards
        ]
        rows = _SHARDS.dump_python(listed, exclude_defaults=True)
        write_stored(self.shard_list, {"shards": rows, "chunker": chunker}, indent=None)

    def chunker_sample(self) -> dict[str, Any] | None:
        return self.read(self.shard_list).get("chunker")

    def is_legacy(self) -> bool:
        """Whether the run began under the cache's first keys, which decide its order and splits."""
        return self.record.exists() and "cache_version" not in self.read(self.record)

    def record_final_dataset(self, key: str) -> None:
        write_stored(self.record, self.read(self.record) | {"final": key})

    def refuse_other_settings(self, config: Config) -> None:
        if not self.record.exists():
            return
        stored = self.load_config()
        if self.read(self.record)["settings"] not in (None, _training_key(stored)):
            raise RaycapError(
                f"{self.config}: has been edited, and is no longer what the run trained with. "
                "Undo the edit, or use the file as the --recipe of a run with another --name."
            )
        if not (others := differences(stored, config)):
            return
        changes = [f"{name} was {old}, now {new}" for name, (old, new) in others.items()]
        if all(name.startswith("tune.") for name in others):
            hint = "To keep its model, edit its config.yaml and run `raycap tune`."
        else:
            name = shlex.quote(self.place.name)
            hint = f"To resume it as it began, give --name {name} without --recipe and --set."
        raise RaycapError(
            f"{self.place}: holds a run with other settings ({'; '.join(changes[:3])}). "
            f"{hint} {_HINT}"
        )

    def refuse_other_data(self, dataset: str) -> None:
        if self.read(self.record).get("dataset", dataset) != dataset:
            raise self.other_data()

    def other_data(self) -> RaycapError:
        return RaycapError(
            f"{self.place}: holds a run on other data (the images, captions, parser model or "
            f"encoder weights differ). {_HINT}{self.advice_to_go_on()}"
        )

    def advice_to_go_on(self) -> str:
        """The command that resumes the run without its data's source, if there is one."""
        if not self.intact_shards():
            return ""
        command = ["raycap", "run", str(self.record)]
        command += ["--storage", str(self.place.parent), "--name", self.place.name]
        return f" Or go on with the data that it recorded:\n{shlex.join(command)}"

    def refuse_other_start(self, checksum: str | None) -> None:
        if self.record.exists() and self.read(self.record).get("start") != checksum:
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
        recipe: str = "default",
        choice: dict[str, Any] | None = None,
    ) -> None:
        """Record that this is the run of `config` on `data`, whose fingerprint is `dataset`.

        `choice` says why raycap chose the recipe, if it did.
        """
        if overwrite:
            self._clear()
        values = {"format_version": format_version(self.config.name)} | config.model_dump()
        self.config.write_bytes(yaml.safe_dump(values, sort_keys=False).encode())
        record: dict[str, Any] = {"dataset": dataset, "start": start, "recipe": recipe}
        record["adapted"] = adapted or {}
        if choice:
            record["choice"] = choice
        earlier = {} if overwrite else self.read(self.record)
        if not earlier:
            record["cache_version"] = _CACHE_VERSION
        current = {"data": data, "settings": _training_key(config)}  # The data may have moved.
        write_stored(self.record, record | earlier | current)

    @contextlib.contextmanager
    def locked(self, stop: Callable[[RaycapError], None] = lambda _: None) -> Iterator[None]:
        """A dead holder's lock is taken over. If this one's is, `stop` is called with the cause."""
        lost = RaycapError(
            f"{self.place}: another raycap process took this run over while this one was cut off "
            "from the storage, so this one has stopped."
        )
        try:
            with locked(self.lock, on_loss=lambda: stop(lost)):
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
        for output in (self.train_results, *model, self.start, *earlier, self.shard_list):
            output.remove()


def dotted_settings(config: Config, exclude: dict[str, Any] = _FREE_ON_RESUME) -> dict[str, Any]:
    """Dotted names and values, by default without those that leave the model as it is."""
    return dict(_flattened("", config.model_dump(exclude=exclude)))


def differences(
    old: Config, new: Config, exclude: dict[str, Any] = _FREE_ON_RESUME
) -> dict[str, tuple[Any, Any]]:
    """By dotted name, the old and the new value of each setting that differs."""
    before, now = dotted_settings(old, exclude), dotted_settings(new, exclude)
    pairs = {name: (before.get(name), now.get(name)) for name in now | before}
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def _training_key(config: Config) -> str:
    """A fingerprint of the training settings. `tune` and `decode` may be edited, to tune again."""
    settings = config.training.for_key()
    del settings["decode"]
    phases = [phase.for_key() for phase in config.train.phases]
    return fingerprint(settings, phases, config.encoder.for_key(), config.search.for_key())


def _flattened(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list) and isinstance(value[0], dict):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        yield name, value
        return
    for key, inner in value.items():
        yield from _flattened(f"{name}.{key}".lstrip("."), inner)
