"""Stopping a stage that runs off the main thread, as under a web framework or a task queue."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from raycap.errors import RaycapError
from raycap.runs import RunFolder
from raycap.runtime import Cluster
from raycap.runtime.cluster import Interrupter
from raycap.stages.context import Context
from raycap.stages.tracking import Tracker
from raycap.stages.train.stage import train
from raycap.storage import Location
from tests.datasets import plan_of, prepared_index, small_config
from tests.servers import wait_until


def test_the_thread_that_entered_is_stopped_with_the_first_cause():
    interrupter, entered, steps = Interrupter(), threading.Event(), []

    def work():
        with interrupter:
            entered.set()
            for step in range(2000):
                time.sleep(0.01)
                steps.append(step)

    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(work)
        entered.wait()
        for cause in ("first", "second"):
            interrupter.stop(RaycapError(cause))
        with pytest.raises(RaycapError, match="first"):
            result.result()
        assert len(steps) < 2000


def test_a_stop_that_comes_too_late_leaves_the_thread_alone():
    def work():
        with Interrupter() as interrupter:
            pass
        interrupter.stop(RaycapError("late"))
        return sum(range(1000))

    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(work).result() == 499500


def test_training_stops_and_its_workers_end(shared_ray, tmp_path):
    import ray

    endless = {"train.phases": [{"epochs": 10**6, "patience": 10**6}], "resources.workers": 1}
    config, run = small_config(**endless), RunFolder(Location.of(tmp_path / "run"))
    training = plan_of(config, prepared_index(tmp_path / "cache"), run.checkpoints)
    cluster, ended = Cluster(None, run.ray_log, config.resources), []

    def work():
        try:
            with cluster:
                train(Context(run, cluster, Tracker(run, config)), training, prepare_with=None)
        except RaycapError as error:
            ended.append(str(error))

    (thread := threading.Thread(target=work, daemon=True)).start()
    wait_until(lambda: not thread.is_alive() or run.checkpoints.exists())
    cluster.interrupter.stop(RaycapError("the lock was lost"))
    thread.join(120)
    assert ended == ["the lock was lost"]
    wait_until(lambda: ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"], 120)
