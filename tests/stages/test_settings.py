"""Which settings a new run and a resumed one get, and what a run's captions change."""

import shutil
from collections import Counter

import pytest
import yaml

from raycap.errors import RaycapError
from raycap.recipes import changed, load_config
from raycap.runs import RunFolder
from raycap.stages.checks import check_setup
from raycap.stages.settings import choose_for_data, settings_for
from raycap.storage import Location
from raycap.text.tokens import normalise
from tests.stored_runs import PROJECT

GERMAN = "Ein brauner Hund läuft mit einem Ball auf der Wiese. " * 3


@pytest.fixture
def run(tmp_path):
    return RunFolder(Location.of(tmp_path / "mine"))


def begin(run, recipe, overrides):
    settings = settings_for(run, recipe, overrides)
    run.claim(settings.config, "data", "key", None, False, recipe=settings.recipe)
    return settings.config


def resume(run, recipe="default", overrides=None):
    config = settings_for(run, str(recipe), overrides or {}).config
    run.refuse_other_settings(config)
    return config.model_dump()


@pytest.mark.parametrize("recipe", ["default", "best", "coco-flat", "vlm"])
def test_a_resumed_run_has_its_own_settings_however_few_are_repeated(run, recipe, capsys):
    begun = begin(run, recipe, {"seed": 3}).model_dump()
    assert resume(run, recipe, {"seed": 3}) == resume(run, run.config) == begun
    assert "Note" not in capsys.readouterr().err
    assert resume(run, recipe) == resume(run) == begun
    assert "keeps the settings of its config.yaml (seed 3)" in capsys.readouterr().err
    assert settings_for(run, recipe, {}, overwrite=True).config == load_config(recipe)


def test_a_built_in_recipe_that_has_changed_since_is_not_read_again(run, tmp_path):
    begin(run, "best", {"model.attention": 128})
    (tmp_path / "mine.yaml").write_text("extends: best")
    for recipe in ("best", tmp_path / "mine.yaml"):
        assert resume(run, recipe)["model"]["attention"] == 128


@pytest.mark.parametrize(
    ("recipe", "overrides", "message"),
    [
        ("flat", {"seed": 4}, "seed was 3, now 4.* give --name mine without"),
        ("flat", {"seed": 0}, "seed was 3, now 0"),
        ("fast", {}, "encoder.pooled was False, now True"),
        ("vlm", {}, "other settings"),
        ("flat", {"model.hiden": 4}, "Did you mean 'hidden'"),
    ],
)
def test_a_setting_or_a_recipe_that_disagrees_is_refused(run, recipe, overrides, message):
    begin(run, "flat", {"seed": 3})
    with pytest.raises(RaycapError, match=message):
        resume(run, recipe, overrides)


def test_an_edited_config_is_refused_unless_only_decoding_was_edited(run):
    begin(run, "default", {})
    text = run.config.read_bytes()
    run.config.write_bytes(text.replace(b"words_within: 0.5", b"words_within: 2"))
    assert resume(run)["tune"]["words_within"] == 2
    run.config.write_bytes(text.replace(b"epochs: 12", b"epochs: 30"))
    with pytest.raises(RaycapError, match=r"config\.yaml: has been edited"):
        resume(run)


def test_drafts_that_are_kept_without_being_given_are_noted(run, capsys):
    begin(run, "default", {"data.drafts": "drafts.csv", "resources.workers": 1})
    resume(run)
    assert "(data.drafts drafts.csv)" in capsys.readouterr().err


def test_a_users_recipe_that_was_edited_is_refused(run, tmp_path):
    (recipe := tmp_path / "mine.yaml").write_text("extends: fast\nseed: 1")
    begin(run, str(recipe), {})
    recipe.write_text("extends: fast\nseed: 2")
    with pytest.raises(RaycapError, match="seed was 1, now 2"):
        resume(run, recipe)


@pytest.mark.parametrize(
    ("name", "begun", "default"),
    [
        ("data.follow_links", True, False),
        ("data.skip_damaged", True, False),
        ("data.max_rejected", 0.5, None),
        ("data.prefix_keys", True, None),
        ("data.split_folders", False, True),
        ("data.images", "elsewhere", None),
        ("resources.workers", 2, None),
        ("evaluate.java", False, True),
    ],
)
def test_what_may_change_is_kept_unless_it_is_given(run, tmp_path, name, begun, default):
    section, key = name.split(".")
    begin(run, "default", {name: begun})
    (recipe := tmp_path / "mine.yaml").write_text(yaml.safe_dump({section: {key: default}}))
    assert resume(run)[section][key] == begun
    assert resume(run, "default", {name: default})[section][key] == default
    assert resume(run, recipe)[section][key] == default


def test_a_run_takes_the_encoder_and_sizes_of_the_model_that_it_starts_from(run, tmp_path):
    start = {"train.start_from": str(shutil.copytree(PROJECT / "storage/finished", tmp_path / "s"))}
    config = settings_for(run, "default", start).config
    assert (config.encoder.name, config.encoder.int8) == ("tiny-dinov2", False)
    assert (config.model.hidden, config.model.attribute_context) == (6, False)
    assert config.model.dropout == load_config().model.dropout
    assert check_setup(config, run)
    with pytest.raises(RaycapError, match=r"add --set model\.hidden=6$"):
        check_setup(settings_for(run, "default", start | {"model.hidden": 8}).config, run)


@pytest.mark.parametrize(
    ("text", "settings", "flat", "words"),
    [
        ("A dog runs on the grass with a ball. " * 3, {}, False, None),
        (GERMAN, {}, True, 24),
        ("hund", {"text.language": "de"}, True, 24),
        ("一只狗在草地上跑" * 3, {}, True, 64),
        ("一只狗在草地上跑" * 3, {"model.decoder": "flat"}, False, 64),
        (GERMAN, {"decode.skeleton_words": 9}, True, None),
        (GERMAN, {"model.decoder": "skeleton"}, False, None),
        (GERMAN, {"text.language": "en"}, False, None),
        (GERMAN, {"text.parser": "stanza", "text.language": "de"}, False, None),
    ],
)
def test_captions_that_no_parser_knows_get_a_flat_model(text, settings, flat, words):
    counts = {"skeleton": Counter(normalise(text)), "attributes": {}}
    changes, reasons = choose_for_data(load_config("default", settings), 100, counts, settings)
    assert (changes.get("model.decoder") == "flat") == flat
    assert ("trains a flat model" in "".join(reasons)) == flat
    assert changes.get("decode.skeleton_words") == words


@pytest.mark.parametrize(
    ("settings", "has_pairs"),
    [
        ({}, False),
        ({"text.language": "en"}, True),
        ({"text.language": "de", "text.parser": "stanza"}, True),
    ],
)
def test_pairs_choose_and_reward_only_where_the_parser_knows_the_language(settings, has_pairs):
    counts = {"skeleton": {"ein": 50, "hund": 50}, "attributes": {}}
    config = load_config("best", settings)
    config = changed(config, choose_for_data(config, 100, counts, settings)[0], "the data")
    assert ("Pairs" in config.train.select_by) == has_pairs
    assert any(phase.pairs_weight for phase in config.train.phases) == has_pairs
