"""The rule by which `default` chooses, on stated sizes and machines."""

from dataclasses import replace

import pytest

from raycap.recipes import changed, load_config
from raycap.stages.candidates import CANDIDATES, Hardware, Workload, choose

CONFIGS = {recipe: load_config(recipe) for recipe in CANDIDATES}
TWO_CORES = Hardware(cores=2, gpus=0, memory=23e9)
ONE_GPU = Hardware(cores=8, gpus=1, memory=32e9)
SMALL, FLICKR = Workload(300, 100, 200), Workload(6000, 1000, 1000)
ONE_EPOCH = {"train.phases.0.epochs": 1}


def photos(count, **more):
    held_out = min(count // 10, 5000)
    return Workload(count - 2 * held_out, held_out, held_out, **more)


def chosen(work, hardware=TWO_CORES, settings=None, offline=()):
    configs = {name: changed(x, settings or {}, "") for name, x in CONFIGS.items()}
    return choose(configs, settings or {}, work, hardware, offline)


@pytest.mark.parametrize(
    ("work", "hardware", "recipe", "reason"),
    [
        (photos(30), TWO_CORES, "vlm-500m", "For 24 training images on 2 CPU cores with 23 GB"),
        (SMALL, TWO_CORES, "vlm-500m", "No other candidate"),
        (SMALL, replace(TWO_CORES, memory=10e9), "vlm", "`vlm-500m` needs 12 GB of memory"),
        (SMALL, replace(TWO_CORES, memory=8e9), "best", "`vlm` needs 9 GB of memory"),
        (replace(SMALL, english=False), ONE_GPU, "best", "do not look English"),
        (photos(1500), TWO_CORES, "best", "`vlm-500m` would take about 3 hours"),
        (photos(1500), replace(TWO_CORES, cores=16), "vlm-500m", "16 CPU cores"),
        (FLICKR, TWO_CORES, "best", "`vlm` would take about"),
        (FLICKR, ONE_GPU, "vlm-500m", "on 1 GPU with"),
        (photos(300_000), ONE_GPU, "best", "raycap chose `best`"),
        (photos(300_000), TWO_CORES, "large", "`best` would take about"),
        (photos(300_000), replace(ONE_GPU, cache=10e9), "large", "`best` would cache 23.1 GB"),
        (Workload(0, 0, 0), TWO_CORES, "vlm-500m", "For 0 training images"),
    ],
)
def test_the_choice_follows_the_data_and_the_machines(work, hardware, recipe, reason):
    choice = chosen(work, hardware)
    assert choice.recipe == recipe and reason in choice.reason


@pytest.mark.parametrize("hardware", [TWO_CORES, ONE_GPU, replace(TWO_CORES, cores=1)])
def test_more_images_only_ever_lead_to_a_cheaper_model(hardware):
    counts = [int(10 * 1.3**n) for n in range(55)]
    recipes = [chosen(photos(count), hardware).recipe for count in counts]
    assert recipes == sorted(recipes, key=list(CANDIDATES).index)
    assert (recipes[0], recipes[-1]) == ("vlm-500m", "large") and "best" in recipes


def test_a_second_epoch_is_dropped_before_the_model_is():
    work = photos(750)
    choice = chosen(work)
    assert (choice.recipe, choice.settings) == ("vlm-500m", ONE_EPOCH)
    assert "for one epoch" in choice.reason and "use --recipe vlm-500m (" in choice.alternative
    for cheaper in (
        chosen(work, replace(TWO_CORES, bf16=True)),
        chosen(replace(work, words=10), replace(TWO_CORES, cores=3)),
    ):
        assert (cheaper.recipe, cheaper.settings) == ("vlm-500m", {})


@pytest.mark.parametrize(
    "settings",
    [
        {"train.phases.0.epochs": 10},
        {"search.space": {"train.phases.0.learning_rate": {"log": [1e-4, 1e-2]}}},
        {"data.drafts": "drafts.csv"},
    ],
)
def test_more_epochs_a_search_or_drafts_lead_to_a_small_model(settings):
    choice = chosen(SMALL, settings=settings)
    assert (choice.recipe, choice.settings) == ("best", {})


def test_long_texts_cost_more():
    assert chosen(replace(SMALL, words=500)).recipe == "best"


def test_decoding_is_not_tuned_on_a_handful_of_images_unless_the_user_asks():
    assert chosen(photos(30)).settings.keys() == {"tune.skeleton_gamma", "tune.attribute_gamma"}
    asked = chosen(photos(30), settings={"tune.skeleton_gamma": [0, 1]})
    assert asked.settings == {"tune.attribute_gamma": [0.0]}
    assert chosen(photos(300)).settings == {}


def test_the_alternatives_are_a_better_run_and_a_quicker_one():
    assert chosen(SMALL).alternative.startswith(
        "For a quicker run and worse captions, use --recipe best"
    )
    better, quicker = chosen(photos(1500)).alternative.split(". ")
    assert "better captions, use --recipe vlm-500m" in better and "--recipe fast" in quicker
    assert "vlm" not in chosen(photos(1500, english=False)).alternative


def test_a_family_that_was_asked_for_is_kept_however_long_it_takes():
    pretrained = {name: CONFIGS[name] for name in ("vlm-500m", "vlm")}
    choice = choose(pretrained, ["model.family"], FLICKR, TWO_CORES)
    assert choice.recipe == "vlm" and "do not apply to `best`, `fast`, `large`" in choice.reason
