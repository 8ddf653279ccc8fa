import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import ray

from raycap.errors import RaycapError
from raycap.runtime.streaming import through_tasks
from raycap.stages.prepare.indexing import held_out
from tests.datasets import prepared_index


def test_tasks_run_in_order_where_no_whole_cpu_is_free(cluster):
    held = ray.util.placement_group([{"CPU": 1}] * (cluster.start().cpus - 1) + [{"CPU": 0.5}])
    ray.get(held.ready())
    with ThreadPoolExecutor(1) as thread:
        try:
            found = thread.submit(lambda: list(through_tasks([3, 1, 2], range, 2, "test"))).result(
                120
            )
        finally:
            ray.util.remove_placement_group(held)
    assert found == [0, 1, 2, 0, 0, 1]


def test_work_that_always_kills_its_process_ends_with_a_message(cluster, monkeypatch):
    monkeypatch.setattr("raycap.runtime.streaming.RETRIES", 1)
    with pytest.raises(RaycapError, match="deadly: one piece of work ended its process"):
        list(cluster.tasks("deadly", [1], os._exit))


def test_scattered_images_are_gathered_once(cluster, tmp_path):
    index = prepared_index(tmp_path, sizes=[1] * 64)
    [block] = held_out(index, "train", cluster)
    before = block.files.features.stamp()
    assert len(block.read().parsed) == 64 and held_out(index, "train", cluster) == [block]
    assert block.files.features.stamp() == before
