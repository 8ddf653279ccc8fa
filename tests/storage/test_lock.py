import itertools
import json
import subprocess
import sys
import threading

import pytest

from raycap.storage import lock
from raycap.storage.lock import Busy, locked
from tests.servers import wait_until


@pytest.fixture
def file(bucket, monkeypatch):
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 0.3)
    return bucket / "run/.lock"


def test_a_live_holder_keeps_others_out_until_it_leaves(file):
    with locked(file, pytest.fail), pytest.raises(Busy, match=r"pid \d+ on"), locked(file, print):
        pass
    wait_until(lambda: not file.read_bytes(), 30)
    with locked(file, pytest.fail):
        assert file.read_bytes()


def test_of_two_that_find_it_free_only_one_gets_it(file):
    first, second = (
        file.store.compare_and_swap(file.path, None, content) for content in (b"1", b"2")
    )
    assert first and not second and file.read_bytes() == b"1"


def test_a_write_whose_reply_is_lost_still_holds_the_lock(file, proxy):
    calls = itertools.count()
    proxy.fault = lambda r: "lost reply" if r.command == "PUT" and not next(calls) else None
    with locked(file, pytest.fail):
        assert next(calls) >= 2


def test_a_dead_process_on_this_machine_is_not_waited_for(file, capsys):
    dead = subprocess.Popen([sys.executable, "-c", ""])
    dead.wait()
    file.write_json({"host": "here", "pid": dead.pid, "machine": lock._machine()})
    with locked(file, pytest.fail):
        assert json.loads(file.read_bytes())["pid"] != dead.pid
    assert "Waiting" not in capsys.readouterr().err


def test_a_silent_holder_elsewhere_is_taken_over(file, monkeypatch, capsys):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 0.3)
    file.write_json({"host": "far", "pid": 1, "machine": "other"})
    with locked(file, pytest.fail):
        assert "taken over" in capsys.readouterr().err


def test_a_holder_learns_that_it_was_taken_over(file):
    lost = threading.Event()
    with locked(file, lost.set):
        wait_until(lambda: file.write_bytes(b"another's") or lost.wait(2), 60)
    assert file.read_bytes() == b"another's"


def test_a_waiter_outlasts_the_lease_of_a_live_holder_and_then_gets_it(file, monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 3)
    waiting, events, beats = threading.Event(), [], set()

    def wait_for_it():
        with locked(file, print, waiting.set):
            events.append("entered")

    with locked(file, lambda: events.append("lost")):
        (waiter := threading.Thread(target=wait_for_it)).start()
        assert waiting.wait(60)
        wait_until(lambda: beats.add(file.read_bytes()) or len(beats) > 12, 60)
        events.append("left")
    waiter.join()
    assert events == ["left", "entered"]
