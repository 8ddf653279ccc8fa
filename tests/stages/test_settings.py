"""Which defaults a run gets, and what its captions change."""

import shutil
from collections import Counter
from functools import partial
from types import SimpleNamespace

import pytest
import yaml

from raycap.config import Config
from raycap.errors import RaycapError
from raycap.recipes import load_config, recipe_names
from raycap.recipes.defaults import DEFAULTS, LATEST
from raycap.runs import RunFolder
from raycap.stages.settings import changes_for_data, config_for
from raycap.storage import Location, fingerprint
from raycap.text.tokens import normalise
from tests.stored_runs import PROJECT, V1

# `fingerprint(config.for_key())` as release 0.1.0 computed it.
FIRST_RECIPES = {
    "best": "160021b57bb72478",
    "coco": "1f437174dbc07084",
    "coco-flat": "2bcc140271bac6b0",
    "coco-pre-word": "0286a57e2382bc36",
    "default": "70deebd22c5d864b",
    "demo": "4586c300f3b9e40f",
    "flat": "7d163c3537a4d8c9",
    "post-word": "6644beac9a2a2bf0",
    "pre-word": "e62ec83cdab59790",
    "sketch-paragraph": "e424c8cdc381b806",
    "sketch-paragraph-small": "806c8f6bc6ba2a09",
    "sketch-sentence": "87c3cfc5bb6c8cee",
    "sketch-sentence-small": "162e11a5e4775bf9",
    "stock3m": "d1fb68ad02f78e3c",
    "stock3m-flat": "b24c57a4e9637597",
}
# The same under the second version of the defaults.
SECOND_RECIPES = {
    "best": "521ca98d91805990",
    "default": "c1a4e535090623a9",
    "demo": "b0da8472b4dceea7",
    "flat": "c3d251c8540684c0",
    "paper": "078d0f96bb3c82ff",
    "sketch-best": "df7fae2aaf279bcf",
    "vlm": "ac70700a6b388f43",
    "vlm-large": "e787ac0a105ec005",
}
GERMAN = "Ein brauner Hund läuft mit einem Ball auf der Wiese. " * 3


def begun(tmp_path, config):
    """Without the settings that the first release lacked."""
    run = RunFolder(Location.of(tmp_path / "run"))
    run.claim(config, "data", "key", None, overwrite=False)
    run.config.write_bytes(yaml.safe_dump({"format_version": 1} | config.for_key()).encode())
    return run


@pytest.mark.parametrize("recipe", FIRST_RECIPES)
def test_each_recipe_can_be_had_as_it_was_and_the_papers_are_unchanged(recipe):
    assert fingerprint(load_config(recipe, version=1).for_key()) == FIRST_RECIPES[recipe]
    now = load_config(recipe, {"encoder.as_published": False})  # A correction, which all get.
    is_unchanged = now == load_config(recipe, version=1)
    assert is_unchanged == (recipe not in ("default", "flat", "best", "demo"))


@pytest.mark.parametrize("recipe", SECOND_RECIPES)
def test_a_run_from_before_the_faster_encoder_keeps_its_own(tmp_path, recipe):
    load = partial(load_config, recipe, {})
    assert fingerprint(load(2).for_key()) == SECOND_RECIPES[recipe]
    assert config_for(begun(tmp_path, load(2)), load, overwrite=False) == load(2)
    assert load(LATEST).encoder.int8 == (recipe in ("default", "flat"))


def test_the_faster_encoder_is_a_default_only_where_it_was_measured():
    def encoder(recipe, **settings):
        found = load_config(recipe, {f"encoder.{k}": x for k, x in settings.items()}).encoder
        return found.int8, found.size

    assert encoder("default") == (True, 196)
    for own in ({"size": 224}, {"resize": 256}, {"grid": 16}):
        assert encoder("default", **own) == (True, 224)
    assert encoder("paper") == encoder("default", name="facebook/dinov2-base") == (False, 224)


@pytest.mark.parametrize("recipe", ["default", "flat", "best", "demo"])
def test_a_run_resumes_with_the_defaults_that_it_began_with(tmp_path, recipe, capsys):
    load = partial(load_config, recipe, {"seed": 3})
    run = begun(tmp_path, load(1))
    assert config_for(run, load, overwrite=False) == load(1)
    assert "earlier release's defaults" in capsys.readouterr().err
    assert config_for(run, load, overwrite=True) == load(LATEST)
    with pytest.raises(RaycapError, match=r"\(seed was 3, now 0\)"):
        run.refuse_other_settings(config_for(run, partial(load_config, recipe, {}), False))


def test_a_run_can_start_from_a_model_of_the_first_defaults(tmp_path):
    start = shutil.copytree(PROJECT / "storage/finished/model", tmp_path / "model")
    stored = yaml.safe_load((V1 / "project/storage/finished/config.yaml").read_text())
    settings = {
        "train.start_from": str(start),
        "model": stored["model"],
        "encoder": stored["encoder"],
    }
    load = partial(load_config, "default", settings)
    assert config_for(RunFolder(Location.of(tmp_path / "new")), load, False) == load(1)


def test_the_defaults_are_for_own_recipes_too_but_not_for_other_families(tmp_path):
    (tmp_path / "own.yaml").write_text("seed: 0")
    assert load_config(str(tmp_path / "own.yaml")) == load_config() != Config()
    vlm = {"model.family": "vlm"}
    assert load_config("default", vlm) == load_config("default", vlm, version=1)
    assert set(FIRST_RECIPES) < set(recipe_names()) and DEFAULTS[1] == {}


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
def test_captions_that_no_parser_knows_get_a_flat_model(text, settings, flat, words, capsys):
    index = SimpleNamespace(word_counts={"skeleton": Counter(normalise(text)), "attributes": {}})
    changes = changes_for_data(load_config("default", settings), index, settings)
    assert (changes.get("model.decoder") == "flat") == flat
    assert ("trains a flat model" in capsys.readouterr().err) == flat
    assert changes.get("decode.skeleton_words") == words
