"""`raycap caption-shards`: captioning on Ray Data, with one file of results for each shard."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, Self

import pyarrow as pa
import pyarrow.parquet as pq

from raycap.batch_captioner import COLUMNS, BatchCaptioner
from raycap.config import DecodeConfig, ResourceConfig
from raycap.config.decoding import CONSTRAINTS, Setting
from raycap.data.batching import sample_batches
from raycap.data.samples import Problem, Sample
from raycap.data.shards import DamagedShard, Shard, check_size, find_shards, read_shard
from raycap.errors import RaycapError
from raycap.models.devices import setup_device
from raycap.models.folder import ModelFolder
from raycap.models.loading import find_model, is_downloaded
from raycap.models.vision.encoder import DESCRIPTION, worker_memory
from raycap.progress import Progress, say
from raycap.runtime import ActorStep, Cluster, Pool, refuse_job_folder
from raycap.storage import Location, fingerprint, thread_map

Format = Literal["parquet", "jsonl"]
FORMAT_VERSION = 1
# Readers of Parquet folders pass over names that start with an underscore.
_RECORD, _LOG, _MODEL = "_captions.json", "_ray.log", "_model"
_BATCH = 64
_SCHEMA = pa.schema(dict.fromkeys(("shard", "key", "image"), pa.string()) | COLUMNS)


@dataclass(frozen=True)
class OutputPart:
    shard: Shard
    file: Location

    @classmethod
    def of(cls, folder: Location, kind: Format, shard: Shard) -> Self:
        """Named after the shard's place and then its content, so that a change is noticed."""
        place, stem = shard.location, shard.location.name.partition(".")[0].lstrip("_")[:80]
        marks = f"{fingerprint(place.uri)[:8]}-{shard.identity()[:8]}"
        return cls(shard, folder / f"{stem}-{marks}.{kind}")


def caption_shards(
    model: str,
    shards: str,
    out: str,
    kind: Format,
    settings: dict[str, Setting],
    resources: ResourceConfig,
    address: str | None = None,
) -> dict[str, int]:
    """Caption the shards that have no file yet. Counts captioned and failed images."""
    place, folder = Location.of(out), find_model(model)
    refuse_job_folder(place)
    if not (found := find_shards(shards)):
        raise RaycapError(f"{shards}: holds no shards. For loose images, use `raycap caption`.")
    decoding = folder.decoding().updated(**settings).for_key()
    if decoding.keys() & {"prompt", *CONSTRAINTS}:  # Or every image would fail on its own.
        folder.load_model().check_settings(DecodeConfig.model_validate(decoding))
    weights = folder.checksum(), (folder.encoder / DESCRIPTION).read_json()["identity"]
    record = _claim(place, fingerprint(weights, decoding, kind), decoding)
    parts = thread_map(partial(OutputPart.of, place, kind), found.shards)
    listed = fingerprint([part.file.name for part in parts])
    if record.get("parts") == listed and {part.file for part in parts} <= set(place.children()):
        return dict(record["counts"])
    _remove_outdated(place, parts)
    with Cluster(address, place / _LOG, resources) as cluster:
        cluster.worker_memory = worker_memory(folder.encoder)
        pool = cluster.start().pool(resources.encoders, len(parts), resources.gpu)
        if not cluster.one_node and is_downloaded(model):
            folder = folder.copy_to(place / _MODEL)
        cluster.require_shared(folder.weights, found.shards[0].location)
        say(f"caption: {len(parts):,} shards on {pool}")
        step = ActorStep(partial(CaptionShard, folder, decoding, pool), pool)
        counts = _caption(parts, step, cluster)
    (place / _RECORD).write_json(record | {"parts": listed, "counts": counts})
    return counts


def _claim(place: Location, key: str, decoding: dict[str, float]) -> dict[str, Any]:
    if not (place / _RECORD).is_file():
        if place.is_file() or place.children():
            raise RaycapError(f"{place}: is not empty. Choose another --out.")
        record = {"format_version": FORMAT_VERSION, "key": key, "decoding": decoding}
        (place / _RECORD).write_json(record)
    record = (place / _RECORD).read_versioned(FORMAT_VERSION)
    if record["key"] != key:
        raise RaycapError(
            f"{place}: holds captions by another model, or with other settings. "
            "Choose another --out."
        )
    return record


def _remove_outdated(place: Location, parts: list[OutputPart]) -> None:
    current, others = {part.file.name.rpartition("-")[0]: part.file for part in parts}, 0
    for file in (file for file in place.children() if not file.name.startswith(("_", "."))):
        if (successor := current.get(file.name.rpartition("-")[0])) is None:
            others += 1
        elif successor != file:
            file.remove()
    if others:
        say(f"Warning: {place} also holds {others:,} files of other shards, which stay.")


def _caption(parts: list[OutputPart], step: ActorStep, cluster: Cluster) -> dict[str, int]:
    counts, damaged = {"captioned": 0, "failed": 0}, []
    with Progress("caption", len(parts), "shards") as progress:
        for result in cluster.actors("caption", parts, step):
            if isinstance(result, Problem):
                damaged.append(f"  {result.where}: {result.cause}")
            else:
                counts = {name: count + result[name] for name, count in counts.items()}
            progress.advance()
    if damaged:
        head = f"{len(damaged):,} of {len(parts):,} shards are damaged, and the others are done."
        hint = "Copy these again and repeat the command, which does only them:"
        raise RaycapError("\n".join([f"{head} {hint}", *sorted(damaged)]))
    return counts


class CaptionShard:
    def __init__(self, model: ModelFolder, decoding: dict[str, float], pool: Pool) -> None:
        device = setup_device(pool.gpus > 0, pool.threads)
        settings = DecodeConfig.model_validate(decoding).model_dump()
        uri = model.place.uri
        self.captioner = BatchCaptioner(uri, device=str(device), details=True, **settings)

    def __call__(self, part: OutputPart) -> dict[str, int] | Problem:
        blank = dict.fromkeys(_SCHEMA.names) | {"shard": part.shard.location.uri}
        if part.file.is_file():
            rows = _read(part.file)
            # Readers of a Parquet folder take its columns from one file, so an older one gets all.
            if rows and rows[0].keys() != blank.keys():
                _write(part.file, [blank | row for row in rows])
        else:
            try:
                check_size(part.shard)
                rows = [blank | row for row in self._rows(part.shard)]
            except DamagedShard as error:
                return Problem(part.shard.location.uri, error.cause)
            _write(part.file, rows)
        failed = sum(row["error"] is not None for row in rows)
        return {"captioned": len(rows) - failed, "failed": failed}

    def _rows(self, shard: Shard) -> Iterator[dict[str, Any]]:
        for batch in sample_batches(read_shard(shard, need_captions=False), _BATCH):
            results = iter(self._caption([item for item in batch if isinstance(item, Sample)]))
            for item in batch:
                if isinstance(item, Problem):
                    key = item.where.removeprefix(f"{shard.location}: ")
                    yield {"key": key, "error": item.cause}
                else:
                    yield {"key": item.key, "image": item.entry.file_name} | next(results)

    def _caption(self, samples: list[Sample]) -> list[dict[str, Any]]:
        images = pa.array([sample.image for sample in samples], pa.large_binary())
        return list(self.captioner(pa.table({"image": images})).drop_columns("image").to_pylist())


def _write(file: Location, rows: list[dict[str, Any]]) -> None:
    with file.writing() as stream:
        if file.name.endswith(".parquet"):
            pq.write_table(pa.Table.from_pylist(rows, _SCHEMA), stream)
        else:
            stream.writelines(json.dumps(row).encode() + b"\n" for row in rows)


def _read(file: Location) -> list[dict[str, Any]]:
    if file.name.endswith(".parquet"):
        return list(pq.read_table(pa.BufferReader(file.read_bytes())).to_pylist())
    return list(map(json.loads, file.read_bytes().splitlines()))
