import itertools
import math
from collections import Counter

import pytest
import torch

from raycap.models.generation import search as search_module
from raycap.models.generation.config import PAD, GenerationConfig, SpecialTokens
from raycap.models.generation.search import (
    NucleusSampler,
    _largest,
    beam_search,
    ensemble_of,
    sample,
)

# Not the ids of skeleton_key: a subword tokeniser has its own, and 0 may be an ordinary token.
END, START, UNKNOWN = 5, 3, 1
TOKENS = SpecialTokens(END, (START, UNKNOWN))
WORDS = [0, 2, 4]
SIZE = 6


def repeats(words, size):
    """How many runs of `size` words have occurred before."""
    runs = [tuple(words[start : start + size]) for start in range(len(words) - size + 1)]
    return len(runs) - len(set(runs))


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


def begin(model, groups):
    return model, model.start(torch.arange(groups)), torch.full((groups,), START)


def listed(found):
    rows = found.sequences.flatten(0, 1).tolist()
    return [tuple(w for w in row if w != PAD) for row in rows], found.scores.flatten().tolist()


def search(model, groups, beam, keep=1, **rules):
    return listed(beam_search(*begin(model, groups), beam, GenerationConfig(TOKENS, **rules), keep))


def plain_search(model, group, beam, gamma, max_length, min_length):
    """One sequence, with lists, sorting, and no early stop."""
    live, ended = [(0.0, ())], []
    for length in range(max_length + 1):
        longer = [
            (score + model.log_p(group, words)[word] + gamma, (*words, word))
            for score, words in live
            for word in WORDS
        ]
        ending = [(score + model.log_p(group, words)[END], words) for score, words in live]
        if length >= min_length:
            ended += [one for one in sorted(longer + ending, reverse=True)[:beam] if one in ending]
        if length < max_length:
            live = sorted(longer, reverse=True)[:beam]
    return max(ended or live)


@pytest.mark.parametrize("gamma", [-1.0, 0.0, 0.9, 2.5])
@pytest.mark.parametrize(("beam", "min_length"), [(1, 0), (2, 1), (5, 0), (5, 1)])
def test_batched_search_equals_the_plain_one(beam, gamma, min_length):
    model, settings = (
        Table(),
        {"beam": beam, "gamma": gamma, "max_length": 6, "min_length": min_length},
    )
    words, scores = search(model, 12, **settings)
    plain = [plain_search(model, group, **settings) for group in range(12)]
    assert words == [sequence for _, sequence in plain]
    assert scores == pytest.approx([score for score, _ in plain], abs=1e-4)


@pytest.mark.parametrize("gamma", [-1.0, 0.0, 0.9])
def test_dropping_settled_groups_late_as_on_a_gpu_changes_nothing(gamma, monkeypatch):
    settings = {"beam": 3, "gamma": gamma, "max_length": 9}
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
    words, _ = search(model, 6, beam=200, gamma=gamma, max_length=3)
    assert words == [max(everything, key=lambda w: score(group, w)) for group in range(6)]


@pytest.mark.parametrize("beam", [1, 3, 50])
def test_the_unknown_and_start_tokens_never_come_out(beam):
    words, _ = search(Table({UNKNOWN: 20, START: 20}), 8, beam=beam, gamma=20, max_length=3)
    assert {word for sequence in words for word in sequence} == set(WORDS)


def test_when_no_beam_ends_the_best_unfinished_one_is_returned():
    model = Table({END: -math.inf})
    words, scores = search(model, 4, beam=3, gamma=0, max_length=5)
    assert words == [plain_search(model, group, 3, 0, 5, 0)[1] for group in range(4)]
    assert all(len(sequence) == 5 for sequence in words)
    assert all(map(math.isfinite, scores))


def test_search_stops_once_no_live_beam_can_win():
    model = Table({END: 12})
    assert search(model, 4, beam=3, gamma=0.1, max_length=16)[0] == [()] * 4
    assert model.steps == 1


def eq_7(log_p, words, gamma):
    return sum(log_p(words[:i])[word] for i, word in enumerate([*words, END])) + gamma * len(words)


def sequences(most):
    return [words for n in range(most + 1) for words in itertools.product(WORDS, repeat=n)]


@pytest.mark.parametrize("no_repeat", [0, 1, 2, 3])
def test_a_wide_beam_finds_the_n_best_that_repeat_nothing(no_repeat):
    model = Table()
    allowed = [words for words in sequences(4) if not (no_repeat and repeats(words, no_repeat))]
    words, scores = search(model, 3, beam=400, keep=5, gamma=2, max_length=4, no_repeat=no_repeat)
    for group in range(3):
        score = {x: eq_7(lambda so_far, g=group: model.log_p(g, so_far), x, 2) for x in allowed}
        best, mine = sorted(score, key=score.get, reverse=True)[:5], slice(5 * group, 5 * group + 5)
        assert words[mine] == best
        assert scores[mine] == pytest.approx([score[x] for x in best], abs=1e-4)


def test_an_ensemble_searches_the_mean_of_its_members_probabilities():
    one, other = Table(), Table({4: 1})

    def mean(so_far):
        pairs = zip(one.log_p(0, so_far), other.log_p(7, so_far), strict=True)
        return [math.log((math.exp(a) + math.exp(b)) / 2) for a, b in pairs]

    states = [one.start(torch.tensor([0])), other.start(torch.tensor([7]))]
    start = (*ensemble_of([one, other], states), torch.tensor([START]))
    words, scores = listed(beam_search(*start, 200, GenerationConfig(TOKENS, 1.5, 3), keep=3))
    assert words == sorted(sequences(3), key=lambda x: -eq_7(mean, x, 1.5))[:3]
    assert scores == pytest.approx([eq_7(mean, x, 1.5) for x in words], abs=1e-4)


@pytest.mark.parametrize(("gamma", "top_p", "temperature"), [(0, 1, 1), (1, 0.7, 1), (-1, 0.9, 2)])
def test_samples_come_as_often_as_the_nucleus_says(gamma, top_p, temperature):
    model, count = Table(), 3000

    def chances(group, so_far):
        log_p = model.log_p(group, so_far)
        odds = {w: math.exp((log_p[w] + gamma * (w != END)) / temperature) for w in [END, *WORDS]}
        kept = {}
        for word in sorted(odds, key=odds.get, reverse=True):
            if sum(kept.values()) < top_p * sum(odds.values()):
                kept[word] = odds[word]
        return Counter({word: odd / sum(kept.values()) for word, odd in kept.items()})

    torch.manual_seed(0)
    found = sample(
        *begin(model, 2),
        count,
        GenerationConfig(TOKENS, gamma, 2),
        NucleusSampler(top_p, temperature),
    )
    words, scores = listed(found)
    for group in range(2):
        drawn = Counter(words[group * count : (group + 1) * count])
        for x in sequences(2):
            chance = math.prod(chances(group, x[:i])[w] for i, w in enumerate([*x, END][:2]))
            assert drawn[x] / count == pytest.approx(chance, abs=0.03 if chance else 0)
    expected = [eq_7(lambda so_far: model.log_p(1, so_far), x, gamma) for x in words[-50:]]
    assert scores[-50:] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("steps_between_drops", [1, 4])
def test_samples_keep_to_the_rules(steps_between_drops, monkeypatch):
    monkeypatch.setitem(search_module._STEPS_BETWEEN_DROPS, "cpu", steps_between_drops)
    torch.manual_seed(0)
    model, rules = Table({UNKNOWN: 9}), GenerationConfig(TOKENS, 0.5, 9, min_length=2, no_repeat=2)
    words, scores = listed(sample(*begin(model, 5), 20, rules, NucleusSampler()))
    assert {word for x in words for word in x} == set(WORDS)
    assert min(map(len, words)) == 2 < 6 < max(map(len, words))
    assert not any(repeats(x, 2) for x in words)
    for n, (x, score) in enumerate(zip(words, scores, strict=True)):
        assert score == pytest.approx(
            eq_7(lambda y, n=n: model.log_p(n // 20, y), x, 0.5), abs=1e-3
        )
