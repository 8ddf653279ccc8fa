"""The constraints as settings and as rules on text, and their search against exhaustive search."""

import itertools
import math
import random
from collections import Counter
from dataclasses import dataclass, replace

import pytest
import torch

from raycap.config import DecodeConfig
from raycap.errors import RaycapError
from raycap.models.generation.config import GenerationConfig
from raycap.models.generation.constrained_search import (
    ABRUPTNESS,
    LIKELY_ENDING,
    ConstrainedSearch,
    PartialCaption,
)
from raycap.models.generation.constraints import Constraints, dangles
from raycap.models.generation.search import NucleusSampler
from raycap.recipes import load_config
from tests.models.test_generation import END, TOKENS, WORDS, Table, begin


def settings(**given):
    return DecodeConfig().updated(**given)


def test_commas_part_phrases_but_not_numbers():
    given = settings(ban=["man, red  shirt,", "1,000", "man"], require="dog", prefix=" A  photo ")
    assert (given.ban, given.require) == (("man", "red shirt", "1,000"), ("dog",))
    assert given.prefix == "A photo" and given.constraints == ["ban", "require", "prefix"]
    assert given.updated(ban=[], require="", prefix="") == DecodeConfig()


@pytest.mark.parametrize(
    "typed",
    [
        "kites; red flowers",
        "kites\nred flowers\n",
        "\ufeffkites\r\n\r\nred flowers\r\n",
        "kites\tred flowers",
        "kites\uff0cred flowers\u3001",
        "\"kites\", 'red flowers'",
        "- kites\n- \u201cred flowers\u201d",
        "1. kites\n2) red flowers",
    ],
)
def test_a_list_is_read_as_people_type_it(typed):
    given = settings(ban=typed, require=[typed])
    assert given.ban == given.require == ("kites", "red flowers")


def test_they_change_a_fingerprint_only_when_set_and_never_reach_training_samples():
    assert not {"max_chars", "ban", "require", "prefix"} & DecodeConfig().for_key().keys()
    assert settings(ban="a").for_key() != settings(ban="b").for_key()
    given = settings(max_chars=9, ban="a", require="b", prefix="c")
    assert given.for_sampling(1) == DecodeConfig().for_sampling(1)


def test_a_run_refuses_them():
    with pytest.raises(RaycapError, match=r"decode.max_chars: .* with --max-chars"):
        load_config("default", {"decode.max_chars": 50})


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"max_chars": 0}, "max_chars: Input should be greater"),
        ({"require": "a,b,c,d,e"}, "require: 5 words or phrases, and 4 is the most"),
        ({"ban": "x" * 61}, "61 characters, and 60 is the most"),
        ({"ban": "?!"}, "holds no word"),
        ({"prefix": "a\x00"}, "cannot be printed"),
        ({"ban": "dog", "require": "dog"}, "require: 'dog' is also banned"),
        ({"ban": "RED", "require": "red hat"}, "'red hat' holds 'RED', which is also banned"),
        ({"ban": "photo", "prefix": "A Photo of"}, "prefix: 'A Photo of' holds 'photo'"),
        ({"max_chars": 5, "prefix": "A photo"}, "5 is less than the start's 7 characters"),
        ({"max_chars": 10, "prefix": "A photo", "require": "dog"}, "no room .* take 11"),
    ],
)
def test_what_cannot_hold_is_named(given, message):
    with pytest.raises(RaycapError, match=message):
        Constraints(settings(**given))


@pytest.mark.parametrize(
    ("given", "allowed", "refused"),
    [
        ({"ban": "man"}, ["A mango.", "A woman."], ["A MAN.", "A man's hat", "A m\u00adan"]),
        ({"ban": "kite"}, ["A kitesurfer."], ["A kite.", "Two Kites."]),
        ({"ban": "puppy;bus;man;knife"}, ["Mend"], ["puppies", "buses", "men", "knives"]),
        ({"ban": "red shoe, a, it"}, ["Reds shoe as its"], ["Red shoes"]),
        ({"ban": "red hat"}, ["A red old hat"], ["A Red  hat.", "A red-hat"]),
        ({"ban": "isn't"}, ["It is"], ["It isn\u2019t", "it is n't"]),
        ({"ban": "STRASSE"}, ["Eine Hauptstraße"], ["Eine Straße"]),
        ({"ban": "犬"}, ["猫が走る。"], ["白い犬が走る。"]),
        ({"require": "red hat,red"}, ["A Red hat."], ["Red hats", "It is red. Hat"]),
        ({"prefix": "A man"}, ["A man's hat", "A man"], ["A mango", "a man runs"]),
        ({"prefix": "Alt: A", "plain": True}, ["alt a dog"], ["Alt: A dog"]),
        ({"max_chars": 6, "prefix": "A dog", "require": "dog"}, ["A dog."], ["A dog ."]),
    ],
)
def test_rules_on_text(given, allowed, refused):
    assert list(filter(Constraints(settings(**given)).allow, allowed + refused)) == allowed


def test_a_sentence_does_not_end_on_a_function_word():
    texts = ["A dog in a.", "A dog and", "A dog,", "", "A dog runs.", "a dog"]
    assert list(map(dangles, texts)) == [True] * 4 + [False] * 2


@dataclass(frozen=True)
class Numbers(PartialCaption):
    """A token costs its own value plus one, and `phrase` must occur."""

    phrase: tuple
    budget: int
    tokens: tuple = ()

    @property
    def is_met(self):
        size = len(self.phrase)
        return any(self.tokens[n : n + size] == self.phrase for n in range(len(self.tokens)))

    @property
    def partition(self):
        return int(not self.is_met), None

    def longer(self, *more):
        tokens = self.tokens + more
        return replace(self, tokens=tokens) if sum(tokens) + len(tokens) <= self.budget else None

    def follow(self, token):
        return self.longer(token)

    def moves(self):
        return [] if self.is_met else [(tuple(zip(self.phrase)), self.longer(*self.phrase))]

    def may_end(self):
        return self.is_met


def exhaustive(model, group, caption, gamma, longest=4):
    """Each allowed sequence's rank and score."""
    found = {}
    for words in (x for n in range(longest + 1) for x in itertools.product(WORDS, repeat=n)):
        if (whole := caption.longer(*words)) and whole.is_met:
            steps = [model.log_p(group, words[:n])[x] for n, x in enumerate((*words, END))]
            score = sum(steps) + gamma * len(words)
            found[words] = score + ABRUPTNESS * min(steps[-1] - LIKELY_ENDING, 0), score
    return found


@pytest.mark.parametrize("seed", range(6))
def test_a_wide_search_is_exhaustive_and_a_narrow_one_keeps_the_rules(seed):
    rng, model = random.Random(seed), Table()
    gamma = rng.choice([-0.5, 0, 1.5])
    captions = [Numbers(tuple(rng.choices(WORDS, k=n)), rng.randint(4, 14)) for n in (1, 2, 2)]
    config = GenerationConfig(TOKENS, gamma, max_length=4)
    wide = ConstrainedSearch(captions, config, rows=600, keep=3).run(*begin(model, 3))
    narrow = ConstrainedSearch(captions, config, rows=3).run(*begin(model, 3))
    for group, caption in enumerate(captions):
        expected = exhaustive(model, group, caption, gamma)
        best = sorted(expected, key=expected.get, reverse=True)[:3]
        assert [beam.tokens for beam in wide[group]] == best
        assert bool(narrow[group]) == bool(expected)
        for beam in wide[group] + narrow[group]:
            assert (beam.rank, beam.score) == pytest.approx(expected[beam.tokens], abs=1e-4)


def test_samples_follow_the_model_given_the_constraints():
    model, caption, count = Table({END: 1}), Numbers((2,), 7), 400
    # Samples are drawn among the tokens that may be written.
    model.bias[list(TOKENS.suppressed)] = -50
    expected = {x: math.exp(rank) for x, (rank, _) in exhaustive(model, 0, caption, 0, 3).items()}
    torch.manual_seed(0)
    search = ConstrainedSearch(
        [caption] * count, GenerationConfig(TOKENS, 0, 3), 30, 1, NucleusSampler()
    )
    found = search.run(model, model.start([0] * count), begin(model, count)[2])
    drawn = Counter(best.tokens for best, *_ in found)
    assert len(drawn) > 2
    for words, weight in expected.items():
        assert drawn[words] / count == pytest.approx(weight / sum(expected.values()), abs=0.06)
