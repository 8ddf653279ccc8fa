"""What a storage's cache holds, and which runs use it.

A file is raycap's only if its path has one of the forms below. Any other is listed as unknown, and
never deleted. Where a run's record leaves it open whether it uses a file, it does.
"""

import contextlib
import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Self

from raycap.config import Config
from raycap.data.cache import DatasetIndex
from raycap.data.shards.shard_set import read_manifest
from raycap.errors import RaycapError
from raycap.migrations import read_stored
from raycap.runs.folder import RunFolder
from raycap.storage import Location, fingerprint, thread_map

_KEY = "[0-9a-f]{16}"
_WEIGHTS = r"[^/]+\.(json|safetensors|jinja|model)|(merges|vocab)\.txt"
_FORMS = re.compile(
    "|".join(
        [
            rf"shards/{_KEY}\.(tar|json)",
            rf"shards/stamps/{_KEY}\.json",
            rf"shards/{_KEY}/((manifest|problems)\.json|(train|val|test|draft)/\d{{6}}\.tar)",
            rf"whole/{_KEY}",
            rf"(encoders|scorers)/{_KEY}/({_WEIGHTS})",
            rf"models/{_KEY}/(README\.md|(encoder/)?({_WEIGHTS}))",
            rf"chunkers/{_KEY}/(agreement\.json|lessons/{_KEY}\.json)",
            rf"chunkers/{_KEY}/(own|model/distilled)\.chunker",
            rf"(captions|features|cosines|thumbnails)/v1(-[\w-]+)?/{_KEY}\.parquet",
            rf"captions/v1-kept-{_KEY}/(dropped\.json|{_KEY}\.dropped\.jsonl)",
            rf"features/v1-[\w-]+/{_KEY}-(val|test)/\d+(\.captions)?\.parquet",
            rf"counts/v1/{_KEY}\.{_KEY}\.json",
            rf"datasets/{_KEY}\.json",
            rf"words/{_KEY}/{_KEY}\.safetensors",
            r"estimates/[0-9a-f]+/.+",
        ]
    )
)
_LOCKS = re.compile(r"(.*/)?(\.lock|locks/.+\.lock)")
# Each of these says that the files beside it are complete.
_MARKERS = re.compile(
    rf"(datasets|shards)/{_KEY}\.json"
    r"|.*/(manifest|encoder|model|config|agreement|dropped)\.json"
)


@dataclass
class CacheEntry:
    """The files of one folder that the same runs use."""

    name: str
    runs: tuple[str, ...]
    is_known: bool
    files: list[Location] = field(default_factory=list)
    markers: list[Location] = field(default_factory=list)  # Among the files.
    size: int = 0

    @property
    def is_unused(self) -> bool:
        return self.is_known and not self.runs


def list_entries(storage: Location) -> tuple[list[CacheEntry], list[str]]:
    """The cache's entries, and for each run whose needs are unknown, the reason."""
    cache = storage / "cache"
    # The files are listed first: whatever a run adds while its record is read is not among them.
    listing = cache.store.entries(cache.path, recursive=True)
    sizes = {
        Location(cache.scheme + path).relative_to(cache): info.size or 0
        for path, info in sorted(listing.items())
        if info.is_file
    }
    paths = [path for path in sizes if not _LOCKS.fullmatch(path)]
    uses, troubles = _uses_of_runs(storage)
    stands_for = _links(cache, paths)
    entries: dict[tuple[str, tuple[str, ...], bool], CacheEntry] = {}
    for path in paths:
        is_known = bool(_FORMS.fullmatch(path)) and stands_for.get(path, path) is not None
        runs = tuple(
            name for name, use in uses.items() if use.includes(stands_for.get(path) or path)
        )
        key = _folder_of(path), runs if is_known else (), is_known
        entry = entries.setdefault(key, CacheEntry(*key))
        entry.files.append(cache / path)
        entry.size += sizes[path]
        if _MARKERS.fullmatch(path):
            entry.markers.append(cache / path)
    return [entries[key] for key in sorted(entries)], troubles


def _folder_of(path: str) -> str:
    kind, *below = path.split("/")
    return f"{kind}/{below[0]}" if len(below) > 1 else kind


def _links(cache: Location, paths: list[str]) -> dict[str, str | None]:
    """For files that belong with another: its path, or None if that cannot be told."""

    def stamped(path: str) -> str | None:
        with contextlib.suppress(RaycapError, KeyError):
            return f"shards/{read_stored(cache / path)['key']}.tar"
        return None

    stamps = [path for path in paths if path.startswith("shards/stamps/")]
    links = dict(zip(stamps, thread_map(stamped, stamps), strict=True))
    for path in paths:
        if re.fullmatch(rf"shards/{_KEY}\.json", path):
            links[path] = path.replace(".json", ".tar")
    return links


@dataclass
class _Use:
    paths: set[str] = field(default_factory=set)  # Files, and folders with all that they hold.
    # By the folder of a kind: the shards whose files it uses, in whichever folder below.
    shards: defaultdict[str, set[str]] = field(default_factory=lambda: defaultdict(set))

    def includes(self, path: str) -> bool:
        steps = path.split("/")
        if steps[-1].partition(".")[0] in self.shards.get(steps[0], ()):
            return True
        return any("/".join(steps[:count]) in self.paths for count in range(1, len(steps) + 1))

    @classmethod
    def of(cls, run: RunFolder) -> Self:
        use, config, record = cls(), run.load_config(), run.read(run.record)
        first, final = run.first_index(), run.load_index()
        if not first or not final:
            raise RaycapError("the cache has lost its index")
        indexes = [first, final]
        if config.audit.drop:  # The data before it was filtered.
            indexes += [x for x in _sharing("features", indexes, run.cache) if not _filtered(x)]
        # Until training ends, the keys of a fine-tuned encoder and its features are not recorded.
        is_tuning = "final" not in record and any(x.tunes_encoder for x in config.train.phases)
        if is_tuning:
            indexes += _sharing("captions", indexes, run.cache)
            use.paths.add("encoders")
            use.shards["features"] = {_stem(files.features) for files in first.shards}
        for index in indexes:
            use._add_index(index, run.cache)
        use._add_shards(run, {_stem(files.captions) for files in first.shards})
        use._add_parsers(run.cache, config)
        if config.audit.drop:
            use.paths.add("scorers")
            use.shards["cosines"] = use.shards["whole"]
        return use

    def _add_index(self, index: DatasetIndex, cache: Location) -> None:
        files = [file for one in index.shards for file in (one.captions, one.features)]
        files += [index.encoder, DatasetIndex.place(cache, index.key)]
        for folder in {one.features.parent for one in index.shards}:
            files += [folder / f"{index.key}-{split}" for split in ("val", "test")]
        files += _filtered(index)
        files.append(cache / "words" / index.encoder.name / f"{index.key}.safetensors")
        self.paths.update(file.relative_to(cache) for file in files)
        for one in index.shards:
            self.shards["thumbnails"].add(_stem(one.features))
            self.shards["counts"].add(_stem(one.captions))
            self.shards["whole"].add(_stem(one.captions))

    def _add_shards(self, run: RunFolder, identities: set[str]) -> None:
        if run.is_legacy():
            folders = (run.cache / "shards").children()
            used = (x for x in folders if re.fullmatch(_KEY, x.name) and _may_hold(x, identities))
            self.paths.update(folder.relative_to(run.cache) for folder in used)
        elif shards := run.shards():
            paths = (shard.location.relative_to(run.cache) for shard in shards)
            # A shard in a legacy run's folder keeps that folder whole.
            self.paths.update("/".join(path.split("/")[:2]) for path in paths)
        else:  # It was stopped before it recorded which.
            self.paths.add("shards")

    def _add_parsers(self, cache: Location, config: Config) -> None:
        """A distilled chunker's name is hashed into that of its captions' folder."""
        parsed = {path.split("/")[1] for path in self.paths if path.startswith("captions/")}
        for folder in (cache / "chunkers").children():
            if any(name.endswith(fingerprint(folder.name)) for name in parsed):
                self.paths.add(folder.relative_to(cache))
            if config.text.parser_model:
                self.paths.add(f"{folder.relative_to(cache)}/own.chunker")


def _uses_of_runs(storage: Location) -> tuple[dict[str, _Use], list[str]]:
    uses, troubles = {}, []
    for run in map(RunFolder, storage.children()):
        if run.place.name == "cache" or not run.place.is_dir():
            continue
        try:
            if run.record.exists():
                uses[run.place.name] = _Use.of(run)
            elif run.checkpoints.exists() or run.config.exists():
                raise RaycapError(f"it has no {run.record.name}")
        except (RaycapError, KeyError, TypeError, ValueError, AttributeError) as error:
            cause = error if isinstance(error, RaycapError) else f"a record is damaged ({error!r})"
            troubles.append(f"{run.place}: {cause}")
    return uses, troubles


def _may_hold(folder: Location, identities: set[str]) -> bool:
    """Whether a folder of shards has any of those. An unfinished or damaged one may."""
    try:
        return any(shard.identity() in identities for shard in read_manifest(folder).shards)
    except RaycapError:
        return True


def _sharing(kind: str, known: list[DatasetIndex], cache: Location) -> list[DatasetIndex]:
    """The cache's indexes that have the same captions, or features, as one that is `known`."""

    def files_of(index: DatasetIndex) -> list[Location]:
        return [getattr(files, kind) for files in index.shards]

    names = (file.name for file in (cache / "datasets").children())
    keys = [name.removesuffix(".json") for name in names if re.fullmatch(rf"{_KEY}\.json", name)]
    wanted = list(map(files_of, known))
    indexes = (DatasetIndex.load(cache, key) for key in keys)
    return [index for index in indexes if files_of(index) in wanted]


def _filtered(index: DatasetIndex) -> set[Location]:
    """The folders of its captions that `audit.drop` wrote."""
    return {one.captions.parent for one in index.shards if "-kept-" in one.captions.parent.name}


def _stem(file: Location) -> str:
    return file.name.partition(".")[0]
