import re

import pytest
import torch

from raycap.config import Config, ResourceConfig
from raycap.errors import RaycapError
from raycap.runs.folder import RunFolder
from raycap.runtime import Pool
from raycap.runtime.trainer import run_workers
from raycap.stages.context import Context
from raycap.stages.tracking import Tracker
from raycap.stages.train.stage import train
from raycap.storage import Location
from tests.datasets import photo_training, plan_of, prepared_index, small_config

# SGD without clipping, since Adam would hide a wrong scale of the gradient.
PLAIN = {"optimizer": "sgd", "learning_rate": 0.3, "clip": 1e9, "epochs": 2}


def trained(tmp_path, cluster, name, settings):
    # 41 images: the last batch has one, and so nothing for the second worker.
    index = prepared_index(tmp_path / name / "cache", sizes=(9, 14, 7, 11))
    run = RunFolder(Location.of(tmp_path / name / "run"))
    config = small_config(**{"train.batch_size": 8} | settings)
    training, cluster.resources = plan_of(config, index, run.checkpoints), config.resources
    train(Context(run, cluster, Tracker(run, config)), training, prepare_with=None)
    return training


def test_one_worker_and_two_give_the_same_update(tmp_path, cluster):
    refined = PLAIN | {"name": "refined", "trains": ["attributes"], "post_word": True}
    one, two = (
        trained(
            tmp_path, cluster, str(n), {"resources.workers": n, "train.phases": [PLAIN, refined]}
        )
        for n in (1, 2)
    )
    weights = one.best_model().decoder.state_dict()
    torch.testing.assert_close(two.best_model().decoder.state_dict(), weights, rtol=1e-4, atol=1e-5)
    for name, initial in one.model_before(0).decoder.state_dict().items():
        assert not torch.equal(initial, weights[name]), name
    for phase in one.args.train.phases:
        alone, shared = (side.checkpoints(phase).load_state().history for side in (one, two))
        assert shared == [pytest.approx(row, rel=1e-4) for row in alone]


def test_one_worker_and_two_fine_tune_alike(tmp_path, cluster):
    live = {"features": "live", "encoder_learning_rate": 0.05, "epochs": 1}
    phases = [PLAIN | live | {"trains": ["skeleton", "attributes", "encoder"]}]
    tuned = []
    for workers in (1, 2):
        # Eleven to a batch: the last has one photo, and so none for the second worker.
        cluster.resources = ResourceConfig(workers=workers)
        settings = {"train.phases": phases, "train.batch_size": 11}
        training = photo_training(tmp_path / str(workers), settings)
        run = RunFolder(Location.of(tmp_path / str(workers)))
        train(
            Context(run, cluster, Tracker(run, Config())),
            training,
            lambda _, data=training.data: data,
        )
        tuned.append(training.encoder_before(1).state_dict())
    torch.testing.assert_close(*tuned, rtol=1e-3, atol=1e-5)
    with pytest.raises(AssertionError):
        torch.testing.assert_close(
            training.encoder_before(0).state_dict(), tuned[0], rtol=1e-3, atol=1e-5
        )


def test_nan_on_the_workers_reaches_the_user_as_one_message(tmp_path, cluster):
    with pytest.raises(RaycapError, match=r"\ATraining stopped at step \d.*NaN.*learning_rate\.\Z"):
        trained(tmp_path, cluster, "nan", {"train.phases.0.learning_rate": 1e30})


def test_two_workers_raise_the_reward_together(tmp_path, cluster, capsys):
    taught = {"epochs": 4, "patience": 4, "learning_rate": 0.01, "decay": 1}
    critical = taught | {"name": "critical", "objective": "self_critical", "average": 0.5}
    settings = {"resources.workers": 2, "train.phases": [taught, critical]}
    training = trained(tmp_path, cluster, "critical", settings)
    history = training.checkpoints(training.args.phases[1]).load_state().history
    assert history[-1]["reward"] > 1.2 * history[0]["reward"]
    line = r"critical: epoch 4/4, .*reward .*bad endings 0.0%.* images/s, [\d.]+% waiting for data"
    assert re.search(line, capsys.readouterr().err)


def test_workers_that_crash_start_again_until_the_restarts_are_used_up(tmp_path, cluster):
    def crash(post):
        post("started")
        raise ValueError("a bug")

    cluster.resources, statuses = ResourceConfig(restarts=1), []
    with pytest.raises(RaycapError, match="Training failed, after 1 restarts: ValueError: a bug"):
        run_workers(cluster, Pool(1, 0.5, 0, 1), Location.of(tmp_path), crash, statuses.append)
    assert statuses == ["started", "started"]
