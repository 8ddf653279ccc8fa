import errno
import fcntl
import threading

import pytest

from raycap.errors import RaycapError
from raycap.storage import Location, fingerprint, stable_hash, thread_map
from raycap.storage.lock import Busy, locked


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    file = Location.of(tmp_path / "deep" / "a b.txt")
    file.write_bytes(b"old")
    with pytest.raises(ZeroDivisionError), file.writing() as stream:
        stream.write(b"new")
        raise ZeroDivisionError
    assert file.read_bytes() == b"old"
    assert Location.of(f"file://{tmp_path}").files() == [file]


def test_hashes_never_change():
    """Users' splits and cache names depend on these values."""
    assert stable_hash("a.jpg") == 9161438751103734724
    assert fingerprint({"b": 1, "a": [2]}) == fingerprint({"a": [2], "b": 1}) == "9dcf69492c5b0fa5"


def test_a_full_disk_is_named_and_costs_no_old_file(tmp_path):
    file = Location.of(tmp_path / "a")
    file.write_bytes(b"old")
    with pytest.raises(RaycapError, match=f"disk of {tmp_path} is full"), file.writing():
        raise OSError(errno.ENOSPC, "No space left on device")
    assert Location.of(tmp_path).files() == [file] and file.read_bytes() == b"old"


def test_the_lock_and_a_plain_flock_exclude_each_other_and_the_file_stays(tmp_path):
    """Earlier releases hold a plain flock."""
    file = Location.of(tmp_path / "run/.lock")
    with (
        locked(file, pytest.fail),
        (tmp_path / "run/.lock").open("ab") as other,
        pytest.raises(BlockingIOError),
    ):
        fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
    assert file.parent.files() == [file]
    with (tmp_path / "run/.lock").open("ab") as other:
        fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with pytest.raises(Busy), locked(file, pytest.fail):
            pass


def test_of_simultaneous_starters_only_one_gets_the_lock(tmp_path):
    barrier, holders = threading.Barrier(4, timeout=30), []

    def start(file):
        barrier.wait()
        try:
            with locked(file, pytest.fail):
                holders.append(file)
                barrier.wait()
        except Busy:
            barrier.wait()

    files = [Location.of(tmp_path / f"{number}/.lock") for number in range(30)]
    for file in files:
        thread_map(start, [file] * barrier.parties)
    assert holders == files


def test_a_lock_that_cannot_be_made_is_explained(tmp_path):
    (tmp_path / "run").touch()
    with pytest.raises(RaycapError, match=r"\.lock: cannot be written"):
        locked(Location.of(tmp_path / "run/.lock"), pytest.fail)
