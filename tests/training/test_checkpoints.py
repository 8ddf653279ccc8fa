import itertools
import shutil

import torch

from raycap.storage import Location
from raycap.storage.store import ArrowStore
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
