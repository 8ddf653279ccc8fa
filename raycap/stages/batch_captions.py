"""`raycap caption-shards`: captioning on Ray Data, with one file of results for each shard."""

import itertools
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, Literal

import pyarrow as pa
import pyarrow.parquet as pq

from raycap.captioner import Captioner
from raycap.config import ResourceConfig
from raycap.data.samples import Problem, Sample
from raycap.data.shards import Shard, read_shard
from raycap.data.shardset import check_size, find_shards
from raycap.errors import RaycapError
from raycap.loading import find_model
from raycap.models.devices import claim_device
from raycap.models.encoder import DESCRIPTION
from raycap.models.folder import ModelFolder
from raycap.progress import Progress, say
from raycap.stages import pools
from raycap.stages.capacity import Pool
from raycap.stages.cluster import Cluster
from raycap.stages.shared_disk import refuse_job_folder
from raycap.stages.streaming import Actors
from raycap.storage import Location, each, fingerprint

Format = Literal["parquet", "jsonl"]
FORMAT_VERSION = 1
# Readers of Parquet folders pass over names that start with an underscore.
_RECORD, _LOG = "_captions.json", "_ray.log"
_BATCH = 64
_SCHEMA = pa.schema(
    {
        "shard": pa.string(),
        "key": pa.string(),
        "image": pa.string(),
        "caption": pa.string(),
        "skeleton": pa.list_(pa.string()),
        "attributes": pa.list_(pa.list_(pa.string())),
        "error": pa.string(),
    }
)


@dataclass(frozen=True)
class Part:
    shard: Shard
    file: Location


def caption_shards(
    model: str,
    shards: str,
    out: str,
    kind: Format,
    settings: dict[str, float | None],
    resources: ResourceConfig,
    address: str | None = None,
) -> dict[str, int]:
    """Caption the shards that have no file yet. Counts captioned and failed images."""
    place, folder = Location.of(out), find_model(model)
    refuse_job_folder(place)
    if not (found := find_shards(shards)):
        raise RaycapError(f"{shards}: holds no shards. For loose images, use `raycap caption`.")
    each(check_size, found.shards)
    decoding = folder.decoding().updated(**settings).model_dump()
    weights = folder.checksum(), (folder.encoder / DESCRIPTION).read_json()["identity"]
    key = fingerprint(weights, decoding, kind, each(Shard.identity, found.shards))
    record = {"format_version": FORMAT_VERSION, "key": key, "decoding": decoding}
    if counts := _claim(place, record):
        return counts
    parts = [Part(shard, place / f"{n:06}.{kind}") for n, shard in enumerate(found.shards)]
    counts = {"captioned": 0, "failed": 0}
    with Cluster(address, place / _LOG, resources) as cluster:
        pool = pools.captioners(cluster.start(), resources, len(parts))
        cluster.require_shared(folder.weights, found.shards[0].location)
        say(f"caption: {len(parts):,} shards on {pool}")
        step = Actors(partial(CaptionShard, folder, decoding, pool), pool)
        with Progress("caption", len(parts), "shards") as progress:
            for errors in cluster.actors("caption", parts, step):
                counts = {name: count + errors[name] for name, count in counts.items()}
                progress.advance()
    (place / _RECORD).write_json(record | {"counts": counts})
    return counts


def _claim(place: Location, record: dict[str, Any]) -> dict[str, int] | None:
    """The counts, if this very work was finished before."""
    if (place / _RECORD).is_file():
        before = (place / _RECORD).read_versioned(FORMAT_VERSION)
        if before["key"] != record["key"]:
            raise RaycapError(
                f"{place}: holds captions by another model, or of other shards or settings. "
                "Choose another --out."
            )
        return before.get("counts")
    if place.is_file() or place.children():
        raise RaycapError(f"{place}: is not empty. Choose another --out.")
    (place / _RECORD).write_json(record)
    return None


class CaptionShard:
    def __init__(self, model: ModelFolder, decoding: dict[str, float], pool: Pool) -> None:
        device = claim_device(pool.gpus > 0, pool.threads)
        self.captioner = Captioner.load(model.place.uri, device=str(device))
        self.decoding = decoding

    def __call__(self, part: Part) -> dict[str, int]:
        if part.file.is_file():
            rows = _read(part.file)
        else:
            blank = dict.fromkeys(_SCHEMA.names) | {"shard": part.shard.location.uri}
            _write(part.file, rows := [blank | row for row in self._rows(part.shard)])
        failed = sum(row["error"] is not None for row in rows)
        return {"captioned": len(rows) - failed, "failed": failed}

    def _rows(self, shard: Shard) -> Iterator[dict[str, Any]]:
        items = read_shard(shard, need_captions=False)
        while batch := list(itertools.islice(items, _BATCH)):
            results = iter(self._caption([item for item in batch if isinstance(item, Sample)]))
            for item in batch:
                if isinstance(item, Problem):
                    key = item.where.removeprefix(f"{shard.location}: ")
                    yield {"key": key, "error": item.cause}
                else:
                    yield {"key": item.key, "image": item.entry.file_name} | next(results)

    def _caption(self, samples: list[Sample]) -> list[dict[str, Any]]:
        images = [sample.image for sample in samples]
        try:
            return list(map(asdict, self.captioner.caption(images, **self.decoding)))
        except RaycapError as error:
            if len(samples) == 1:
                return [{"error": str(error).removeprefix("images[0]: ").rstrip(".")}]
        # One bad image costs the others nothing.
        return [row for sample in samples for row in self._caption([sample])]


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
