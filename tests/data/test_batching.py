import gzip
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest

from raycap.cli.inspect import inspect_dataset
from raycap.config import DataConfig
from raycap.data import batching
from raycap.data.batching import bounded_batches
from raycap.data.cache import CachedSample
from raycap.data.loader import PixelLoader
from raycap.data.shards import Shard, read_shard
from raycap.storage import Location
from tests.datasets import image_bytes, write_tar


def test_a_batch_ends_at_its_count_or_its_bytes(monkeypatch):
    monkeypatch.setattr(batching, "MAX_BATCH_BYTES", 10)
    sizes = [1, 1, 1, 6, 6, 99, 0]
    assert list(bounded_batches(sizes, 3, int)) == [[1, 1, 1], [6, 6], [99], [0]]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_live_phase_holds_few_image_files_at_once(tmp_path, monkeypatch, pack):
    monkeypatch.setattr(batching, "MAX_BATCH_BYTES", size := 1 << 18)
    files = [{f"{n}.png": bytes([n]) * size, f"{n}.txt": b"a dog"} for n in range(64)]
    tar = write_tar(tmp_path / "a.tar", [member for sample in files for member in sample.items()])
    tar.write_bytes(pack(tar.read_bytes()))
    shard = Shard(Location.of(tar))
    rows = [CachedSample(one.key, one.entry, [], one.extent) for one in read_shard(shard)]
    block = SimpleNamespace(files=SimpleNamespace(captions=tar), read_parsed=lambda: rows)
    loader = PixelLoader({tar: shard}, lambda content, random: np.array(content[0]))
    order = list(range(63, -1, -1))
    tracemalloc.start()
    read, (_, peak) = loader.read(block, order), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert read.features.tolist() == order and peak < 32 * size


def test_inspect_holds_few_image_files_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr(batching, "MAX_BATCH_BYTES", size := 1 << 19)
    files = [{f"{n}.png": image_bytes().ljust(size), f"{n}.txt": b"a dog"} for n in range(64)]
    write_tar(tmp_path / "a.tar", [member for sample in files for member in sample.items()])
    tracemalloc.start()
    found = inspect_dataset(str(tmp_path), DataConfig())
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(found.entries) == 64 and peak < 32 * size
