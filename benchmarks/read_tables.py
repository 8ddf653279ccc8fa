"""How reading scales: CPU time for 100,000 generated captions against 10,000, in each format.

It also times raycap's tar reader against tarfile. The images are empty files, which are found and
not opened.
"""

import csv
import gc
import io
import json
import tarfile
import tempfile
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from raycap.config import DataConfig
from raycap.data.readers import open_source
from raycap.data.shards.members import max_member_size
from raycap.data.shards.tars import read_members
from raycap.storage import Location

SIZES = (10_000, 100_000)
FILES = ("table.csv", "table.jsonl", "table.parquet", "coco.json", "token.txt")
SAMPLES = 10_000


def seconds(work: Callable[[], object]) -> float:
    """The least of three."""
    times = []
    for _ in range(3):
        gc.collect()
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times)


def write_tables(folder: Path, captions: int) -> None:
    """Five captions an image, in rows that are far apart."""
    names = [f"{number}.jpg" for number in range(captions // 5)]
    (folder / "images").mkdir(parents=True)
    for name in names:
        (folder / "images" / name).touch()
    pairs = [(name, f"A dog, number {n}, runs on the grass.") for n, name in enumerate(names * 5)]
    rows = [{"image": name, "caption": text} for name, text in pairs]
    with (folder / "table.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("image", "caption"), *pairs])
    (folder / "table.jsonl").write_text("\n".join(map(json.dumps, rows)))
    pq.write_table(pa.Table.from_pylist(rows), folder / "table.parquet")
    (folder / "token.txt").write_text("\n".join(f"{name}#0\t{text}" for name, text in pairs))
    coco = {
        "images": [{"id": name, "file_name": name} for name in names],
        "annotations": [{"image_id": name, "caption": text} for name, text in pairs],
    }
    (folder / "coco.json").write_text(json.dumps(coco))


def write_tar(path: Path) -> None:
    """With a pax header for each member, as img2dataset's have."""
    with tarfile.open(path, "w") as archive:
        for number in range(SAMPLES):
            for extension, size in (("jpg", 15_000), ("json", 500), ("txt", 60)):
                info = tarfile.TarInfo(f"{number:09}.{extension}")
                info.size, info.mtime = size, 0.5
                archive.addfile(info, io.BytesIO(bytes(size)))


def read_with_tarfile(path: Path) -> None:
    with tarfile.open(path, "r|", bufsize=1 << 16) as archive:
        deque((file.read() for file in map(archive.extractfile, archive) if file), maxlen=0)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(scratch, str(size)) for size in SIZES]
        for folder, size in zip(folders, SIZES, strict=True):
            write_tables(folder, size)
        for name in FILES:
            reads = (partial(open_source, str(folder / name), DataConfig()) for folder in folders)
            small, large = map(seconds, reads)
            print(f"{name:14} {small:.2f} s  {large:.2f} s  ratio {large / small:.1f}", flush=True)
        write_tar(tar := Path(scratch, "shard.tar"))
        ours = seconds(
            lambda: deque(read_members(Location.of(tar), None, max_member_size), maxlen=0)
        )
        theirs = seconds(partial(read_with_tarfile, tar))
        print(f"{SAMPLES:,} samples: raycap {ours:.2f} s, tarfile {theirs:.2f} s")


if __name__ == "__main__":
    main()
