"""Ingest: a caption table becomes WebDataset shards, in the cache or in a folder of the user's.

In the cache, shards hold only the splits that the table states, and the index decides the others.
So a shard depends on its own images alone, and only the shards whose rows or files have changed
are looked at again. A user's folder has the final splits, and a manifest.
"""

import itertools
import re
import tempfile
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import IO

import numpy as np

from raycap.config import DataConfig
from raycap.data.duplicates import DuplicateFinder
from raycap.data.readers import open_source
from raycap.data.readers.streaming import check_images, drop_ungrouped, split_records
from raycap.data.readers.table import CaptionTable
from raycap.data.rejects import REJECTS_FILE, TooManyRejects, save_rejects_to, write_rejects
from raycap.data.samples import DRAFT, Entry, ImageFile, Record, Sample
from raycap.data.shards import Shard, ShardSet, shard_set
from raycap.data.shards.shard import write_shard
from raycap.data.shards.shard_set import MANIFEST, MANIFEST_VERSION, UNFINISHED, has_manifest
from raycap.data.splits import count_groups
from raycap.errors import RaycapError
from raycap.progress import say
from raycap.runtime import Cluster
from raycap.stages.prepare.pieces import Piece, cut, numbered, sample_key, write_pieces
from raycap.stages.prepare.shard_store import Recalled, ShardStore, intact_shards
from raycap.storage import Location, fingerprint, thread_map

# The settings for reading a file are no part of a key: they show in its records and problems.
KEY_SETTINGS = {"val", "test", "group", "shard_size"}
READS_AT_ONCE = 64
_SHARD_NAME = re.compile(r"(train|val|test|draft)/\d{6}\.tar")
_STAMPS_AT_ONCE = 4096


def cache_table(table: CaptionTable, store: ShardStore, config: DataConfig) -> ShardSet:
    """The table's shards in the cache. Those that are not there yet are written."""
    if store.is_legacy:
        return _legacy_shards(table, store, config)
    drop_ungrouped(table, config)
    by_stamp = {_stamp(records): records for records in _cut(table, config)}
    known = _recall(by_stamp, store)
    if len(known) == len(by_stamp) and not any(one.rejected for one in known.values()):
        return _with_shards(table, config, [known[stamp].shard for stamp in by_stamp])
    with store.filling(fingerprint(list(by_stamp))), tempfile.TemporaryFile() as spool:
        known |= _recall([stamp for stamp in by_stamp if stamp not in known], store)
        known = _still_rejecting(known, table)
        changed = {stamp: x for stamp, x in by_stamp.items() if stamp not in known}
        known |= _add(changed, table, store, config, spool)
    return _with_shards(table, config, [known[x].shard for x in by_stamp if x in known])


def cached_table(table: CaptionTable, cache: Location, config: DataConfig) -> ShardSet:
    """Those of the table's shards that the cache is known to have. It writes nothing."""
    drop_ungrouped(table, config)
    known = _recall(list(map(_stamp, _cut(table, config))), ShardStore(cache))
    return ShardSet([one.shard for one in known.values()])


def count_shards(table: CaptionTable, config: DataConfig) -> int:
    """How many shards the table becomes in the cache, if all its images decode."""
    drop_ungrouped(table, config)
    return len(_cut(table, config))


def _cut(table: CaptionTable, config: DataConfig, legacy: bool = False) -> list[list[Record]]:
    records = list(table.records.values())
    hashes = np.array([int(sample_key(record.entry), 16) for record in records], np.uint64)
    pieces = cut(hashes, [record.entry.split for record in records], config, legacy)
    return [[records[number] for number in members] for _, members in pieces]


def _stamp(records: list[Record]) -> str:
    """Changes when a row does, or when an image's file is written again."""
    stamps = thread_map(lambda record: _image_of(record).stamp(), records)
    return fingerprint([vars(record.entry) for record in records], stamps)


def _recall(stamps: Collection[str], store: ShardStore) -> dict[str, Recalled]:
    pairs = zip(stamps, thread_map(store.recall, stamps), strict=True)
    return {stamp: recalled for stamp, recalled in pairs if recalled}


def _still_rejecting(known: dict[str, Recalled], table: CaptionTable) -> dict[str, Recalled]:
    """Check the rejected images again: that names their rows, and one may be readable by now."""
    suspects = [table.records[name] for one in known.values() for name in one.rejected]
    mended = check_images(table, suspects) if suspects else {}
    return {
        stamp: one for stamp, one in known.items() if not any(x in mended for x in one.rejected)
    }


def _add(
    changed: dict[str, list[Record]],
    table: CaptionTable,
    store: ShardStore,
    config: DataConfig,
    spool: IO[bytes],
) -> dict[str, Recalled]:
    """Read the images of the changed shards, and store those shards whose content is new."""
    names = {record.entry.file_name for records in changed.values() for record in records}
    suspects = [record for name, record in table.records.items() if name in names]
    digests = check_images(table, suspects, spool) if suspects else {}
    _with_shards(table, config, [])  # Too many rejects stop it before anything is written.
    usable = {
        stamp: kept
        for stamp, records in changed.items()
        if (kept := [record for record in records if record.entry.file_name in digests])
    }
    shards = store.add([_piece(records, digests) for records in usable.values()])
    added = {}
    for stamp, shard in zip(usable, shards, strict=True):
        listed = (record.entry.file_name for record in changed[stamp])
        added[stamp] = Recalled(shard, [name for name in listed if name not in digests])
    store.note(added)
    return added


def _piece(records: list[Record], digests: Mapping[str, bytes]) -> Piece:
    entries = [record.entry for record in records]
    images_key = fingerprint([(x.file_name, digests[x.file_name].hex()) for x in entries])
    key = fingerprint(MANIFEST_VERSION, images_key, list(map(vars, entries)))
    return Piece(entries[0].split, len(entries), key, images_key, partial(_read_records, records))


def _with_shards(table: CaptionTable, config: DataConfig, shards: list[Shard]) -> ShardSet:
    """The shards with what was rejected of the table. Raises if that is too much."""
    if not table.records:
        last = table.problems[-1]
        cause = f"{table.file}: no usable image. {last.where}: {last.cause}."
        raise TooManyRejects(cause, table.problems)
    found = ShardSet(shards, table.problems, table.warnings, table.read_stats())
    return _within_reject_limit(found, table, config)


def _within_reject_limit(found: ShardSet, table: CaptionTable, config: DataConfig) -> ShardSet:
    if found.read_stats:
        found.read_stats.check_limit(table.file, found.problems, config.max_rejected)
    return found


def _read_records(records: list[Record]) -> Iterator[Sample]:
    def read(record: Record) -> Sample:
        return Sample(sample_key(record.entry), record.entry, _image_of(record).read_bytes())

    for start in range(0, len(records), READS_AT_ONCE):
        yield from thread_map(read, records[start : start + READS_AT_ONCE])


def _image_of(record: Record) -> ImageFile:
    assert record.image, "an opened table keeps only the records whose image was found"
    return record.image


# Folders of shards, with final splits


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
            if found := intact_shards(out):
                return _within_reject_limit(found, table, config)
        with tempfile.TemporaryFile() as spool:
            pieces = _final_pieces(table, config, spool)
            report = _with_shards(table, config, [])
            _clear(out)  # Only now that the checks have passed.
            written = write_folder(key, pieces, report, out)
    (out / UNFINISHED).remove()
    return written


def write_folder(
    key: str, pieces: list[Piece], report: ShardSet, out: Location, cluster: Cluster | None = None
) -> ShardSet:
    """Write the shards, and the manifest last. `report` has the rest of the manifest."""
    written = replace(report, shards=list(write_pieces(numbered(out, pieces), cluster)))
    if written.problems:
        write_rejects(out / REJECTS_FILE, written.problems)
    shard_set.write_manifest(out, written, source=key)
    return written


def _final_pieces(
    table: CaptionTable, config: DataConfig, spool: IO[bytes], legacy: bool = False
) -> list[Piece]:
    """`spool` takes the images from inside Parquet files, until the pieces have been read."""
    finder = None if legacy else DuplicateFinder[Entry]()
    digests = check_images(table, list(table.records.values()), spool, finder)
    copies = finder.groups() if finder else []
    split_records(table, config, copies)
    if copies:
        say(f"data: {count_groups(copies)}")
    return [_piece(records, digests) for records in _cut(table, config, legacy)]


def _legacy_shards(table: CaptionTable, store: ShardStore, config: DataConfig) -> ShardSet:
    """A run under the first keys has a folder in the cache, keyed by all the files' times."""
    assert store.resumed
    if all(record.entry.split == DRAFT for record in table.records.values()):
        config = config.model_copy(update={"val": None, "test": None})  # None is taken from them.
    key = _table_key(table, config)
    if found := intact_shards(store.folder / key):
        return _within_reject_limit(found, table, config)
    with tempfile.TemporaryFile() as spool, tempfile.TemporaryDirectory() as trial:
        pieces = _final_pieces(table, config, spool, legacy=True)
        if not (recorded := {x.sha256: x for x in store.resumed.intact_shards()}):
            report = _with_shards(table, config, [])
            return store.legacy_folder(key, partial(write_folder, key, pieces, report))
        # The files may only have been touched. Then they give the same bytes again.
        shards = []
        for piece in pieces:
            again = write_shard(Location.of(trial) / "shard.tar", piece.split, piece.read())
            if again.sha256 not in recorded:
                raise store.resumed.other_data()
            shards.append(recorded[again.sha256])
    return _with_shards(table, config, shards)


def _table_key(table: CaptionTable, config: DataConfig) -> str:
    problems = list(map(vars, table.problems))
    key = fingerprint(MANIFEST_VERSION, config.model_dump(include=KEY_SETTINGS), problems)
    records = iter(table.records.values())
    while batch := list(itertools.islice(records, _STAMPS_AT_ONCE)):
        stamps = thread_map(lambda record: _image_of(record).stamp(), batch)
        for record, stamp in zip(batch, stamps, strict=True):
            key = fingerprint(key, vars(record.entry), *stamp)
    return key


def _clear(out: Location) -> None:
    (out / UNFINISHED).write_bytes(b"")
    (out / MANIFEST).remove()
    (out / REJECTS_FILE).remove()
    for file in out.files():
        if _SHARD_NAME.fullmatch(file.relative_to(out)):
            file.remove()
