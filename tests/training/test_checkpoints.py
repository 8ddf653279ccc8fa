import itertools
import shutil
import threading
from types import SimpleNamespace

import pytest
import torch

from raycap.errors import RaycapError
from raycap.models.weights import read_tensors, write_snapshot
from raycap.storage import Location
from raycap.storage.store import ArrowStore
from raycap.training import checkpoints, loop
from raycap.training.feed import read_locally
from tests.datasets import plan_of, prepared_index, small_config
from tests.training.runner import Killed, run

SETTINGS = {
    "model.dropout": 0.3,
    "train": {"batch_size": 20, "phases": [{"epochs": 2}]},
    "resources.checkpoint_seconds": 0,
}


def test_a_kill_at_any_point_of_a_checkpoint_leaves_a_whole_one(tmp_path, monkeypatch):
    index, config = prepared_index(tmp_path / "cache"), small_config(**SETTINGS)
    whole = plan_of(config, index, Location.of(tmp_path / "whole"))
    run(whole)
    for point in itertools.count():
        broken, changes = (
            plan_of(config, index, Location.of(tmp_path / str(point))),
            itertools.count(),
        )

        def dying(change, point=point, changes=changes):
            def call(store, *arguments):
                if next(changes) < point:
                    return change(store, *arguments)
                if change.__name__ == "commit":  # A killed process leaves its spool behind.
                    shutil.copy(arguments[0], arguments[0].with_name(".killed.partial"))
                raise Killed

            return call

        with monkeypatch.context() as patch:
            for name in ("commit", "remove"):
                patch.setattr(ArrowStore, name, dying(getattr(ArrowStore, name)))
            try:
                run(broken)
                break
            except Killed:
                pass
        run(broken)
        weights = (training.best_model().decoder.state_dict() for training in (broken, whole))
        torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert point > 15


def test_training_goes_on_while_a_snapshot_is_written(tmp_path, monkeypatch):
    plan = plan_of(small_config(**SETTINGS), prepared_index(tmp_path / "cache"), tmp_path)
    may_write, weights = threading.Event(), {}

    def held_back(file, tensors):
        assert may_write.wait(60)
        return write_snapshot(file, tensors)

    def spoil_and_stop(phase, state, values):
        for name, tensor in trainer.module.checkpoint_weights().items():
            weights[f"model/{name}"] = tensor.clone()
            tensor.fill_(torch.nan)
        state.step = 99
        may_write.set()
        raise KeyboardInterrupt

    monkeypatch.setattr(checkpoints, "write_snapshot", held_back)
    callback = SimpleNamespace(on_step_end=spoil_and_stop)
    trainer = loop.PhaseTrainer(plan, 0, torch.device("cpu"), callback)
    with pytest.raises(KeyboardInterrupt):
        trainer.run(read_locally)
    assert trainer.checkpoints.load_state().step == 1
    stored = read_tensors(trainer.checkpoints.folder / "epoch-1-step-1.safetensors")
    torch.testing.assert_close({name: stored[name] for name in weights}, weights, rtol=0, atol=0)


def test_a_failed_write_stops_training(tmp_path, monkeypatch):
    def full(*_):
        raise RaycapError("The disk is full.")

    monkeypatch.setattr(checkpoints, "write_snapshot", full)
    plan = plan_of(small_config(**SETTINGS), prepared_index(tmp_path / "cache"), tmp_path)
    with pytest.raises(RaycapError, match="full"):
        run(plan, kill_after=2)
