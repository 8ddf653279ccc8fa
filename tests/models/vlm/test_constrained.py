"""Constraints on subword tokens, on both paths."""

import random

import pytest
import torch

from raycap.config import DecodeConfig
from raycap.errors import RaycapError
from raycap.models.generation.constraints import Constraints
from raycap.models.vlm.decoding import TokenConstraints
from tests.constrained import assert_meets, random_constraints
from tests.models.vlm.tiny import build, encoded

SETTINGS = DecodeConfig(
    no_repeat=0, skeleton_beam=2, skeleton_gamma=0.3, attribute_gamma=0, max_tokens=5
)


def built(name, **settings):
    encoder, model = build(name, **settings)
    return model, encoded(encoder)[:1]


@pytest.fixture(scope="module")
def fast():
    return built("idefics3")


def rules_of(model, **given):
    return TokenConstraints(model.template, Constraints(SETTINGS.updated(**given)), str.strip)


def spelled(model, *pieces):
    encode = model.template.tokenizer.encode
    return tuple(token for piece in pieces for token in encode(piece, add_special_tokens=False))


@pytest.mark.parametrize("pieces", [[" man"], [" m", "an"], [" ", "M", "A", "N"]])
def test_a_ban_holds_for_every_tokenisation_and_spares_longer_words(fast, pieces):
    model, _ = fast
    rules = rules_of(model, ban="man")
    caption = rules.caption(spelled(model, "A", *pieces))
    assert (
        not caption.may_end()
        and caption.partition != rules.caption(spelled(model, "A", " dog")).partition
    )
    assert all(caption.follow(*spelled(model, x)) is None for x in (" runs", ".", "'"))
    assert rules.caption(spelled(model, "A", *pieces, "go", ".")).may_end()
    assert rules.caption(spelled(model, "A", *pieces, "é")[:-1]) is not None


def test_no_sentence_is_closed_early_or_followed_by_a_required_word(fast):
    model, _ = fast
    assert rules_of(model, max_chars=20).caption(spelled(model, "A dog in a.")) is None
    assert rules_of(model, max_chars=10).caption(spelled(model, "A dog runs.")) is None
    rules = rules_of(model, require="ball")
    assert list(rules.caption(spelled(model, "A dog runs")).moves())
    assert not list(rules.caption(spelled(model, "A dog runs.")).moves())


@pytest.mark.parametrize("name", ["qwen", "blip", "pix2struct"])
def test_every_caption_meets_them(name):
    rng, (model, features) = random.Random(name), built(name)
    torch.manual_seed(0)
    for top_p in (0, 0.9):
        given = random_constraints(
            rng, ["dog", "red ball", "Zoë", "t-shirt"], ["Fig. 2:", "A café"]
        )
        given = {"require": ["grass"]} | given
        [captions] = model.generate(features, SETTINGS.updated(**given, top_p=top_p), 2)
        assert len(captions) == 2 or not top_p
        for caption in captions:
            assert_meets(caption.text, **given)


def test_both_paths_find_the_same_with_the_models_own_probability(fast):
    settings = SETTINGS.updated(prefix="A dog", require="ball", max_chars=24, sentences=9)
    (model, features), (plain, pixels) = fast, built("idefics3", fast=False)
    [found], [other] = (
        model.generate_best(features, settings),
        plain.generate_best(pixels, settings),
    )
    assert (found.text, found.score) == (other.text, pytest.approx(other.score, abs=0.02))

    [found] = model.generate_best(features, settings.updated(max_chars=10))
    ids = model.template.encode(found.text)
    [logits] = model.path.logits(torch.tensor(features), [[ids]], None)
    assert found.text == "A dog ball"
    alone = logits.log_softmax(-1)[range(len(ids)), ids].sum().item()
    assert found.log_p == pytest.approx(alone, abs=1e-3)


@pytest.mark.parametrize("beam", [1, 3])
def test_both_paths_have_the_same_rule_against_repeats(fast, beam):
    (model, features), (plain, pixels) = fast, built("idefics3", fast=False)
    settings = SETTINGS.updated(skeleton_beam=beam, skeleton_gamma=0, max_tokens=30, sentences=50)
    found = []
    for no_repeat in (0, 1):
        steering = model._steering(settings.updated(no_repeat=no_repeat))
        with torch.no_grad():
            [[[(ids, score)]]] = model.path.generate(torch.tensor(features), [steering], 1)
            [[[other]]] = plain.path.generate(torch.tensor(pixels), [steering], 1)
        assert other == (ids, pytest.approx(score, abs=0.05))
        found.append(len(set(ids)) == len(ids))
    assert found == [False, True]


def test_a_conflict_is_found_before_any_image(fast):
    with pytest.raises(RaycapError, match="is also banned"):
        fast[0].check_settings(SETTINGS.updated(ban="dog", require="Dog"))
