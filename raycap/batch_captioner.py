"""Captioning in Ray Data's actors: a Dataset's rows, or whole shards into a file each."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import ray

from raycap.captioner import BATCH_SIZE, CaptionJob, ModelLike, load_engine
from raycap.config.decoding import DecodeConfig, Setting
from raycap.data.batching import sample_batches
from raycap.data.dataset_rows import image_of
from raycap.data.samples import BadSample, Problem, Sample
from raycap.data.shards import DamagedShard, Shard, check_size, read_shard
from raycap.errors import RaycapError
from raycap.models.devices import setup_device
from raycap.progress import say
from raycap.storage import Location

Row = dict[str, Any]
_CAPTION_COLUMNS = {
    "caption": pa.string(),
    "skeleton": pa.list_(pa.string()),
    "attributes": pa.list_(pa.list_(pa.string())),
    "confidence": pa.float64(),
    "calibrated": pa.bool_(),
    "keywords": pa.list_(pa.string()),
    "error": pa.string(),
}
_FILE_SCHEMA = pa.schema(dict.fromkeys(("shard", "key", "image"), pa.string()) | _CAPTION_COLUMNS)


def _row(job: CaptionJob) -> Row:
    """The caption's columns, or `error` where the image is at fault."""
    if isinstance(job.error, BadSample | RaycapError):
        return {"error": str(job.error).rstrip(".")}
    return job.best()


class BatchCaptioner:
    """Adds `caption` to rows with an `image`.

        dataset.map_batches(raycap.BatchCaptioner, fn_constructor_args=[MODEL])

    The models and `settings` are as for `Captioner`. An actor uses the GPU that Ray gave it, or
    else its CPUs. An unusable image gets a null caption and a warning. With `details`, there is no
    warning, and rows also get `skeleton`, `attributes`, `confidence`, `calibrated`, `keywords` and
    `error`.
    """

    def __init__(
        self,
        model: ModelLike,
        *others: ModelLike,
        device: str | None = None,
        image_column: str = "image",
        details: bool = False,
        **settings: Setting,
    ) -> None:
        is_actor = ray.is_initialized() and ray.get_runtime_context().get_actor_id()
        if is_actor and not device and not ray.get_gpu_ids():
            device = "cpu"  # Ray does not hide the node's GPUs from an actor that asked for none.
        self._engine = load_engine([model, *others], device)
        self._settings = self._engine.settings(**settings)
        self._column = image_column
        self._details = details

    def __call__(self, batch: Any) -> Any:
        """`batch` is in any of Ray's formats: a dict of arrays, a DataFrame or an Arrow table."""
        is_arrow = isinstance(batch, pa.Table)
        present = batch.column_names if is_arrow else list(batch)
        if self._column not in present:
            raise RaycapError(
                f"BatchCaptioner: the rows have no '{self._column}', only {', '.join(present)}. "
                "Name their column with image_column."
            )
        cells = batch[self._column].to_pylist() if is_arrow else batch[self._column]
        rows = [_row(job) for job in self._engine.caption_all(map(image_of, cells), self._settings)]
        errors = [row["error"] for row in rows if "error" in row]
        if errors and not self._details:
            say(f"Warning: {len(errors)} of {len(rows)} images have no caption: {errors[0]}.")
        added = {
            name: pa.array([row.get(name) for row in rows], _CAPTION_COLUMNS[name])
            for name in (_CAPTION_COLUMNS if self._details else ["caption"])
        }
        if is_arrow:
            return pa.table({name: batch[name] for name in present} | added)
        arrays = {name: np.fromiter(column.to_pylist(), object) for name, column in added.items()}
        if hasattr(batch, "assign"):
            return batch.assign(**arrays)
        return {name: _with_lists(column) for name, column in batch.items()} | arrays


def _with_lists(column: Any) -> Any:
    """Ray gives lists of texts as arrays of objects, and would pickle those if it got them back."""
    if not any(isinstance(cell, np.ndarray) and cell.dtype == object for cell in column):
        return column
    cells = (cell.tolist() if isinstance(cell, np.ndarray) else cell for cell in column)
    return np.fromiter(cells, object, len(column))


class ShardCaptioner:
    """Writes a shard's captions to a Parquet or JSON Lines file, unless that file exists."""

    def __init__(self, model: str, settings: DecodeConfig, gpu: bool, threads: int) -> None:
        self._engine = load_engine([model], str(setup_device(gpu, threads)))
        self._settings = settings

    def __call__(self, shard_and_file: tuple[Shard, Location]) -> dict[str, int] | Problem:
        """Counts the captioned and the failed images. A damaged shard gets no file."""
        shard, file = shard_and_file
        blank = dict.fromkeys(_FILE_SCHEMA.names) | {"shard": shard.location.uri}
        try:
            found = _read(file) if file.is_file() else list(self._rows(shard))
        except DamagedShard as error:
            return Problem(shard.location.uri, error.cause)
        # A stored file may lack confidence and keywords. It gets them as nulls, since readers of
        # a Parquet folder take its columns from one file.
        rows = [blank | row for row in found]
        if rows != found or not file.is_file():
            _write(file, rows)
        failed = sum(row["error"] is not None for row in rows)
        return {"captioned": len(rows) - failed, "failed": failed}

    def _rows(self, shard: Shard) -> Iterator[Row]:
        check_size(shard)
        for batch in sample_batches(read_shard(shard, need_captions=False), BATCH_SIZE):
            images = [item.image for item in batch if isinstance(item, Sample)]
            jobs = self._engine.caption_all(images, self._settings)
            for item in batch:
                if isinstance(item, Sample):
                    yield {"key": item.key, "image": item.entry.file_name} | _row(next(jobs))
                else:
                    key = item.where.removeprefix(f"{shard.location}: ")
                    yield {"key": key, "error": item.cause}


def _write(file: Location, rows: list[Row]) -> None:
    with file.writing() as stream:
        if file.name.endswith(".parquet"):
            pq.write_table(pa.Table.from_pylist(rows, _FILE_SCHEMA), stream)
        else:
            stream.writelines(json.dumps(row).encode() + b"\n" for row in rows)


def _read(file: Location) -> list[Row]:
    if file.name.endswith(".parquet"):
        return list(pq.read_table(pa.BufferReader(file.read_bytes())).to_pylist())
    return list(map(json.loads, file.read_bytes().splitlines()))
