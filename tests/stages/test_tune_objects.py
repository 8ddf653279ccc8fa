"""Tune's own domains, searchers and schedulers in the search over training settings."""

import pytest
from ray import tune
from ray.tune.schedulers import ASHAScheduler, HyperBandScheduler
from ray.tune.search.optuna import OptunaSearch

import raycap
from raycap.errors import RaycapError
from raycap.runs import RunFolder
from raycap.stages.context import Context
from raycap.stages.tracking import Tracker
from raycap.stages.train.stage import search
from raycap.stages.train.trials import RecordingSearcher
from raycap.stages.train.tune_objects import TuneObjects
from raycap.storage import Location
from tests.datasets import TINY_RUN, plan_of, prepared_index, small_config

RATE = "train.phases.0.learning_rate"


def setup(settings, searcher=None, scheduler=None):
    objects, others = TuneObjects.take_from(settings, searcher, scheduler)
    return small_config(**others), objects


def test_optuna_draws_the_trials_hears_their_scores_and_a_resume_tells_it_the_earlier_ones(
    tmp_path, cluster
):
    settings = {"train.phases": [{"epochs": 5, "learning_rate": tune.loguniform(1e-3, 1e-1)}]}
    settings |= {"search": {"trials": 3, "space": {"model.hidden": {"uniform": [8, 24]}}}}
    optuna = OptunaSearch(seed=0)
    config, objects = setup(settings, optuna, ASHAScheduler(max_t=2, grace_period=2, mode="max"))
    run, earlier = RunFolder(Location.of(tmp_path / "run")), {RATE: 0.01, "model.hidden": 9}
    (run.search / "work/draws.json").write_json([earlier])
    plan = plan_of(config, prepared_index(tmp_path / "cache"), run.checkpoints)
    search(Context(run, cluster, Tracker(run, config)), config, plan, objects)
    rows = run.search_results.read_json()["all"]
    assert len(rows) == 3 and rows[0]["settings"] == earlier
    assert [(row["epoch"], row["finished"]) for row in rows] == [(2, False)] * 3
    heard = [(trial.params, trial.value) for trial in optuna._ot_study.trials]
    assert len(heard) == 3 and all((row["settings"], row["score"]) in heard for row in rows)


def test_domains_are_sampled_by_the_seed_and_each_sample_covers_the_grid(tmp_path):
    def drawn(seed, **space):
        config, objects = setup({"search": {"space": space, "trials": 3}, "seed": seed})
        objects.check(config)
        return RecordingSearcher(config, objects, Location.of(tmp_path / "none")).planned

    grid = {"model.hidden": tune.grid_search([8, 16])}
    assert drawn(0, **grid) == [{"model.hidden": 8}, {"model.hidden": 16}]
    mixed = grid | {
        "model.dropout": tune.uniform(0, 1),
        "train.batch_size": tune.quniform(4, 16, 4),
    }
    assert drawn(0, **mixed) == drawn(0, **mixed) != drawn(1, **mixed)
    assert [x["model.hidden"] for x in drawn(0, **mixed)] == [8, 16] * 3
    assert {x["train.batch_size"] for x in drawn(0, **mixed)} <= {4, 8, 12, 16}


def test_another_domain_is_another_setting_and_a_decoding_grid_is_a_list():
    domains = [tune.uniform(0.1, 0.5), tune.loguniform(0.1, 0.5), tune.quniform(0.1, 0.5, 0.1)]
    domains += [tune.randn(0.1, 0.5), tune.choice([0.1, 0.5]), tune.sample_from(lambda _: 0.1)]
    assert len({setup({"model.dropout": x})[0].model_dump_json() for x in domains}) == 6
    assert setup({"tune.skeleton_beam": tune.grid_search([2, 4])})[0].tune.skeleton_beam == [2, 4]


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"model.dropout": tune.choice([0, 2])}, {}, r"model\.dropout.*less than 1"),
        ({"model.hidden": tune.randint(0, 9)}, {}, r"model\.hidden.*greater"),
        ({RATE: tune.randn(1, 0.1)}, {"searcher": OptunaSearch()}, "searcher: .*does not support"),
        (
            {RATE: tune.choice([1, 2])},
            {"searcher": OptunaSearch({"x": tune.uniform(0, 1)})},
            "has a space already",
        ),
        ({"encoder.size": tune.choice([32, 64])}, {}, "cannot be searched"),
        ({"tune.skeleton_gamma": tune.uniform(0, 1)}, {}, "tuned on a grid"),
        ({}, {"searcher": OptunaSearch()}, "nothing to search"),
        ({RATE: tune.choice([1, 2])}, {"searcher": "optuna"}, "is no searcher"),
        ({RATE: tune.grid_search([1, 2])}, {"searcher": OptunaSearch()}, "Use tune.choice"),
        ({RATE: tune.choice([1, 2])}, {"scheduler": ASHAScheduler(mode="min")}, "leave out"),
        ({RATE: tune.choice([1, 2])}, {"scheduler": HyperBandScheduler()}, "holds them in step"),
        ({f"search.space.{RATE}": {"domain": "choice([1])"}}, {}, "only Python can give"),
    ],
)
def test_what_cannot_work_is_refused_before_any_work(scenes, tmp_path, settings, options, message):
    with pytest.raises(RaycapError, match=message):
        raycap.run(scenes, storage=tmp_path, settings=TINY_RUN | settings, **options)
    assert not (tmp_path / "cache").exists()
