import pytest
import yaml

from raycap.errors import RaycapError
from raycap.recipes import load_config
from raycap.runtime import parallelism, pools
from raycap.runtime.nodes import configured_nodes, stated_nodes
from raycap.runtime.pools import TASK_CPUS, Capacity, Nodes
from tests.clusters import ROOT

AWS = Capacity((Nodes(0), Nodes(8, 0, 8), Nodes(8, 1, 4)), grows=True)


@pytest.mark.parametrize("grows", [False, True])
@pytest.mark.parametrize("cpus", [1, 2, 3, 8, 96])
@pytest.mark.parametrize("wanted", [None, 1, 2, 7])
def test_pools_always_leave_room_for_tasks(grows, cpus, wanted):
    capacity = Capacity((Nodes(cpus),), grows)
    for count in (1, 2):
        pool = capacity.pool(wanted, most=4, beside_another=count == 2)
        assert count * pool.size * pool.cpus + TASK_CPUS <= cpus
        assert pool.cpus > 0 and (pool.cpus < 1 or pool.cpus == int(pool.cpus))


def test_pools_go_to_gpus_where_there_are_some():
    capacity = Capacity((Nodes(16, 2, 2),))
    on_gpus, on_cpus = capacity.pool(None, 99, gpu=None), capacity.pool(None, 99)
    assert (on_gpus.size, on_gpus.gpus, on_gpus.threads) == (4, 1, 8)
    assert (on_cpus.size, on_cpus.gpus, on_cpus.threads) == (32, 0, 1)


def test_a_growing_cluster_is_asked_for_what_is_used_and_no_gpu_node_for_parsing():
    config = load_config("default", {"text.parser": "stanza", "train.batch_size": 64})
    parsers = pools.parsers(AWS, config.resources, config.text, shards=1000)
    assert (parsers.size, parsers.cpus, parsers.threads) == (48, 1, 1)
    assert pools.parsers(AWS, config.resources, load_config().text, shards=1000).size == 8


@pytest.mark.parametrize(
    ("capacity", "settings", "cause"),
    [
        (AWS, {"resources.workers": 5}, "5 GPU workers are asked for, and Ray has up to 96 CPUs"),
        (Capacity((Nodes(2),)), {"resources.gpu": True}, "has 2 CPUs and 0 GPUs"),
        (Capacity((Nodes(2),)), {"resources.workers": 64}, "64 CPU workers"),
        (Capacity((Nodes(0),)), {}, "no CPUs, and no autoscaler"),
    ],
)
def test_what_can_never_be_scheduled_is_refused(capacity, settings, cause):
    with pytest.raises(RaycapError, match=cause):
        parallelism.trainers(capacity, load_config("default", settings).resources, 31)


def test_node_types_are_read_from_an_autoscalers_file():
    kinds = {
        "head": {"resources": {"CPU": 4}},
        "cpu": {"resources": {"CPU": 8, "memory": 1}, "max_workers": 99},
        "gpu": {"resources": {"CPU": 4, "GPU": 2}, "max_workers": 3},
        "unknown": {"resources": {}},
    }
    config = {"max_workers": 10, "head_node_type": "head", "available_node_types": kinds}
    assert configured_nodes(config) == [Nodes(8, 0, 10), Nodes(4, 2, 3)]
    assert configured_nodes({}) == []


def test_the_rayjob_states_its_own_worker_groups():
    *_, job = yaml.safe_load_all((ROOT / "cluster/rayjob.yaml").read_text())
    cluster, groups = job["spec"]["rayClusterSpec"], []
    for group in cluster["workerGroupSpecs"]:
        limits = group["template"]["spec"]["containers"][0]["resources"]["limits"]
        sizes = (limits["cpu"], limits.get("nvidia.com/gpu", 0), group["maxReplicas"])
        groups.append(Nodes(*map(int, sizes)))
    [stated] = cluster["headGroupSpec"]["template"]["spec"]["containers"][0]["env"]
    assert (stated["name"], stated_nodes(stated["value"])) == ("RAYCAP_NODES", groups)
    with pytest.raises(RaycapError, match="RAYCAP_NODES"):
        stated_nodes("8 CPUs")
