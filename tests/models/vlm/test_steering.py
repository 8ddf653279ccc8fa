"""The dials and the sentence limit, on made-up probabilities."""

import math

import pytest
import torch

from raycap.config import DecodeConfig
from raycap.models.generation.search import score_tokens
from raycap.models.vlm.decoding import Steering, token_roles
from raycap.text.word_counts import WordRoles
from tests.models.vlm.tiny import build

OUTPUTS = 400  # More than the tokenizer has tokens.


@pytest.fixture(scope="module")
def template():
    return build("idefics3")[1].template


def change(template, text, likeliest=" dog", roles=None, **settings):
    """What steering adds to each token after `text`, by the token's text."""
    roles = token_roles(template, (roles or WordRoles.shipped()).words)
    logits = torch.full((1, OUTPUTS), -6.0)
    logits[0, template.tokenizer.encode(likeliest)[0]] = -1
    settings = DecodeConfig(**{"skeleton_gamma": 0, "attribute_gamma": 0} | settings)
    config = Steering(template, roles, settings, max_tokens=100).generation_config
    so_far = torch.tensor([template.encode(text)[:-1]])
    after = score_tokens(logits, so_far, torch.zeros(1), config)
    [added] = after - logits.log_softmax(-1)
    return lambda token: float(added[template.tokenizer.encode(token)[0]])


def test_each_dial_pays_its_own_words(template):
    objects = change(template, "A", skeleton_gamma=1)
    details = change(template, "A", attribute_gamma=1)
    assert objects(" grass") > 0.7 > 0.3 > objects(" small")
    assert details(" small") > 0.7 > 0.3 > details(" grass")
    assert objects("<end>") == objects(",") == details("<end>") == 0
    assert objects("<image>") == -torch.inf


def test_a_repeated_word_earns_nothing_and_a_loop_costs(template):
    looped = change(template, "A man with a ball with a", skeleton_gamma=1.5)
    assert looped(" man") == 0 and looped(" ball") < -1.5 < 1 < looped(" grass")
    assert change(template, "A man with a ball with a")(" ball") == 0
    assert change(template, "A man", skeleton_gamma=-1)(" man") < -0.7


def test_the_bonus_fades_before_the_limit(template):
    assert change(template, "A" + " dog" * 70, skeleton_gamma=1.5)(" grass") == 0


def test_without_a_parser_one_dial_pays_every_word(template):
    counts = {"skeleton": {"hund": 30, "grass": 1, "der": 20}, "attributes": {"small": 2}}
    roles = WordRoles.of_captions(counts, flat=True)
    paid = change(template, "A", roles=roles, skeleton_gamma=1)
    assert not roles.english and paid(" small") == paid(" grass") == 1


@pytest.mark.parametrize(
    ("text", "likeliest", "ends"),
    [
        ("A dog runs.", " It", True),
        ("A dog runs", ".", False),
        ("It is 3.", "5", False),
        ("It is 3.", " It", True),
        ("It is Mr.", " dog", False),
    ],
)
def test_the_last_sentence_forces_the_end(template, text, likeliest, ends):
    found = change(template, text, likeliest, sentences=1)
    # From its log-probability among the made-up logits up to 0.
    certain = math.log(OUTPUTS - 1 + math.exp(5))
    assert (found("<end>") == pytest.approx(certain) and found(likeliest) == -torch.inf) == ends
    assert change(template, text, likeliest, sentences=2)(likeliest) == 0
