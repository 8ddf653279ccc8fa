"""A shard's thumbnails file: by each image's key, what `duplicates.py` compares it by.

It depends on the images alone, so that every encoder and model gets the same splits. It takes
1.5 kB an image, of which indexing reads 24 bytes, and the rest only where the shard has likely
copies. It is one row group, so that either takes few requests.
"""

import contextlib
from collections.abc import Callable, Mapping
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from raycap.data.cache.files import open_parquet
from raycap.data.duplicates import HASH, THUMBNAIL_BYTES, VERSION, hashes_of, thumbnail
from raycap.data.samples import BadSample, Sample
from raycap.data.shards import Shard, read_shard
from raycap.errors import RaycapError
from raycap.storage import Location

T = TypeVar("T")

_SCHEMA = pa.schema(
    {"key": pa.string(), "hash": pa.binary(HASH.itemsize), "thumbnail": pa.binary(THUMBNAIL_BYTES)}
)


def thumbnails_file(cache: Location, features: Location) -> Location:
    """Where the thumbnails are of the shard that has this features file."""
    return cache / "thumbnails" / f"v{VERSION}" / features.name


def with_thumbnail(decode: Callable[[bytes], T], content: bytes, wanted: bool) -> tuple[T, bytes]:
    """For whatever decodes a shard anyway, which saves reading it again."""
    return decode(content), thumbnail(content) if wanted else b""


def write_thumbnails(target: Location, thumbnails: Mapping[str, bytes]) -> None:
    values = list(thumbnails.values())
    hashes = [one.tobytes() for one in hashes_of(values)]
    table = pa.table([list(thumbnails), hashes, values], schema=_SCHEMA)
    with target.writing() as file:
        pq.write_table(table, file, use_dictionary=False, write_statistics=False)


def read_hashes(
    file: Location, keys: pa.Array, shard: Shard | None
) -> tuple[np.ndarray, np.ndarray]:
    """The hashes of those images, and their rows in the file. It is made if it lacks any."""
    found = _look_up(file, keys) if file.exists() else None
    if not found and shard:
        write_thumbnails(file, _thumbnails_of(shard))
        found = _look_up(file, keys)
    if not found:
        raise RaycapError(
            f"{file}: cannot be made, as its shard is gone or has changed since it was prepared. "
            "Repeat the `raycap run` command on the same data, which keeps any model."
        )
    return found


def read_thumbnails(file: Location, rows: np.ndarray) -> bytes:
    table = open_parquet(file, file.open()).read(["thumbnail"], use_threads=False)
    return b"".join(table[0].take(rows).to_pylist())


def _look_up(file: Location, keys: pa.Array) -> tuple[np.ndarray, np.ndarray] | None:
    table = open_parquet(file, file.open()).read(["key", "hash"], use_threads=False)
    rows = pc.index_in(keys, table["key"])
    if rows.null_count:
        return None
    hashes = np.frombuffer(b"".join(table["hash"].to_pylist()), HASH)
    return hashes[rows.to_numpy()], rows.to_numpy()


def _thumbnails_of(shard: Shard) -> dict[str, bytes]:
    found = {}
    for item in read_shard(shard):
        if isinstance(item, Sample):
            with contextlib.suppress(BadSample):  # Which encoding has reported.
                found[item.key] = thumbnail(item.image)
    return found
