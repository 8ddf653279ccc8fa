"""Ingest: a caption table or a Ray Dataset becomes WebDataset shards and a manifest.

Each source gives a key for its content, its images by split, and a way to read some of them.
`_write_shards` does the rest. One key always gives the same bytes, so the cache can share them.
"""

import hashlib
import itertools
import json
import re
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from raycap.config import DataConfig
from raycap.data.batching import bounded_batches
from raycap.data.dataset_rows import Columns
from raycap.data.readers import open_source, read_drafts
from raycap.data.readers.streaming import check_images, split_records
from raycap.data.readers.table import CaptionTable
from raycap.data.rejects import (
    REJECTS_FILE,
    ReadStats,
    TooManyRejects,
    save_rejects_to,
    write_rejects,
)
from raycap.data.samples import (
    DRAFT,
    SPLITS,
    BadSample,
    Entry,
    ImageFile,
    Problem,
    Record,
    Sample,
    is_rejection,
)
from raycap.data.shards import DamagedShard, Shard, ShardSet, shard_set
from raycap.data.shards.shard import write_shard
from raycap.data.shards.shard_set import MANIFEST, MANIFEST_VERSION, UNFINISHED, MapFn, has_manifest
from raycap.data.splits import make_rule
from raycap.errors import RaycapError
from raycap.progress import Progress, say
from raycap.runs import RunFolder
from raycap.runtime import Cluster
from raycap.runtime.streaming import over_batches
from raycap.storage import Location, fingerprint, stable_hash, thread_map
from raycap.storage.lock import cache_lock

DATASET_NAME = "a Ray Dataset"
# The settings for reading a file are no part of a key: they show in its records and problems.
_KEY_SETTINGS = {"val", "test", "group", "shard_size"}
_SHARD_NAME = re.compile(r"(train|val|test)/\d{6}\.tar")
_STAMPS_AT_ONCE = 4096
_READS_AT_ONCE = 64
_STATED_SPLITS = (None, *SPLITS)
# What the driver knows of a Dataset's row: hashes to sort it by, and where it is spooled.
_ROW = np.dtype(
    [(name, "<u8") for name in ("key", "image", "text", "stated", "group")]
    + [(name, "<u8") for name in ("file", "offset", "text_size", "image_size")]
)
_CONTENT_HASHES = ["key", "image", "text"]

Source = ShardSet | CaptionTable
# Reads the samples of one shard. For a Dataset it is pickled, and called in a task.
_Reader = Callable[[], Iterable[Sample]]


def ingest(data: str, out: Location, config: DataConfig, overwrite: bool = False) -> ShardSet:
    """`raycap ingest`: write a caption table's shards into a folder of the user's choice."""
    table = open_source(data, config)
    if isinstance(table, ShardSet):
        raise RaycapError(f"{data}: these are shards already. Other commands read them in place.")
    key = _table_key(table, config)
    with save_rejects_to(out / REJECTS_FILE):
        if not has_manifest(out):
            if out.is_file() or (out.children() and not (out / UNFINISHED).exists()):
                cause = "is not empty, and raycap did not fill it. Choose another --out."
                raise RaycapError(f"{out}: {cause}")
            (out / UNFINISHED).write_bytes(b"")  # Marks the folder as ours, in case checks fail.
        elif not overwrite:
            if (out / MANIFEST).read_json().get("source") != key:
                raise RaycapError(
                    f"{out}: holds shards of other data or settings. "
                    "Choose another --out, or replace them with --overwrite."
                )
            if found := _intact_shards(out):
                return _within_reject_limit(found, table, config)
        written = _write_table(table, key, config, out, clear=True)
    (out / UNFINISHED).remove()
    return written


def ensure_shards(
    source: Source, cache: Location, config: DataConfig, map_fn: MapFn = thread_map
) -> ShardSet:
    """Return existing shards as they are, or ingest a caption table into the cache."""
    drafts = _ingest_drafts(source, cache, config)
    if isinstance(source, CaptionTable):
        source = _cache_table(source, cache, config)
    elif config.skip_damaged:
        source = shard_set.drop_damaged_shards(source, cache, map_fn)
    else:
        thread_map(shard_set.check_size, source.shards)
    return source.joined(drafts)


def ingest_dataset(dataset: Any, run: RunFolder, config: DataConfig, cluster: Cluster) -> ShardSet:
    """Ingest a Ray Dataset into the cache. The shards depend on its rows, and not on their order.

    Tasks check the rows and spool them into the storage. The driver sorts their hashes, and more
    tasks write the shards. It sees no image and no caption, and so needs about 200 bytes a row.
    """
    drafts = _ingest_drafts(None, run.cache, config)
    cluster.start()
    say("ingest: reading the Dataset")
    run.spool.remove()
    found = None
    if run.record.exists():  # A run that resumes most likely has its shards, so spool nothing.
        survey = _survey(dataset, config, spool=None)
        found = _intact_shards(run.cache / "shards" / survey.key)
    if not found:
        try:
            survey = _survey(dataset, config, run.spool)
            write = partial(_write_dataset, survey, run.spool, config, cluster)
            found = _cached_shards(run.cache, survey.key, write)
        finally:
            run.spool.remove()
    return ShardSet(found.shards, survey.problems, read_stats=survey.read_stats).joined(drafts)


def count_shards(table: CaptionTable, config: DataConfig) -> int:
    """How many shards the table becomes if all its images decode. This splits its records."""
    return len(_cut_into_shards(_by_split(table, config), config))


def _cut_into_shards(images: Mapping[str, Any], config: DataConfig) -> list[tuple[str, str, Any]]:
    """Each shard's name and split, and its slice of that split's sequence of images."""
    # Small shards keep small sets parallel; large ones keep listings of large sets short.
    size = config.shard_size or min(max(sum(map(len, images.values())) // 1000, 128), 2048)
    return [
        (f"{split}/{start // size:06}.tar", split, members[start : start + size])
        for split, members in images.items()
        for start in range(0, len(members), size)
    ]


def _write_shards(
    out: Location,
    key: str,
    images: Mapping[str, Any],
    reader_of: Callable[[Any], _Reader],
    config: DataConfig,
    report: ShardSet,
    cluster: Cluster | None = None,
) -> ShardSet:
    """Cut each split's sequence of images into shards, and write the manifest last.

    The images must be in the order of their `_sample_key`, a hash, so that each shard is a fair
    sample even where the source is sorted by subject. `report` has the rest of the manifest.
    """
    pieces = _cut_into_shards(images, config)
    jobs = [(out / name, split, reader_of(members)) for name, split, members in pieces]
    if cluster:
        shards = cluster.tasks("ingest", jobs, lambda job: [_write_one(job)])
    else:
        shards = map(_write_one, jobs)
    written = replace(report, shards=[])
    with Progress("ingest", sum(map(len, images.values())), "images") as progress:
        for shard in shards:
            written.shards.append(shard)
            progress.advance(shard.samples)
    if written.problems:
        write_rejects(out / REJECTS_FILE, written.problems)
    shard_set.write_manifest(out, written, source=key)
    return written


def _write_one(job: tuple[Location, str, _Reader]) -> Shard:
    file, split, read = job
    return write_shard(file, split, read())


def _sample_key(entry: Entry) -> str:
    # File names may hold dots, at which WebDataset readers would cut the key.
    return f"{stable_hash('key:' + entry.file_name):016x}"


def _cached_shards(cache: Location, key: str, write: Callable[[Location], ShardSet]) -> ShardSet:
    """The cache's shards for `key`, written if any is lacking. Other runs may be reading them."""
    out = cache / "shards" / key
    if found := _intact_shards(out):
        return found
    with cache_lock(cache, f"shards-{key}", "the same shards"):
        return _intact_shards(out) or write(out)


def _intact_shards(out: Location) -> ShardSet | None:
    if not has_manifest(out):
        return None
    found = shard_set.read_manifest(out)
    try:
        thread_map(shard_set.check_size, found.shards)
    except DamagedShard:
        return None
    return found


# Caption tables


def open_drafts(source: Source | None, config: DataConfig) -> tuple[CaptionTable, DataConfig, str]:
    """`data.drafts` less the images of `source`, the settings that ingest them, and a summary."""
    labelled = list(source.records.values()) if isinstance(source, CaptionTable) else []
    table, summary = read_drafts(config, labelled)
    # No validation or test image is taken from them.
    return table, config.model_copy(update={"val": None, "test": None}), summary


def _ingest_drafts(source: Source | None, cache: Location, config: DataConfig) -> ShardSet:
    """`data.drafts` get separate shards, so that the others keep their cached features."""
    if not config.drafts:
        return ShardSet([])
    table, settings, summary = open_drafts(source, config)
    say(f"data: {summary}")
    return _cache_table(table, cache, settings)


def _cache_table(table: CaptionTable, cache: Location, config: DataConfig) -> ShardSet:
    key = _table_key(table, config)
    found = _cached_shards(cache, key, partial(_write_table, table, key, config))
    return _within_reject_limit(found, table, config)


def _table_key(table: CaptionTable, config: DataConfig) -> str:
    problems = list(map(vars, table.problems))
    key = fingerprint(MANIFEST_VERSION, config.model_dump(include=_KEY_SETTINGS), problems)
    records = iter(table.records.values())
    while batch := list(itertools.islice(records, _STAMPS_AT_ONCE)):
        stamps = thread_map(lambda record: _image_of(record).stamp(), batch)
        for record, stamp in zip(batch, stamps, strict=True):
            key = fingerprint(key, vars(record.entry), *stamp)
    return key


def _within_reject_limit(found: ShardSet, table: CaptionTable, config: DataConfig) -> ShardSet:
    """The limit is no part of the key, so shards may have been written under a looser one."""
    if found.read_stats:
        found.read_stats.check_limit(table.file, found.problems, config.max_rejected)
    return found


def _write_table(
    table: CaptionTable, key: str, config: DataConfig, out: Location, clear: bool = False
) -> ShardSet:
    """With `clear`, earlier shards in `out` are removed, but only once the checks have passed."""
    with tempfile.TemporaryFile() as spool:  # It holds the images from inside Parquet files.
        check_images(table, list(table.records.values()), spool)
        images = _by_split(table, config)
        if not table.records:
            last = table.problems[-1]
            cause = f"{table.file}: no usable image. {last.where}: {last.cause}."
            raise TooManyRejects(cause, table.problems)
        report = ShardSet([], table.problems, table.warnings, table.read_stats())
        _within_reject_limit(report, table, config)
        if clear:
            _clear(out)
        return _write_shards(out, key, images, lambda x: partial(_read_records, x), config, report)


def _by_split(table: CaptionTable, config: DataConfig) -> dict[str, list[Record]]:
    records = sorted(split_records(table, config), key=lambda x: _sample_key(x.entry))
    return {split: [x for x in records if x.entry.split == split] for split in (*SPLITS, DRAFT)}


def _clear(out: Location) -> None:
    (out / UNFINISHED).write_bytes(b"")
    (out / MANIFEST).remove()
    (out / REJECTS_FILE).remove()
    for file in out.files():
        if _SHARD_NAME.fullmatch(file.relative_to(out)):
            file.remove()


def _read_records(records: list[Record]) -> Iterator[Sample]:
    def read(record: Record) -> Sample:
        return Sample(_sample_key(record.entry), record.entry, _image_of(record).read_bytes())

    for start in range(0, len(records), _READS_AT_ONCE):
        yield from thread_map(read, records[start : start + _READS_AT_ONCE])


def _image_of(record: Record) -> ImageFile:
    assert record.image, "an opened table keeps only the records whose image was found"
    return record.image


# Ray Datasets


@dataclass(frozen=True)
class _Survey:
    key: str
    rows: np.ndarray  # Of _ROW, sorted by their content's hashes.
    problems: list[Problem]
    read_stats: ReadStats


def _survey(dataset: Any, config: DataConfig, spool: Location | None) -> _Survey:
    """Check and hash every row in one pass, and stop if too many are unusable."""
    parts, problems = [np.empty(0, _ROW)], []
    for part, rejected in over_batches(dataset, partial(_check_rows, config, spool), "ingest"):
        parts.append(part)
        problems += rejected
    rows = np.sort(np.concatenate(parts), order=_CONTENT_HASHES)
    problems.sort(key=lambda problem: problem.where)
    if not len(rows):
        example = f" {problems[0].where}: {problems[0].cause}." if problems else ""
        raise TooManyRejects(f"The Dataset has no usable row.{example}", problems)
    rejected = sum(map(is_rejection, problems))
    stats = ReadStats("rows", len(rows) + rejected, len(rows), rejected)
    stats.check_limit("The Dataset", problems, config.max_rejected)
    content = [hashlib.sha256(rows[name].tobytes()).hexdigest() for name in _CONTENT_HASHES]
    settings = config.model_dump(include=_KEY_SETTINGS)
    key = fingerprint(MANIFEST_VERSION, DATASET_NAME, settings, content)
    return _Survey(key, rows, problems, stats)


def _check_rows(
    config: DataConfig, spool: Location | None, batch: dict[str, Any]
) -> tuple[np.ndarray, list[Problem]]:
    columns = Columns.among(list(batch), config)
    file = uuid.uuid4().int >> 64
    rows, problems, parts = [], [], []
    offset = 0
    for cells in zip(*batch.values(), strict=True):
        row = dict(zip(batch, cells, strict=True))
        try:
            if not (sample := columns.sample(row)):
                continue
            entry, image = sample
            group = entry.split_hash(config.group)
        except BadSample as error:
            problems.append(Problem(columns.name_of(row) or "a row without a key", str(error)))
            continue
        text = json.dumps(vars(entry)).encode()
        hashes = int(_sample_key(entry), 16), _hash(image), _hash(text)
        stated = _STATED_SPLITS.index(entry.split)
        rows.append((*hashes, stated, group, file, offset, len(text), len(image)))
        parts += [text, image]
        offset += len(text) + len(image)
    if spool and parts:
        with (spool / str(file)).writing() as stream:
            stream.writelines(parts)
    return np.array(rows, _ROW), problems + columns.cleaner.notes(DATASET_NAME)


def _hash(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8])


def _write_dataset(
    survey: _Survey, spool: Location, config: DataConfig, cluster: Cluster, out: Location
) -> ShardSet:
    """Rows with one key are captions of one image. Images are numbered in the order of the keys."""
    rows = survey.rows
    _, starts, image_of_row = np.unique(rows["key"], return_index=True, return_inverse=True)
    first_rows = rows[starts]
    for column, what in {"image": "images", "stated": "splits", "group": "groups"}.items():
        differing = rows[rows[column] != first_rows[column][image_of_row]]
        if len(differing):
            name = _read_row(spool, differing[0])[0].file_name
            raise RaycapError(
                f"The Dataset's rows with the key {name!r} have different {what}. "
                "Rows may share a key only as captions of one image. Mend it, or drop that column."
            )

    def reader_of(images: np.ndarray) -> _Reader:
        span = slice(*np.searchsorted(image_of_row, [images[0], images[-1] + 1]))
        return partial(_read_spooled, spool, rows[span][np.isin(image_of_row[span], images)])

    stated = [_STATED_SPLITS[number] for number in first_rows["stated"]]
    hashes = first_rows["group"].astype(np.int64)
    rule = make_rule(hashes[[x in (None, "train") for x in stated]], set(stated), config)
    splits = np.array(list(map(rule.split_of, stated, hashes.tolist())))
    images = {split: np.flatnonzero(splits == split) for split in SPLITS}
    # The key leaves out rejected rows, and so must the manifest.
    return _write_shards(out, survey.key, images, reader_of, config, ShardSet([]), cluster)


def _read_spooled(spool: Location, rows: np.ndarray) -> Iterator[Sample]:
    batches = bounded_batches(rows, _READS_AT_ONCE, lambda row: int(row["image_size"]))
    loaded = (one for batch in batches for one in thread_map(partial(_read_row, spool), batch))
    for _, same_image in itertools.groupby(loaded, lambda one: one[0].file_name):
        entry, image = next(same_image)
        for other, _ in same_image:  # noqa: B031
            entry.captions += other.captions
            entry.paragraphs += other.paragraphs
            entry.tags = list(dict.fromkeys(entry.tags + other.tags))
        yield Sample(_sample_key(entry), entry, image)


def _read_row(spool: Location, row: Any) -> tuple[Entry, bytes]:
    *_, file, offset, text_size, image_size = row.tolist()
    content = (spool / str(file)).read_range(offset, text_size + image_size)
    return Entry(**json.loads(content[:text_size])), content[text_size:]
