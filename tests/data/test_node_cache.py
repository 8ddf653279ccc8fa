import errno
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from raycap.data.cache import NodeCache
from raycap.errors import RaycapError

SIZE = 8192


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYCAP_NODE_CACHE", str(tmp_path))
    with (cache := NodeCache.new()).held():
        yield cache


def misses(cache, numbers):
    made = []
    for n in numbers:
        content = bytes([n]) * SIZE
        assert cache.get(str(n), lambda n=n, content=content: made.append(n) or content) == content
    return made


def stored_bytes(cache):
    return sum(file.stat().st_size for file in cache.folder.glob("*/*"))


def test_of_many_that_miss_at_once_one_fills(cache):
    made = []

    def make():
        made.append(1)
        time.sleep(0.05)
        return b"content"

    with ThreadPoolExecutor(8) as threads:
        found = list(threads.map(lambda _: cache.get("key", make), range(8)))
    assert found == [b"content"] * 8 and len(made) == 1
    assert cache.folder.stat().st_mode & 0o077 == 0


def test_a_cache_smaller_than_the_data_still_hits_and_stays_bounded(cache, monkeypatch):
    monkeypatch.setenv("RAYCAP_NODE_CACHE_GB", str(50.5 * SIZE / 1e9))
    # Neighbouring tasks want the same block.
    epoch = [n for first in range(0, 100, 4) for n in [*range(first, first + 4)] * 3]
    assert misses(cache, epoch) == list(range(100))
    assert misses(cache, epoch) == list(range(45, 100))
    assert stored_bytes(cache) == 50 * SIZE


def test_it_leaves_room_on_the_disk(cache, monkeypatch):
    usage = shutil.disk_usage(cache.folder)
    monkeypatch.setattr(
        shutil, "disk_usage", lambda _: usage._replace(free=40 * SIZE - stored_bytes(cache))
    )
    misses(cache, range(100))
    assert 30 * SIZE < stored_bytes(cache) <= 36 * SIZE


def test_a_full_disk_costs_only_time(cache, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail)
    assert misses(cache, [1, 1]) == [1, 1] and not stored_bytes(cache)


def test_a_kill_in_mid_write_leaves_no_entry_and_no_lock(cache):
    code = (
        "import os; from raycap.data.cache import NodeCache;"
        "os.fsync = lambda _: os.kill(os.getpid(), 9);"
        f"NodeCache({cache.name!r}).get('1', lambda: b'other')"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == -signal.SIGKILL
    assert misses(cache, [1, 1]) == [1] and stored_bytes(cache) == SIZE


def test_the_next_run_deletes_what_was_abandoned_and_nothing_else(cache, tmp_path):
    with (abandoned := NodeCache.new()).held():
        misses(abandoned, [1])
    (tmp_path / "other").mkdir()
    for folder in tmp_path.iterdir():
        os.utime(folder, (0, 0))
    with (new := NodeCache.new()).held():
        assert set(tmp_path.iterdir()) == {cache.folder, new.folder, tmp_path / "other"}


def test_a_folder_that_cannot_be_made_is_named(tmp_path, monkeypatch, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setenv("RAYCAP_NODE_CACHE", str(tmp_path / "file"))
    with (cache := NodeCache.new()).held():
        assert misses(cache, [1, 1]) == [1, 1]
    assert f"{tmp_path / 'file'} cannot be written" in "".join(capsys.readouterr())


def test_a_size_that_is_no_number_is_refused(cache, monkeypatch):
    monkeypatch.setenv("RAYCAP_NODE_CACHE_GB", "200GB")
    with pytest.raises(RaycapError, match="RAYCAP_NODE_CACHE_GB: '200GB'"), cache.held():
        pass
