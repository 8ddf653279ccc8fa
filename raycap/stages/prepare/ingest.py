"""Ingest: a caption table and its image files become WebDataset shards and a manifest."""

import contextlib
import itertools
import re
import tempfile
from collections.abc import Iterator

from raycap.config import DataConfig
from raycap.data.readers import open_source, read_drafts
from raycap.data.readers.streaming import check_images, split_records
from raycap.data.readers.table import CaptionTable
from raycap.data.rejects import REJECTS_FILE, TooManyRejects, save_rejects_to, write_rejects
from raycap.data.samples import DRAFT, SPLITS, Entry, Record, Sample
from raycap.data.shards import DamagedShard, shard_set
from raycap.data.shards.shard import write_shard
from raycap.data.shards.shard_set import MANIFEST, UNFINISHED, MapFn, ShardSet, has_manifest
from raycap.errors import RaycapError
from raycap.progress import Progress, say
from raycap.storage import Location, fingerprint, stable_hash, thread_map
from raycap.storage.lock import cache_lock

_OWN_SHARD = re.compile(r"(train|val|test)/\d{6}\.tar")
_STAMPS_AT_ONCE = 4096
_READS_AT_ONCE = 64


def ingest(data: str, out: Location, config: DataConfig, overwrite: bool = False) -> ShardSet:
    source = open_source(data, config)
    if isinstance(source, ShardSet):
        raise RaycapError(f"{data}: these are shards already. Other commands read them in place.")
    with save_rejects_to(out / REJECTS_FILE):
        return _ingest_table(source, out, config, _fingerprint(source, config), overwrite)


def ensure_shards(
    source: ShardSet | CaptionTable, cache: Location, config: DataConfig, map_fn: MapFn = thread_map
) -> ShardSet:
    """Return existing shards as they are, or ingest a caption table into the cache."""
    labelled = list(source.records.values()) if isinstance(source, CaptionTable) else []
    drafts = ingest_drafts(cache, config, labelled)
    if isinstance(source, CaptionTable):
        source = _ingest_into_cache(source, cache, config)
    elif config.skip_damaged:
        return shard_set.drop_damaged_shards(source, cache, map_fn).joined(drafts)
    thread_map(shard_set.check_size, source.shards)
    return source.joined(drafts)


def ingest_drafts(cache: Location, config: DataConfig, labelled: list[Record]) -> ShardSet:
    """They get shards of their own, so the real captions' shards keep their cached features."""
    if not config.drafts:
        return ShardSet([])
    table, account = read_drafts(config, labelled)
    say(f"data: {account}")
    # Nothing is carved from them.
    return _ingest_into_cache(table, cache, config.model_copy(update={"val": None, "test": None}))


def _fingerprint(table: CaptionTable, config: DataConfig) -> str:
    problems = list(map(vars, table.problems))
    # The settings for reading a file are left out: they show in its records and problems.
    settings = config.model_dump(include={"val", "test", "group", "shard_size"})
    key = fingerprint(shard_set.MANIFEST_VERSION, settings, problems)
    records = iter(table.records.values())
    while batch := list(itertools.islice(records, _STAMPS_AT_ONCE)):
        for record, stamp in zip(batch, thread_map(_stamp, batch), strict=True):
            key = fingerprint(key, vars(record.entry), *stamp)
    return key


def _stamp(record: Record) -> tuple[int | None, int | str | None]:
    assert record.image
    return record.image.stamp()


def _ingest_into_cache(table: CaptionTable, cache: Location, config: DataConfig) -> ShardSet:
    """It deletes nothing, as other runs may be reading. One key always gives the same files."""
    out = cache / "shards" / (key := _fingerprint(table, config))
    if found := _reusable_shards(table, out, config):
        return found
    with cache_lock(cache, f"shards-{key}", "the same shards"):
        if found := _reusable_shards(table, out, config):
            return found
        with _usable_records(table, config) as records:
            return _write(table, records, out, config, key)


def _ingest_table(
    table: CaptionTable, out: Location, config: DataConfig, key: str, overwrite: bool
) -> ShardSet:
    if has_manifest(out) and not overwrite:
        if (out / MANIFEST).read_json().get("source") != key:
            raise RaycapError(
                f"{out}: holds shards of other data or settings. "
                "Choose another --out, or replace them with --overwrite."
            )
        if found := _reusable_shards(table, out, config):
            return found
    _refuse_foreign_folder(out)
    if not has_manifest(out):
        (out / UNFINISHED).write_bytes(b"")  # Marks the folder as ours, in case checks fail.
    with _usable_records(table, config) as records:
        _clear(out)
        written = _write(table, records, out, config, key)
    (out / UNFINISHED).remove()
    return written


def intact_shards(out: Location) -> ShardSet | None:
    if not has_manifest(out):
        return None
    found = shard_set.read_manifest(out)
    try:
        thread_map(shard_set.check_size, found.shards)
    except DamagedShard:
        return None
    return found


def _reusable_shards(table: CaptionTable, out: Location, config: DataConfig) -> ShardSet | None:
    found = intact_shards(out)
    if found and found.account:
        found.account.check_limit(table.file, found.problems, config.max_rejected)
    return found


@contextlib.contextmanager
def _usable_records(table: CaptionTable, config: DataConfig) -> Iterator[list[Record]]:
    """Images from inside Parquet files can be read only until the block ends."""
    with tempfile.TemporaryFile() as spool:
        check_images(table, list(table.records.values()), spool)
        if not (records := split_records(table, config)):
            last = table.problems[-1]
            cause = f"{table.file}: no usable image. {last.where}: {last.cause}."
            raise TooManyRejects(cause, table.problems)
        table.read_stats().check_limit(table.file, table.problems, config.max_rejected)
        yield records


def _write(
    table: CaptionTable, records: list[Record], out: Location, config: DataConfig, key: str
) -> ShardSet:
    size = shard_size(len(records), config)
    # In hash order, each shard is a fair sample even where the source is sorted by subject.
    shuffled = sorted(records, key=lambda record: sample_key(record.entry))
    written = ShardSet([], table.problems, table.warnings, table.read_stats())
    with Progress("ingest", len(records), "images") as progress:
        for split in (*SPLITS, DRAFT):
            members = [record for record in shuffled if record.entry.split == split]
            for start in range(0, len(members), size):
                file, batch = out / f"{split}/{start // size:06}.tar", members[start : start + size]
                written.shards.append(write_shard(file, split, _samples(batch)))
                progress.advance(len(batch))
    if table.problems:
        write_rejects(out / REJECTS_FILE, table.problems)
    shard_set.write_manifest(out, written, source=key)
    return written


def shard_size(images: int, config: DataConfig) -> int:
    # Small shards keep small sets parallel; large ones keep listings of large sets short.
    return config.shard_size or min(max(images // 1000, 128), 2048)


def _refuse_foreign_folder(out: Location) -> None:
    ours = has_manifest(out) or (out / UNFINISHED).exists()
    if out.is_file() or (out.children() and not ours):
        raise RaycapError(f"{out}: is not empty, and raycap did not fill it. Choose another --out.")


def _clear(out: Location) -> None:
    (out / UNFINISHED).write_bytes(b"")
    (out / MANIFEST).remove()
    (out / REJECTS_FILE).remove()
    for file in out.files():
        if _OWN_SHARD.fullmatch(file.relative_to(out)):
            file.remove()


def sample_key(entry: Entry) -> str:
    # File names may hold dots, at which WebDataset readers would cut the key.
    return f"{stable_hash('key:' + entry.file_name):016x}"


def _samples(records: list[Record]) -> Iterator[Sample]:
    for start in range(0, len(records), _READS_AT_ONCE):
        yield from thread_map(_sample, records[start : start + _READS_AT_ONCE])


def _sample(record: Record) -> Sample:
    assert record.image
    return Sample(sample_key(record.entry), record.entry, record.image.read_bytes())
