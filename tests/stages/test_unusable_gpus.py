"""Ray advertises a GPU that torch cannot use, as on Apple silicon."""

import json

import pytest
import torch

from raycap.errors import RaycapError
from raycap.models import devices
from raycap.runtime import parallelism
from raycap.runtime.pools import Pool
from tests.clusters import run_here
from tests.datasets import TINY_RUN, as_flags

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="torch can use this GPU")


def test_the_work_runs_on_cpus(scenes, tmp_path):
    advertised = {"RAY_OVERRIDE_RESOURCES": json.dumps({"GPU": 1})}
    flags = as_flags(TINY_RUN | {"data.shard_size": 64, "resources": {"parsers": 1, "encoders": 1}})
    done = run_here("prepare", scenes, "--storage", tmp_path, *flags, environment=advertised)
    assert done.returncode == 0, done.stderr
    assert "torch cannot use the GPU" in done.stderr and "GPU worker" not in done.stderr


def test_a_card_without_kernels_is_not_chosen(monkeypatch):
    cause = "CUDA error: no kernel image is available for execution on the device"

    def launch(*_, **__):
        raise RuntimeError(cause)

    monkeypatch.setattr(devices, "cuda_trouble", devices.cuda_trouble.__wrapped__)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch, "ones", launch)
    assert devices.best_device().type == "cpu"
    with pytest.raises(RaycapError, match=r"no kernel image.*resources\.gpu=false"):
        devices.setup_device(gpu=True, threads=1)
    cause = "CUDA error: out of memory"
    assert devices.best_device().type == "cuda"


def test_readers_do_not_grow_with_the_cores():
    assert parallelism.readers(Pool(4, 3, 0, 8)) == 2
    assert [parallelism.readers(Pool(1, 0, 1, threads)) for threads in (1, 4, 64)] == [2, 8, 8]
