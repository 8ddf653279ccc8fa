"""A Ray Dataset becomes shards, which depend on its rows and not on their order or blocks.

Tasks check the rows and spool them into the storage. The driver sorts their hashes, and more tasks
write the shards. It sees no image and no caption, and so needs about 200 bytes a row.
"""

import hashlib
import itertools
import json
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from raycap.config import DataConfig
from raycap.data.batching import bounded_batches
from raycap.data.dataset_rows import Columns
from raycap.data.rejects import ReadStats, TooManyRejects
from raycap.data.samples import SPLITS, BadSample, Entry, Problem, Sample
from raycap.data.shards import Shard, ShardSet, shard_set
from raycap.data.shards.shard import write_shard
from raycap.data.splits import make_rule
from raycap.errors import RaycapError
from raycap.progress import Progress, say
from raycap.runs import RunFolder
from raycap.runtime import Cluster
from raycap.runtime.streaming import over_batches
from raycap.stages.prepare.ingest import ingest_drafts, intact_shards, sample_key, shard_size
from raycap.storage import Location, fingerprint, thread_map
from raycap.storage.lock import cache_lock

NAME = "a Ray Dataset"
_STATED = (None, *SPLITS)
_READS_AT_ONCE = 64
# Hashes, by which the rows are sorted, and then where the row is spooled.
_ROW = np.dtype(
    [(name, "<u8") for name in ("key", "image", "text", "stated", "group")]
    + [(name, "<u8") for name in ("file", "offset", "text_size", "image_size")]
)
_CONTENT = ["key", "image", "text"]


@dataclass
class _Survey:
    rows: np.ndarray
    problems: list[Problem] = field(default_factory=list)


def ingest_dataset(dataset: Any, run: RunFolder, config: DataConfig, cluster: Cluster) -> ShardSet:
    drafts = ingest_drafts(run.cache, config, [])
    cluster.start()
    say("ingest: reading the Dataset")
    run.spool.remove()
    try:
        # A run that resumes most likely has its shards, and then nothing need be written.
        for spool in [None] * run.record.exists() + [run.spool]:
            survey = _survey(dataset, config, spool)
            account = _checked_account(survey, config)
            out = run.cache / "shards" / (key := _fingerprint(survey.rows, config))
            with cache_lock(run.cache, f"shards-{key}", "the same shards"):
                if not (found := intact_shards(out)) and spool:
                    found = _write(survey.rows, spool, out, config, cluster)
                    shard_set.write_manifest(out, found, source=key)
            if found:
                return ShardSet(found.shards, survey.problems, account=account).joined(drafts)
        raise AssertionError("the last pass writes the shards")
    finally:
        run.spool.remove()


def _survey(dataset: Any, config: DataConfig, spool: Location | None) -> _Survey:
    parts = list(over_batches(dataset, partial(_check_rows, config, spool), "ingest"))
    rows = np.concatenate([np.empty(0, _ROW), *(part.rows for part in parts)])
    problems = [problem for part in parts for problem in part.problems]
    return _Survey(np.sort(rows, order=_CONTENT), sorted(problems, key=lambda one: one.where))


def _check_rows(config: DataConfig, spool: Location | None, batch: dict[str, Any]) -> _Survey:
    columns, file = Columns.among(list(batch), config), uuid.uuid4().int >> 64
    rows, problems, parts, offset = [], [], [], 0
    for cells in zip(*batch.values(), strict=True):
        row = dict(zip(batch, cells, strict=True))
        try:
            entry, image = columns.sample(row)
            group = entry.split_hash(config.group)
        except BadSample as error:
            problems.append(Problem(columns.name_of(row) or "a row without a key", str(error)))
            continue
        text = json.dumps(vars(entry)).encode()
        hashes = int(sample_key(entry), 16), _hash(image), _hash(text)
        stated = _STATED.index(entry.split)
        rows.append((*hashes, stated, group, file, offset, len(text), len(image)))
        parts += [text, image]
        offset += len(text) + len(image)
    if spool and parts:
        with (spool / str(file)).writing() as stream:
            stream.writelines(parts)
    return _Survey(np.array(rows, _ROW), problems)


def _hash(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8])


def _checked_account(survey: _Survey, config: DataConfig) -> ReadStats:
    used, problems = len(survey.rows), survey.problems
    if not used:
        example = "".join(f" {one.where}: {one.cause}." for one in problems[:1])
        raise TooManyRejects(f"The Dataset has no usable row.{example}", problems)
    account = ReadStats("rows", used + len(problems), used, len(problems))
    account.check_limit("The Dataset", problems, config.max_rejected)
    return account


def _fingerprint(rows: np.ndarray, config: DataConfig) -> str:
    content = [hashlib.sha256(rows[name].tobytes()).hexdigest() for name in _CONTENT]
    settings = config.model_dump(include={"val", "test", "group", "shard_size"})
    return fingerprint(shard_set.MANIFEST_VERSION, NAME, settings, content)


def _write(
    rows: np.ndarray, spool: Location, out: Location, config: DataConfig, cluster: Cluster
) -> ShardSet:
    _, firsts, image_of_row = np.unique(rows["key"], return_index=True, return_inverse=True)
    _refuse_conflicts(rows, rows[firsts][image_of_row], spool)
    splits, size = _splits(rows[firsts], config), shard_size(len(firsts), config)
    jobs = []
    for number, split in enumerate(SPLITS):
        own = rows[splits[image_of_row] == number]
        starts = np.unique(own["key"], return_index=True)[1][size::size]
        pieces = enumerate(np.split(own, starts) if len(own) else [])
        jobs += [(out / f"{split}/{n:06}.tar", split, piece) for n, piece in pieces]
    written = ShardSet([])
    with Progress("ingest", len(firsts), "images") as progress:
        for shard in cluster.tasks("ingest", jobs, partial(_write_shard, spool)):
            written.shards.append(shard)
            progress.advance(shard.samples)
    return written


def _refuse_conflicts(rows: np.ndarray, firsts: np.ndarray, spool: Location) -> None:
    for name, what in {"image": "images", "stated": "splits", "group": "groups"}.items():
        if len(differing := rows[rows[name] != firsts[name]]):
            key = _load(spool, differing[0])[0].file_name
            raise RaycapError(
                f"The Dataset's rows with the key {key!r} have different {what}. "
                "Rows may share a key only as captions of one image. Mend it, or drop that column."
            )


def _splits(images: np.ndarray, config: DataConfig) -> np.ndarray:
    """Each image's position in SPLITS."""
    stated, hashes = [_STATED[n] for n in images["stated"]], images["group"].astype(np.int64)
    rule = make_rule(hashes[[x in (None, "train") for x in stated]], set(stated), config)
    return np.array([*map(SPLITS.index, map(rule.split_of, stated, hashes.tolist()))])


def _write_shard(spool: Location, job: tuple[Location, str, np.ndarray]) -> list[Shard]:
    file, split, rows = job
    return [write_shard(file, split, _samples(spool, rows))]


def _samples(spool: Location, rows: np.ndarray) -> Iterator[Sample]:
    batches = bounded_batches(rows, _READS_AT_ONCE, lambda row: int(row["image_size"]))
    loaded = (one for batch in batches for one in thread_map(partial(_load, spool), batch))
    for _, same in itertools.groupby(loaded, lambda one: one[0].file_name):
        entry, image = next(same)
        for other, _ in same:  # noqa: B031
            entry.captions += other.captions
            entry.paragraphs += other.paragraphs
            entry.tags = list(dict.fromkeys(entry.tags + other.tags))
        yield Sample(sample_key(entry), entry, image)


def _load(spool: Location, row: Any) -> tuple[Entry, bytes]:
    *_, file, offset, text_size, image_size = row.tolist()
    content = (spool / str(file)).read_range(offset, text_size + image_size)
    return Entry(**json.loads(content[:text_size])), content[text_size:]
