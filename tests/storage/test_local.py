import errno

import pytest

from raycap.errors import RaycapError
from raycap.storage import Location, fingerprint, stable_hash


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
