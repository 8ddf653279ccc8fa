"""Ingest a Ray Dataset into the cache. The shards depend on its rows, and not on their order.

Tasks check the rows and spool them into the storage. The driver sorts their hashes, and more tasks
write the shards. It sees no image and no caption, and so needs about 200 bytes a row.
"""

import hashlib
import itertools
import json
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from raycap.config import DataConfig
from raycap.data.batching import bounded_batches
from raycap.data.dataset_rows import Columns
from raycap.data.rejects import ReadStats, TooManyRejects
from raycap.data.samples import DRAFT, SPLITS, BadSample, Entry, Problem, Sample, is_rejection
from raycap.data.shards import Shard, ShardSet
from raycap.data.shards.shard_set import MANIFEST_VERSION
from raycap.data.splits import make_rule
from raycap.errors import RaycapError
from raycap.progress import say
from raycap.runtime import Cluster
from raycap.runtime.streaming import over_batches
from raycap.stages.prepare.ingest import KEY_SETTINGS, READS_AT_ONCE, write_folder
from raycap.stages.prepare.pieces import Piece, cut, sample_key
from raycap.stages.prepare.shard_store import ShardStore, intact_shards
from raycap.storage import Location, fingerprint, thread_map

DATASET_NAME = "a Ray Dataset"
_STATED_SPLITS = (None, *SPLITS, DRAFT)
# What the driver knows of a Dataset's row: hashes to sort it by, and where it is spooled.
_ROW = np.dtype(
    [(name, "<u8") for name in ("key", "image", "text", "stated", "group")]
    + [(name, "<u8") for name in ("file", "offset", "text_size", "image_size")]
)
_CONTENT_HASHES = ["key", "image", "text"]


@dataclass(frozen=True)
class _Survey:
    key: str
    rows: np.ndarray  # Of _ROW, sorted by their content's hashes.
    problems: list[Problem]
    read_stats: ReadStats


def ingest_dataset(
    dataset: Any, store: ShardStore, spool: Location, config: DataConfig, cluster: Cluster
) -> ShardSet:
    cluster.start()
    say("ingest: reading the Dataset")
    spool.remove()
    shards = None
    if store.resumed:  # It most likely has its shards, so spool nothing.
        survey = _survey(dataset, config, spool=None)
        shards = _stored(survey, store, spool, config)
    if not shards:
        try:
            survey = _survey(dataset, config, spool)
            shards = _write(survey, store, spool, config, cluster)
        finally:
            spool.remove()
    return ShardSet(shards, survey.problems, read_stats=survey.read_stats)


def _stored(
    survey: _Survey, store: ShardStore, spool: Location, config: DataConfig
) -> list[Shard] | None:
    """The shards of a run that resumes, or None if the cache has lost any."""
    assert store.resumed
    if store.is_legacy:
        found = intact_shards(store.folder / survey.key)
        if not found and store.resumed.intact_shards():
            raise store.resumed.other_data()
        return found.shards if found else None
    pieces = _pieces(survey.rows, spool, config)
    store.refuse_unless_recorded(pieces)
    shards = list(filter(None, thread_map(lambda piece: store.find(piece.key), pieces)))
    return shards if len(shards) == len(pieces) else None


def _write(
    survey: _Survey, store: ShardStore, spool: Location, config: DataConfig, cluster: Cluster
) -> list[Shard]:
    _check_shared_keys(survey.rows, spool)
    pieces = _pieces(survey.rows, spool, config, store.is_legacy)
    if store.is_legacy:
        write = partial(write_folder, survey.key, pieces, ShardSet([]), cluster=cluster)
        return store.legacy_folder(survey.key, write).shards
    with store.filling(survey.key):
        return store.add(pieces, cluster)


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
    settings = config.model_dump(include=KEY_SETTINGS)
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
        hashes = int(sample_key(entry), 16), _hash(image), _hash(text)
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


def _check_shared_keys(rows: np.ndarray, spool: Location) -> None:
    """Rows with one key are captions of one image, and so must agree on all else."""
    same_key = rows["key"][1:] == rows["key"][:-1]
    for column, what in {"image": "images", "stated": "splits", "group": "groups"}.items():
        differing = rows[1:][same_key & (rows[column][1:] != rows[column][:-1])]
        if len(differing):
            name = _read_row(spool, differing[0])[0].file_name
            raise RaycapError(
                f"The Dataset's rows with the key {name!r} have different {what}. "
                "Rows may share a key only as captions of one image. Mend it, or drop that column."
            )


def _pieces(
    rows: np.ndarray, spool: Location, config: DataConfig, legacy: bool = False
) -> list[Piece]:
    keys, starts, image_of_row = np.unique(rows["key"], return_index=True, return_inverse=True)
    first_rows = rows[starts]
    splits = [_STATED_SPLITS[number] for number in first_rows["stated"]]
    if legacy:
        hashes = first_rows["group"].astype(np.int64)
        rule = make_rule(hashes[[x in (None, "train") for x in splits]], set(splits), config)
        splits = list(map(rule.split_of, splits, hashes.tolist()))
    pieces = []
    for split, images in cut(keys, splits, config, legacy):
        span = slice(*np.searchsorted(image_of_row, [images[0], images[-1] + 1]))
        members = rows[span][np.isin(image_of_row[span], images)]
        key = fingerprint(DATASET_NAME, members[_CONTENT_HASHES].tolist())
        images_key = fingerprint(DATASET_NAME, first_rows[images][["key", "image"]].tolist())
        read = partial(_read_spooled, spool, members)
        pieces.append(Piece(split, len(images), key, images_key, read))
    return pieces


def _read_spooled(spool: Location, rows: np.ndarray) -> Iterator[Sample]:
    batches = bounded_batches(rows, READS_AT_ONCE, lambda row: int(row["image_size"]))
    loaded = (one for batch in batches for one in thread_map(partial(_read_row, spool), batch))
    for _, same_image in itertools.groupby(loaded, lambda one: one[0].file_name):
        entry, image = next(same_image)
        for other, _ in same_image:  # noqa: B031
            entry.captions += other.captions
            entry.paragraphs += other.paragraphs
            entry.tags = list(dict.fromkeys(entry.tags + other.tags))
        yield Sample(sample_key(entry), entry, image)


def _read_row(spool: Location, row: Any) -> tuple[Entry, bytes]:
    *_, file, offset, text_size, image_size = row.tolist()
    content = (spool / str(file)).read_range(offset, text_size + image_size)
    return Entry(**json.loads(content[:text_size])), content[text_size:]
