import itertools
import math

import pytest
import torch

from raycap.models import search as search_module
from raycap.models.search import _largest, beam_search
from raycap.text.vocabulary import END, PAD, START, UNKNOWN

WORDS = [3, 4, 5]
SIZE = 6


class Table:
    """A sequence model whose logits are a random function of its group and whole history."""

    def __init__(self, bias=()):
        self.bias = torch.zeros(SIZE)
        for token, value in dict(bias).items():
            self.bias[token] = value
        self.steps = 0

    def logits(self, history):
        generator = torch.Generator().manual_seed(hash(history) % 2**31)
        return 1.5 * torch.randn(SIZE, generator=generator) + self.bias

    def start(self, condition):
        return [[(int(group),)] for group in condition]

    def step(self, state, words):
        self.steps += 1
        fed = iter(words.tolist())
        state = [[(*history, next(fed)) for history in group] for group in state]
        return torch.stack([self.logits(history) for group in state for history in group]), state

    def reorder(self, state, groups, parents):
        pairs = zip(groups.tolist(), parents.tolist(), strict=True)
        return [[state[group][row] for row in rows] for group, rows in pairs]

    def log_p(self, group, words):
        return self.logits((group, START, *words)).log_softmax(0).tolist()


def search(model, groups, **settings):
    found = beam_search(model, torch.arange(groups), **settings)
    words = [tuple(word for word in row if word != PAD) for row in found.words.tolist()]
    return words, found.scores.tolist()


def plain_search(model, group, beam, gamma, max_words, min_words):
    """One sequence, with lists, sorting, and no early stop."""
    live, ended = [(0.0, ())], []
    for length in range(max_words + 1):
        longer = [
            (score + model.log_p(group, words)[word] + gamma, (*words, word))
            for score, words in live
            for word in WORDS
        ]
        ending = [(score + model.log_p(group, words)[END], words) for score, words in live]
        if length >= min_words:
            ended += [one for one in sorted(longer + ending, reverse=True)[:beam] if one in ending]
        if length < max_words:
            live = sorted(longer, reverse=True)[:beam]
    return max(ended or live)


@pytest.mark.parametrize("gamma", [-1.0, 0.0, 0.9, 2.5])
@pytest.mark.parametrize(("beam", "min_words"), [(1, 0), (2, 1), (5, 0), (5, 1)])
def test_batched_search_equals_the_plain_one(beam, gamma, min_words):
    model, settings = (
        Table(),
        {"beam": beam, "gamma": gamma, "max_words": 6, "min_words": min_words},
    )
    words, scores = search(model, 12, **settings)
    plain = [plain_search(model, group, **settings) for group in range(12)]
    assert words == [sequence for _, sequence in plain]
    assert scores == pytest.approx([score for score, _ in plain], abs=1e-4)


@pytest.mark.parametrize("gamma", [-1.0, 0.0, 0.9])
def test_dropping_settled_groups_late_as_on_a_gpu_changes_nothing(gamma, monkeypatch):
    settings = {"beam": 3, "gamma": gamma, "max_words": 9}
    at_once = search(Table(), 12, **settings)
    monkeypatch.setitem(search_module._STEPS_BETWEEN_DROPS, "cpu", 4)
    assert search(Table(), 12, **settings) == at_once


@pytest.mark.parametrize("size", [7, 1280, 1343, 9500])
def test_the_largest_by_blocks_are_those_of_topk(size):
    values = torch.randn(4, 3, size, generator=torch.Generator().manual_seed(size))
    values[0, :, -3:] += 9  # After the last whole block.
    values[1, :, :6] += 9  # All in one block.
    values[2, :, :2] = -math.inf
    torch.testing.assert_close(_largest(values, 5), tuple(values.topk(5)))


@pytest.mark.parametrize("gamma", [-0.5, 0.0, 1.5])
def test_a_wide_beam_finds_the_exhaustive_optimum_of_eq_7(gamma):
    model = Table()

    def score(group, words):
        steps = (model.log_p(group, words[:i])[word] for i, word in enumerate([*words, END]))
        return sum(steps) + gamma * len(words)

    everything = [words for n in range(4) for words in itertools.product(WORDS, repeat=n)]
    words, _ = search(model, 6, beam=200, gamma=gamma, max_words=3)
    assert words == [max(everything, key=lambda w: score(group, w)) for group in range(6)]


@pytest.mark.parametrize("beam", [1, 3, 50])
def test_the_unknown_and_start_tokens_never_come_out(beam):
    words, _ = search(Table({UNKNOWN: 20, START: 20}), 8, beam=beam, gamma=20, max_words=3)
    assert {word for sequence in words for word in sequence} == set(WORDS)


def test_when_no_beam_ends_the_best_unfinished_one_is_returned():
    model = Table({END: -math.inf})
    words, scores = search(model, 4, beam=3, gamma=0, max_words=5)
    assert words == [plain_search(model, group, 3, 0, 5, 0)[1] for group in range(4)]
    assert all(len(sequence) == 5 for sequence in words)
    assert all(map(math.isfinite, scores))


def test_search_stops_once_no_live_beam_can_win():
    model = Table({END: 12})
    assert search(model, 4, beam=3, gamma=0.1, max_words=16)[0] == [()] * 4
    assert model.steps == 1
