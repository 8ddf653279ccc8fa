import json
import shutil
from pathlib import Path

import pytest

import raycap
from raycap.config import TrackingConfig
from raycap.stages.tracking import check_tracking
from tests.datasets import TINY_RUN


def test_curves_and_trials_reach_mlflow_and_wandb(finished, scenes, tmp_path, monkeypatch):
    import mlflow

    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    shutil.copytree(Path(finished.path).parent / "cache", tmp_path / "runs/cache")
    tracking = {"mlflow": (tmp_path / "mlruns").as_uri(), "wandb": "captions"}
    settings = TINY_RUN | {
        "tracking": tracking,
        "tune.skeleton_beam": [1],
        "tune.skeleton_gamma": [1],
    }
    folder = Path(raycap.run(scenes, storage=tmp_path / "runs", settings=settings).path)

    client = mlflow.MlflowClient(tracking["mlflow"])
    found = client.search_runs([client.get_experiment_by_name("default").experiment_id])
    trial, train = sorted(found, key=lambda run: run.info.run_name)
    assert {run.info.status for run in found} == {"FINISHED"}
    history = json.loads((folder / "checkpoints/joint/state.json").read_text())["position"][
        "history"
    ]
    drawn = client.get_metric_history(train.info.run_id, "joint/CIDEr")
    assert [point.value for point in drawn] == [row["CIDEr"] for row in history]
    assert trial.data.params["skeleton_beam"] == "1"
    best = json.loads((folder / "tune/results.json").read_text())["best"]
    assert trial.data.metrics["best_CIDEr"] == best["CIDEr"]
    assert trial.data.metrics["best_CIDEr_Pairs"] == best["CIDEr+Pairs"]

    epochs, tried = (file.read_bytes() for file in sorted(folder.glob("logs/wandb/off*/*.wandb")))
    assert b"joint/CIDEr" in epochs and b"best_CIDEr" in tried


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(raycap.RaycapError, match="pip install wandb"):
        check_tracking(TrackingConfig(wandb="captions"))
