from concurrent.futures import ThreadPoolExecutor

import ray

from raycap.stages.streaming import through_tasks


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
