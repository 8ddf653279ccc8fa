import json

import pytest

from raycap.models.folder import ModelFolder
from raycap.runtime.cluster import Cluster
from raycap.stages.context import Context
from raycap.stages.tune.stage import calibrate_confidence
from tests.web.tiny_runs import make_run, write_data


def test_a_worker_fits_what_the_driver_would(cluster, tmp_path, monkeypatch):
    data = write_data(tmp_path / "data", test_images=2, val_images=20)
    run, fits = make_run(data, tmp_path / "runs", "run", scored=False), []
    cluster.start()
    for one_node in (True, False):
        monkeypatch.setattr(Cluster, "one_node", one_node)
        ModelFolder(run.model).remove_calibration()
        calibrate_confidence(Context(run, cluster, None), run.load_index(), 100)
        fits.append(json.loads((run.model / "confidence.json").read_bytes())["probit"])
    assert fits[1]["weights"] == pytest.approx(fits[0]["weights"], rel=1e-2)


def test_the_driver_frees_its_gpu_memory_after_calibrating(tmp_path, monkeypatch):
    data = write_data(tmp_path / "data", test_images=2, val_images=20)
    run, freed = make_run(data, tmp_path / "runs", "run", scored=False), []
    fitted = run.model / "confidence.json"
    monkeypatch.setattr("torch.cuda.empty_cache", lambda: freed.append(fitted.exists()))
    monkeypatch.setattr(Cluster, "one_node", True)
    calibrate_confidence(Context(run, Cluster(None, run.ray_log), None), run.load_index(), 100)
    assert freed == [True]
