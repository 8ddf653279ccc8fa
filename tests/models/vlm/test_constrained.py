"""Constraints on subword tokens, on both paths."""

import random

import pytest
import torch

from raycap.config import DecodeConfig
from raycap.errors import RaycapError
from raycap.models.generation.constraints import Constraints
from raycap.models.vlm.drafts import TokenRules
from tests.constrained import assert_meets, random_constraints
from tests.models.vlm.tiny import build, encoded

SETTINGS = DecodeConfig(skeleton_beam=2, skeleton_gamma=0.3, attribute_gamma=0, max_tokens=5)


def built(name, **settings):
    encoder, model = build(name, **settings)
    return model, encoded(encoder)[:1]


@pytest.fixture(scope="module")
def fast():
    return built("idefics3")


def rules_of(model, **given):
    return TokenRules(model.template, Constraints(SETTINGS.updated(**given)), str.strip)


def spelled(model, *pieces):
    encode = model.template.tokenizer.encode
    return tuple(token for piece in pieces for token in encode(piece, add_special_tokens=False))


@pytest.mark.parametrize("pieces", [[" man"], [" m", "an"], [" ", "M", "A", "N"]])
def test_a_ban_holds_for_every_tokenisation_and_spares_longer_words(fast, pieces):
    model, _ = fast
    rules = rules_of(model, ban="man")
    draft = rules.draft(spelled(model, "A", *pieces))
    assert not draft.may_end() and draft.bank != rules.draft(spelled(model, "A", " dog")).bank
    assert all(draft.follow(*spelled(model, x)) is None for x in (" runs", ".", "'"))
    assert rules.draft(spelled(model, "A", *pieces, "go", ".")).may_end()
    assert rules.draft(spelled(model, "A", *pieces, "é")[:-1]) is not None


def test_no_sentence_is_closed_early_or_followed_by_a_required_word(fast):
    model, _ = fast
    assert rules_of(model, max_chars=20).draft(spelled(model, "A dog in a.")) is None
    assert rules_of(model, max_chars=10).draft(spelled(model, "A dog runs.")) is None
    rules = rules_of(model, require="ball")
    assert list(rules.draft(spelled(model, "A dog runs")).moves())
    assert not list(rules.draft(spelled(model, "A dog runs.")).moves())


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


def test_a_conflict_is_found_before_any_image(fast):
    with pytest.raises(RaycapError, match="is also banned"):
        fast[0].check_settings(SETTINGS.updated(ban="dog", require="Dog"))
