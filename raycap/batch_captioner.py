"""Captioning in Ray Data's actors: a Dataset's rows, or whole shards into a file each."""

import json
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import ray

from raycap.captioner import BATCH_SIZE, CaptionJob, ModelLike, load_engine
from raycap.config.decoding import DecodeConfig, Setting
from raycap.data.authors import Stamp
from raycap.data.dataset_rows import image_of
from raycap.data.samples import BadSample, Problem, Sample
from raycap.data.shards import DamagedShard, Shard, check_size, read_shard
from raycap.errors import RaycapError
from raycap.models.devices import setup_device
from raycap.models.out_of_memory import DeviceOutOfMemory
from raycap.progress import say
from raycap.runtime import Pool
from raycap.runtime.streaming import image_decoders
from raycap.storage import Location

Row = dict[str, Any]
_GPU_BATCH_SIZE = 128
_CAPTION_COLUMNS = {
    "caption": pa.string(),
    "skeleton": pa.list_(pa.string()),
    "attributes": pa.list_(pa.list_(pa.string())),
    "confidence": pa.float64(),
    "calibrated": pa.bool_(),
    "keywords": pa.list_(pa.string()),
    "error": pa.string(),
}
_FILE_SCHEMA = pa.schema(
    dict.fromkeys(("shard", "key", "image"), pa.string())
    | _CAPTION_COLUMNS
    | {"stamp": pa.string()}
)


def _row(job: CaptionJob) -> Row:
    """The caption's columns, or `error` where the image is at fault."""
    if isinstance(job.error, DeviceOutOfMemory):
        raise job.error
    if isinstance(job.error, BadSample | RaycapError):
        return {"error": str(job.error).rstrip(".")}
    return job.best()


class BatchCaptioner:
    """Adds `caption` to rows with an `image`.

        dataset.map_batches(raycap.BatchCaptioner, fn_constructor_args=[MODEL])

    The models and `settings` are as for `Captioner`. An actor uses the GPU that Ray gave it, or
    else its CPUs. An unusable image gets a null caption and a warning. With `details`, there is no
    warning, and rows also get `skeleton`, `attributes`, `confidence`, `calibrated`, `keywords` and
    `error`. A column that has one of these names already is kept, as in `original_caption`.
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
        images = [image_of(cell) for cell in cells]
        rows = [_row(job) for job in self._engine.caption_all(images, self._settings)]
        errors = [row["error"] for row in rows if "error" in row]
        if errors and not self._details:
            say(f"Warning: {len(errors)} of {len(rows)} images have no caption: {errors[0]}.")
        added = {
            name: pa.array([row.get(name) for row in rows], _CAPTION_COLUMNS[name])
            for name in (_CAPTION_COLUMNS if self._details else ["caption"])
        }
        kept = {_unused_name(x, present) if x in added else x: batch[x] for x in present}
        if is_arrow:
            return pa.table(kept | added)
        arrays = {name: np.fromiter(column.to_pylist(), object) for name, column in added.items()}
        if hasattr(batch, "assign"):
            return batch.assign(**{x: kept[x] for x in kept if x not in present}, **arrays)
        return {name: _with_lists(column) for name, column in kept.items()} | arrays


def _unused_name(name: str, present: list[str]) -> str:
    while name in present:
        name = f"original_{name}"
    return name


def _with_lists(column: Any) -> Any:
    """Ray gives lists of texts as arrays of objects, and would pickle those if it got them back."""
    if not any(isinstance(cell, np.ndarray) and cell.dtype == object for cell in column):
        return column
    cells = (cell.tolist() if isinstance(cell, np.ndarray) else cell for cell in column)
    return np.fromiter(cells, object, len(column))


class ShardCaptioner:
    """Writes a shard's captions to a Parquet or JSON Lines file, unless that file exists."""

    def __init__(self, model: str, settings: DecodeConfig, pool: Pool) -> None:
        self._engine = load_engine([model], str(setup_device(pool.gpus > 0, pool.threads)))
        self._settings = settings
        [self._encoder] = self._engine.encoders
        self._decoders = image_decoders(pool, self._encoder.config.size)
        self._batch_size = _GPU_BATCH_SIZE if pool.gpus else BATCH_SIZE
        self._device_in_use = threading.Lock()

    def __call__(self, shard_and_file: tuple[Shard, Location]) -> dict[str, int] | Problem:
        """Counts the captioned and the failed images. A damaged shard gets no file."""
        shard, file = shard_and_file
        blank = dict.fromkeys(_FILE_SCHEMA.names) | {"shard": shard.location.uri}
        try:
            found = _read(file) if file.is_file() else list(self._rows(shard))
        except DamagedShard as error:
            return Problem(shard.location.uri, error.cause)
        # A stored file may lack some columns. It gets them as nulls, since readers of
        # a Parquet folder take its columns from one file.
        rows = [blank | row for row in found]
        if rows != found or not file.is_file():
            _write(file, rows)
        failed = sum(row["error"] is not None for row in rows)
        return {"captioned": len(rows) - failed, "failed": failed}

    def _rows(self, shard: Shard) -> Iterator[Row]:
        check_size(shard)
        files = (_begun_row(item, shard) for item in read_shard(shard, need_captions=False))
        for batch in self._decoders.batches(self._encoder.transform, files, self._batch_size):
            jobs = [self._job(pixels) for _, pixels in batch]
            with self._device_in_use:
                self._engine.run(jobs)
            # A cause that the shard's reader gave comes before the decoder's.
            yield from (
                _stamped(_row(job)) | row for (row, _), job in zip(batch, jobs, strict=True)
            )

    def _job(self, pixels: np.ndarray | BadSample) -> CaptionJob:
        if isinstance(pixels, BadSample):
            return CaptionJob(self._settings, error=pixels)
        return CaptionJob(self._settings, pixels={self._encoder: pixels})


def _stamped(row: Row) -> Row:
    """The file's name and its folder's record already stand for the images and the model."""
    return (
        row | {"stamp": str(Stamp.of(row["caption"], row["keywords"]))} if "caption" in row else row
    )


def _begun_row(item: Sample | Problem, shard: Shard) -> tuple[Row, bytes]:
    """The columns that are known before captioning, and the image file, which a Problem lacks."""
    if isinstance(item, Sample):
        return {"key": item.key, "image": item.entry.file_name}, item.image
    return {"key": item.where.removeprefix(f"{shard.location}: "), "error": item.cause}, b""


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
