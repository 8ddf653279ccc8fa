import operator

import pytest
import yaml

from raycap.config import Config
from raycap.errors import RaycapError
from raycap.recipes import load_config, parse_overrides, recipe_names


def with_flags(*assignments, recipe="default"):
    return load_config(recipe, parse_overrides(list(assignments)))


def test_each_recipe_is_valid_and_differs_from_the_others():
    names = set(recipe_names()) - {"default"}
    assert len({load_config(name).model_dump_json() for name in names}) == len(names) >= 4
    assert load_config("default") == load_config("basic")


def test_each_field_declares_the_default_that_a_run_gets():
    assert load_config().model_dump() == Config().model_dump()
    assert (Config().encoder.int8, Config().decode.no_repeat) == (True, 3)


def test_the_faster_encoder_is_a_default_only_where_it_was_measured():
    def encoder(recipe, **settings):
        found = load_config(recipe, {f"encoder.{k}": x for k, x in settings.items()}).encoder
        return found.int8, found.size

    assert encoder("default") == encoder("fast") == (True, 196)
    for settings in ({"size": 224}, {"resize": 256}, {"grid": 16}):
        assert encoder("default", **settings) == (True, 224)
    assert encoder("paper") == encoder("default", name="facebook/dinov2-base") == (False, 224)
    assert encoder("best", name="facebook/dinov2-small") == (True, 196)


def test_a_family_has_defaults_of_its_own_which_a_recipe_overrides():
    plain = load_config("default", {"model.family": "vlm"})
    assert (plain.encoder.int8, plain.decode.no_repeat) == (False, 0)
    assert load_config("vlm", {"encoder.int8": True}).encoder.int8


def test_overrides_are_left_as_they_were_given():
    overrides = {"train.phases": [{"epochs": 2}], "train.phases.0.epochs": 3}
    assert load_config("default", overrides).train.phases[0].epochs == 3
    assert overrides["train.phases"] == [{"epochs": 2}]


def test_overrides_reach_into_lists_and_keep_the_rest():
    config = with_flags(
        "train.phases.1.learning_rate=1e-4", "tune.skeleton_beam=[2, 4]", recipe="post-word"
    )
    assert config.train.phases[1].learning_rate == 1e-4 and config.train.phases[1].post_word
    assert config.tune.skeleton_beam == [2, 4]


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("modle.hidden=3", "unknown setting 'modle'. Did you mean 'model'"),
        (
            "train.phases.0.epoch=3",
            "train.phases.0: unknown setting 'epoch'. Did you mean 'epochs'",
        ),
        ("model.hidden=big", "model.hidden: .*integer.*'big'"),
        ("decode.skeleton_gamma=.nan", "finite"),
        ("train.phases.3.epochs=1", "position from 0 to 0"),
        ("data.val=1.5", "neither a fraction"),
        ("seed.x=1", "plain value"),
        ("tune.skeleton_gamma=0,5", "valid list"),
        ("data.encoding=klingon", "no text encoding"),
        ("seed", "expected key=value"),
        ("train.phases.0.post_word=true", "Skel-LSTM frozen"),
        ("train.phases.0.trains=[skeleton]", "last phase must train the attributes"),
        ("train.phases.0.trains=[skeleton, attributes, encoder]", "needs `features: live`"),
        ("train.phases.0.trains=[attributes, encoder]", "together with the scaffold or"),
        ("train.phases.0.trains=[scaffold, skeleton]", "alone or with the encoder"),
        ("train.phases=[{}, {name: b, trains: [scaffold]}]", "must come first"),
        ("encoder.resize=100", "crop of size 224 does not fit"),
        ("text.distill=1000", "other than chunker"),
        ("train.phases=[{}, {}]", "a name of its own"),
    ],
)
def test_mistakes_are_explained(assignment, message):
    with pytest.raises(RaycapError, match=message):
        with_flags(assignment)


@pytest.mark.parametrize(
    "text",
    [
        "model: {hiden: 3}",
        "model: [",
        "- a list",
        "seed: 1\nseed: 2",
        "format_version: 99",
        "extends: mine.yaml",
    ],
)
def test_a_bad_recipe_file_is_named(tmp_path, text):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(RaycapError, match=r"mine\.yaml: "):
        load_config(str(tmp_path / "mine.yaml"))


def test_a_recipe_extends_a_file_beside_it_or_a_named_one(tmp_path):
    (tmp_path / "base.yaml").write_text("extends: coco\nseed: 3\nmodel: {hidden: 9}")
    (tmp_path / "mine.yaml").write_text("extends: base.yaml\ntrain.phases.2.epochs: 4")
    flags = ["seed=3", "model.hidden=9", "train.phases.2.epochs=4"]
    assert load_config(str(tmp_path / "mine.yaml")) == with_flags(*flags, recipe="coco")


@pytest.mark.parametrize("recipe", ["coco", "stock3m"])
def test_a_baseline_has_its_rivals_settings_and_no_attribute_phase(recipe):
    unused_text, flat = load_config(recipe), load_config(f"{recipe}-flat")
    assert flat.training.phases == unused_text.training.phases[:3]
    assert flat.model == unused_text.model.model_copy(update={"decoder": "flat"})
    assert (flat.encoder, flat.text, flat.data) == (
        unused_text.encoder,
        unused_text.text,
        unused_text.data,
    )


@pytest.mark.parametrize(
    ("key", "typed", "meant"),
    [
        ("seed", "010", 10),
        ("seed", "1e3", 1000),
        ("seed", "1_000", 1000),
        ("decode.skeleton_gamma", "1E-4", 1e-4),
        ("decode.skeleton_gamma", "-.5", -0.5),
        ("model.positions", "Yes", True),
        ("model.decoder", "Flat", "flat"),
        ("model.projection", "null", None),
        ("data.group", "no", "no"),
        ("data.group", "007", "007"),
        ("data.group", "1.10", "1.10"),
        ("data.images", "2024-01-31", "2024-01-31"),
        ("data.images", "C:\\my photos #2", "C:\\my photos #2"),
        ("data.caption_column", "alt text", ["alt text"]),
        ("tune.skeleton_beam", "1,3", [1, 3]),
        ("tune.skeleton_beam", "3", [3]),
    ],
)
def test_values_mean_what_was_typed_and_survive_being_stored(tmp_path, key, typed, meant):
    config = with_flags(f"{key}={typed}")
    assert operator.attrgetter(key)(config) == meant
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config.model_dump()))
    assert load_config(str(tmp_path / "config.yaml")) == config


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_a_recipe_as_windows_saves_it(tmp_path, encoding):
    text = "seed:\t3\t\r\nmodel:\r\n  # hidden: 9\r\ndata:\r\n  group: café\r\n"
    (tmp_path / "mine.yaml").write_bytes(text.encode(encoding))
    assert load_config(str(tmp_path / "mine.yaml")) == with_flags("seed=3", "data.group=café")


def test_a_recipe_cannot_swell_or_nest_without_end(tmp_path):
    swelling = ["a0: &a0 [1]"] + [f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]" for n in range(20)]
    for text in ("\n".join(swelling), "seed: &a [*a]", "seed: " + "[" * 600):
        (tmp_path / "mine.yaml").write_text(text)
        with pytest.raises(RaycapError, match=r"mine\.yaml: .* over "):
            load_config(str(tmp_path / "mine.yaml"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train.phases.0.objective": "self_critical"}, "Train the attributes and skeleton in an"),
        ({"train.phases.0": {"cosine": True, "decay_patience": 2}}, "two schedules"),
        ({"model": {"sequence": "transformer", "heads": 7}}, "7 heads do not divide"),
        ({"model": {"sequence": "transformer", "level": "paragraph"}}, "Paragraphs need"),
        ({"decode.top_p": 0.9}, "Sample when you caption"),
        ({"search.space": {"encoder.size": [32, 64]}}, "'encoder.size' cannot be searched"),
        ({"search.space": {"model.dropout": {"log": [0, 0.5]}}}, "above 0"),
        ({"search.space": {"model.dropout": {"logs": [0.1, 0.5]}}}, "Did you mean 'log'"),
    ],
)
def test_settings_that_do_not_go_together_are_explained(settings, message):
    with pytest.raises(RaycapError, match=message):
        load_config("default", settings)


def test_a_search_draws_the_same_distinct_settings_each_time():
    rate = "train.phases.0.learning_rate"
    flags = [f"search.space.{rate}={{log: [1e-4, 1e-2]}}", "search.space.model.hidden=[8, 16]"]
    draws, again, other = (
        with_flags(*flags, "search.trials=200", f"seed={seed}").trial_settings() for seed in "112"
    )
    assert draws == again != other
    assert len(set(map(str, draws))) == 200
    assert {drawn["model.hidden"] for drawn in draws} == {8, 16}
    assert all(1e-4 <= drawn[rate] <= 1e-2 for drawn in draws)
    assert 70 < sum(drawn[rate] < 1e-3 for drawn in draws) < 130
    whole = load_config("default", {"search.space": {"train.batch_size": {"log": [8, 64]}}})
    assert all(type(drawn["train.batch_size"]) is int for drawn in whole.trial_settings())
    assert len(load_config("default", parse_overrides(flags[1:])).trial_settings()) == 2
