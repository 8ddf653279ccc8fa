"""The last step of `prepare`: find the copies, decide the splits and count words, for the index.

Tasks read the shards' cached files, and the driver holds only hashes of the images. Thumbnails
and word counts are cached for each shard, so a new shard repeats neither for the others.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from raycap.data.cache import Block, ShardFiles
from raycap.data.cache.counting import ShardRows, WordCounts, count_words, read_rows, sum_words
from raycap.data.cache.files import ShardReader
from raycap.data.cache.index import (
    Compaction,
    DatasetIndex,
    count_splits,
    joined,
    plan_compaction,
)
from raycap.data.cache.thumbnails import read_hashes, read_thumbnails, thumbnails_file
from raycap.data.duplicates import find_pictures
from raycap.data.samples import DROPPED
from raycap.data.shards import Shard
from raycap.data.splits import (
    LETTERS,
    CopyCounts,
    SplitRule,
    among,
    count_copies,
    decide_splits,
    make_rule,
    names_in,
)
from raycap.errors import RaycapError
from raycap.migrations import read_stored, write_stored
from raycap.models.vision.encoder import EncoderDescription
from raycap.progress import Progress
from raycap.runtime import Cluster
from raycap.stages.prepare.actors import ShardJob
from raycap.stages.prepare.plan import PreparePlan
from raycap.storage import Location, fingerprint, thread_map
from raycap.storage.lock import fill_missing

_COUNTS_VERSION = 1
# Most shards take less time than starting a task does. A task reads its shards at the same time,
# as each takes a dozen small requests.
_MOST_SHARDS_A_TASK, _FEWEST_TASKS = 16, 16


@dataclass(frozen=True)
class ImageHashes:
    """Those of one shard's images, in the order of their features."""

    file: Location  # The shard's thumbnails.
    hashes: np.ndarray
    rows: np.ndarray  # Where each image is in that file.


def write_index(work: PreparePlan, cluster: Cluster) -> DatasetIndex:
    survey = partial(_survey, work.data.group)
    surveyed = _for_each(cluster, "splits", survey, work.jobs)
    shards = [rows for rows, _ in surveyed]
    problems = [
        replace(problem, where=f"{job.shard.location}: {problem.where}")
        for job, rows in zip(work.jobs, shards, strict=True)
        for problem in rows.problems
    ]
    stated = np.concatenate([rows.stated for rows in shards])
    hashes = np.concatenate([rows.hashes for rows in shards])
    rule, copies = SplitRule(), CopyCounts()
    if work.legacy:
        rule = make_rule(hashes[among(stated, None, "train")], names_in(stated), work.data)
        splits = rule.apply(stated, hashes)
    else:
        pictures = _pictures([images for _, images in surveyed if images], cluster)
        splits = decide_splits(stated, hashes, pictures, work.data)
        copies = count_copies(splits, pictures)
    pieces = np.split(splits, np.cumsum([len(rows.stated) for rows in shards])[:-1])
    letters = list(map(ShardRows.by_block, shards, pieces))
    if not any(block for shard in count_splits(letters) for block in shard):
        example = f" {problems[0].where}: {problems[0].cause}." if problems else ""
        raise RaycapError(f"{work.jobs[0].shard.location.parent}: no usable sample.{example}")
    uncounted = DatasetIndex(
        key=work.key,
        shards=[job.files for job in work.jobs],
        counts=[],
        rule=rule,
        group=work.data.group,
        encoder=work.encoder,
        shape=EncoderDescription.read(work.encoder).shape,
        word_counts={},
        problems=problems,
        other_level=sum(rows.other_level for rows in shards),
        copies=copies,
    )
    return _count_and_save(uncounted, letters, work.cache, cluster)


def write_filtered_index(whole: DatasetIndex, kept: PreparePlan, cluster: Cluster) -> DatasetIndex:
    """The index of `whole` with other captions files. Images keep their splits, or are dropped."""
    files = [job.files for job in kept.jobs]
    shards = _for_each(cluster, "splits", lambda x: read_rows(ShardReader(x), None)[0], files)
    letters = [
        rows.by_block(np.where(among(rows.stated, DROPPED), LETTERS[DROPPED], joined(before)))
        for rows, before in zip(shards, whole.all_letters(), strict=True)
    ]
    return _count_and_save(replace(whole, key=kept.key, shards=files), letters, kept.cache, cluster)


def pictures_of(
    shards: list[tuple[ShardFiles, Shard | None]], cache: Location, cluster: Cluster
) -> np.ndarray:
    """For each image of these prepared shards a number, which it shares with its copies."""

    def hashes(item: tuple[ShardFiles, Shard | None]) -> ImageHashes:
        files, shard = item
        _, keys = read_rows(ShardReader(files), None)
        file = thumbnails_file(cache, files.features)
        return ImageHashes(file, *read_hashes(file, keys, shard))

    return _pictures(_for_each(cluster, "hashes", hashes, shards), cluster)


def _pictures(shards: list[ImageHashes], cluster: Cluster) -> np.ndarray:
    starts = np.cumsum([0, *(len(shard.rows) for shard in shards)])

    def read(images: np.ndarray) -> Iterator[bytes]:
        pieces = np.split(images, np.searchsorted(images, starts[1:-1]))
        wanted = [
            (shard.file, shard.rows[some - start])
            for shard, start, some in zip(shards, starts, pieces, strict=False)
            if len(some)
        ]
        return _in_tasks(cluster, "copies", _read_thumbnails, wanted)

    return find_pictures(np.concatenate([shard.hashes for shard in shards]), read)


def held_out(index: DatasetIndex, split: str, cluster: Cluster) -> list[Block]:
    """The validation or test images, in a form that is quick to read again."""
    planned = {one.files.features: one for one in plan_compaction(index, split)}
    if not planned:
        return index.blocks(split)

    def write(missing: set[Location]) -> None:
        list(cluster.map(f"gather-{split}", Compaction.write, [planned[file] for file in missing]))

    folder = next(iter(planned)).parent
    fill_missing(folder, split, f"the same {split} images", planned, write)
    return [one.block for one in planned.values()]


def _survey(group: str | None, job: ShardJob) -> tuple[ShardRows, ImageHashes | None]:
    rows, keys = read_rows(ShardReader(job.files), group)
    if not job.thumbnails:
        return rows, None
    return rows, ImageHashes(job.thumbnails, *read_hashes(job.thumbnails, keys, job.shard))


def _read_thumbnails(wanted: Sequence[tuple[Location, np.ndarray]]) -> bytes:
    return b"".join(itertools.starmap(read_thumbnails, wanted))


def _count_and_save(
    index: DatasetIndex, letters: list[list[str]], cache: Location, cluster: Cluster
) -> DatasetIndex:
    def count(some: Sequence[tuple[ShardFiles, list[str]]]) -> WordCounts:
        return sum_words(thread_map(lambda shard: _cached_words(cache, *shard), some))

    shards = list(zip(index.shards, letters, strict=True))
    totals = sum_words(_in_tasks(cluster, "index", count, shards))
    words = {kind: dict(total) for kind, total in totals.items()}
    counted = replace(index, letters=letters, counts=count_splits(letters), word_counts=words)
    counted.save(cache)
    return counted


def _cached_words(cache: Location, files: ShardFiles, letters: list[str]) -> WordCounts:
    is_trained = among(joined(letters), "train").tobytes().hex()
    key = fingerprint([file.relative_to(cache) for file in vars(files).values()], is_trained)
    name = files.captions.name.removesuffix(".parquet")
    file = cache / "counts" / f"v{_COUNTS_VERSION}" / f"{name}.{key}.json"
    with contextlib.suppress(RaycapError):  # It is missing, or damaged.
        return read_stored(file)
    words = count_words(ShardReader(files), joined(letters))
    write_stored(file, words, indent=None)
    return words


def _for_each(
    cluster: Cluster, name: str, work: Callable[[Any], Any], items: Sequence[Any]
) -> list[Any]:
    results = _in_tasks(cluster, name, partial(thread_map, work), items)
    return list(itertools.chain.from_iterable(results))


def _in_tasks(
    cluster: Cluster, name: str, work: Callable[[Sequence[Any]], Any], items: Sequence[Any]
) -> Iterator[Any]:
    """The result of `work` for each run of a few items, in order."""
    size = min(len(items) // _FEWEST_TASKS + 1, _MOST_SHARDS_A_TASK)
    runs = [items[start : start + size] for start in range(0, len(items), size)]
    with Progress(name, len(items), "shards") as progress:
        for some, result in zip(runs, cluster.tasks(name, runs, lambda x: [work(x)]), strict=True):
            progress.advance(len(some))
            yield result
