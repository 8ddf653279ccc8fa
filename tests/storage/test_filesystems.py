"""pyarrow's filesystems as locations, and locations as pyarrow's filesystems."""

import pickle
from types import SimpleNamespace

import pytest
from pyarrow import fs
from ray.train import Checkpoint

from raycap.storage import Location, lock, store
from raycap.storage.location import as_filesystem, location_on


@pytest.fixture
def service(tmp_path, monkeypatch):
    """pyarrow parses the URI, and a folder stands in for the service."""
    disk = fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem())
    parse = SimpleNamespace(from_uri=lambda uri: (disk, fs.FileSystem.from_uri(uri)[1]))
    monkeypatch.setattr(store, "fs", SimpleNamespace(**vars(fs) | {"FileSystem": parse}))


def test_storage_without_conditional_writes_is_locked_too(tmp_path, service, monkeypatch):
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 0.3)
    monkeypatch.setattr(store, "SECONDS_TO_SETTLE", 0.05)
    (tmp_path / "locked").mkdir()
    file = Location.of("gs://locked/.lock")
    with lock.locked(file, pytest.fail), pytest.raises(lock.Busy), lock.locked(file, print):
        pass
    with lock.locked(file, pytest.fail):
        assert file.exists()


def test_of_two_that_write_a_lock_at_once_the_first_gives_way(tmp_path, service, monkeypatch):
    (tmp_path / "raced").mkdir()
    file = Location.of("gs://raced/.lock")
    monkeypatch.setattr(store, "time", SimpleNamespace(sleep=lambda _: file.write_bytes(b"second")))
    assert file.store.compare_and_swap(file.path, None, b"first") is None


@pytest.mark.parametrize(
    ("root", "top"),
    [
        ("abfs://box@account.dfs.core.windows.net", "box/"),
        ("abfs://account.blob.core.windows.net", ""),
        ("gs://box", "box/"),
    ],
)
def test_the_host_of_a_uri_stays_out_of_its_path(tmp_path, service, root, top):
    (tmp_path / top / "data").mkdir(parents=True)
    (file := Location.of(f"{root}/data/a")).write_bytes(b"content")
    assert (tmp_path / top / "data/a").read_bytes() == file.read_bytes() == b"content"
    assert Location.of(root).files() == file.parent.children() == [file]
    file.remove()
    assert not file.exists()


def test_ray_reads_and_writes_s3_through_our_client(bucket, tmp_path):
    (bucket / "model/encoder/deep/weights").write_bytes(b"weights")
    files, path = pickle.loads(pickle.dumps(as_filesystem(bucket / "model")))
    assert files == as_filesystem(bucket)[0] and location_on(files, path) == bucket / "model"
    (checkpoint := Checkpoint(path, files)).set_metadata({"epoch": 1})
    assert checkpoint.get_metadata() == {"epoch": 1}
    checkpoint.to_directory(tmp_path / "copy")
    assert (tmp_path / "copy/encoder/deep/weights").read_bytes() == b"weights"
