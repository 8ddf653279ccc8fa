"""The search over training settings, and holding the decoding search to a length."""

import json
from pathlib import Path

import pytest
import torch

import raycap
from raycap.errors import RaycapError
from raycap.models.folder import ModelFolder
from raycap.recipes import trial_configs
from raycap.runs.folder import RunFolder
from raycap.runtime import pools
from raycap.runtime.pools import Pool
from raycap.stages.context import Context
from raycap.stages.tracking import Tracker
from raycap.stages.train.stage import search
from raycap.stages.train.tune_objects import TuneObjects
from raycap.stages.tune import stage as tune
from raycap.storage import Location
from tests.datasets import TINY_RUN, plan_of, prepared_index, small_config
from tests.training import runner

RATE = "train.phases.0.learning_rate"


def test_a_run_searches_keeps_the_winner_and_writes_the_wanted_length(finished, scenes):
    settings = TINY_RUN | {"search": {"space": {"model.hidden": [8, 32]}, "grace": 9}}
    settings |= {"tune": {"skeleton_beam": [2], "attribute_beam": [1], "words": 4}}
    settings |= {"tune.skeleton_gamma": [-4], "tune.attribute_gamma": [-4], "tune.words_within": 2}
    options = {"storage": Path(finished.path).parent, "name": "searched", "settings": settings}
    result = raycap.run(scenes, **options)
    found = json.loads(Path(result.path, "search/results.json").read_text())
    assert [row["finished"] for row in found["all"]] == [True, True]
    assert found["best"] == max(found["all"], key=lambda row: row["score"])
    hidden = ModelFolder(Location.of(result.model)).config().hidden
    assert hidden == found["best"]["settings"]["model.hidden"]
    assert 'id="trials"' in Path(result.path, "report.html").read_text()
    tuned = json.loads(Path(result.path, "tune/results.json").read_text())
    assert len(tuned["all"]) > 1 and abs(tuned["best"]["words"] - 4) <= 2
    assert raycap.run(scenes, **options).scores == result.scores


def test_asha_stops_poor_trials_and_an_interrupted_winner_is_an_ordinary_run(
    tmp_path, cluster, monkeypatch
):
    # One at a time: what ASHA stops depends on the order of the reports.
    monkeypatch.setattr(pools, "decoders", lambda *_: Pool(1, 0.5, 0, 1))
    rates = [0.02, 1e-7, 2e-7, 3e-7, 1e30]
    settings = {"train.batch_size": 8, "train.phases": [{"epochs": 6, "patience": 6}]}
    settings |= {"search": {"space": {RATE: rates}, "grace": 2, "reduction": 2}}
    config = small_config(**settings | {"resources.checkpoint_seconds": 0})
    # The good trial comes first, so that ASHA has something to measure the others by.
    seed = next(n for n in range(99) if config.search.draws(n, config.model)[0][RATE] == 0.02)
    config, run = config.model_copy(update={"seed": seed}), RunFolder(Location.of(tmp_path / "run"))
    index, winner = prepared_index(tmp_path / "cache"), trial_configs(config)[0]
    with pytest.raises(runner.Killed):
        runner.run(plan_of(winner, index, run.search / "work/1/checkpoints"), 22)

    context = Context(run, cluster, Tracker(run, config))
    search(context, config, plan_of(config, index, run.checkpoints), TuneObjects())
    results = run.search_results.read_json()
    by_rate = {row["settings"][RATE]: row for row in results["all"]}
    assert results["best"] == by_rate[0.02] and by_rate[0.02]["finished"]
    assert "NaN" in by_rate[1e30]["failure"]
    assert min(by_rate[rate]["epoch"] for rate in rates[1:4]) == 2
    assert not (run.search / "work").exists()
    runner.run(alone := plan_of(winner, index, Location.of(tmp_path / "alone")))
    kept = plan_of(winner, index, run.checkpoints)
    torch.testing.assert_close(
        kept.best_model().decoder.state_dict(), alone.best_model().decoder.state_dict()
    )


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ({"model.dropout": {"uniform": [0.1, 1]}}, r"model\.dropout.*less than 1"),
        ({"model.hiden": [8]}, "Did you mean 'hidden'"),
        ({"train.phases.3.decay": [0.5]}, "a position from 0 to 0"),
    ],
)
def test_a_bad_space_is_refused_before_any_work(scenes, tmp_path, space, message):
    with pytest.raises(RaycapError, match=f"search.space.*{message}"):
        raycap.run(scenes, storage=tmp_path, settings=TINY_RUN | {"search.space": space})
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize(("wanted", "reached"), [(2, 2), (9.3, 9.3), (11, 11), (19, 19), (50, 25)])
def test_the_grid_moves_to_a_length_that_it_missed(tmp_path, monkeypatch, capsys, wanted, reached):
    def trials(*arguments):
        rows = [{"skeleton_beam": 3, "skeleton_gamma": x} for x in arguments[-2].skeleton_gamma]
        lengths = [min(max(8 + 3 * row["skeleton_gamma"], 1), 25) for row in rows]
        return [
            row | {"words": n, "CIDEr": -abs(n - 9)} for row, n in zip(rows, lengths, strict=True)
        ]

    monkeypatch.setattr("raycap.stages.tune.trials.run_trials", trials)
    config = small_config(tune={"skeleton_gamma": [0, 1], "words": wanted, "words_within": 0.2})
    run = RunFolder(Location.of(tmp_path))
    winner = tune.tune(
        Context(run, None, None), config.tune, config.training, prepared_index(tmp_path)
    )
    assert min(8 + 3 * winner.skeleton_gamma, 25) == pytest.approx(reached, abs=0.2)
    assert ("no setting wrote" in capsys.readouterr().err) == (wanted != reached)
