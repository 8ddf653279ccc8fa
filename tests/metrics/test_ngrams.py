import itertools
import os
import random
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge

from raycap.metrics.coco_eval import compute_metrics
from raycap.metrics.scorer import (
    METRICS,
    FlatReferences,
    NgramIndex,
    NgramWeights,
    Scorer,
    score_in_parts,
)


def published(candidates, references):
    guesses = {i: [" ".join(words)] for i, words in enumerate(candidates)}
    truths = {i: [" ".join(words) for words in group] for i, group in enumerate(references)}
    bleu, rouge, cider = (m.compute_score(truths, guesses) for m in (Bleu(4), Rouge(), Cider()))
    return dict(zip(METRICS, [*bleu[0], rouge[0], cider[0]], strict=True)), cider[1]


@pytest.mark.parametrize("seed", range(40))
def test_scores_equal_pycocoevalcaps(seed):
    rng = random.Random(seed)
    words = [f"w{i}" for i in range(rng.choice([2, 5, 30]))]
    longest = rng.choice([2, 6, 14, 90])

    def sentence(shortest, extra=()):
        return rng.choices([*words, *extra], k=rng.randint(shortest, longest))

    images = rng.choice([1, 2, 25])
    references = [[sentence(1) for _ in range(rng.randint(1, 5))] for _ in range(images)]
    scorer = Scorer(references)
    for _ in range(2):  # The index must serve a second set of candidates too.
        candidates = [rng.choice([sentence(0, ["new", "odd"]), group[0]]) for group in references]
        expected, each_cider = published(candidates, references)
        assert scorer.score(candidates) == pytest.approx(expected, abs=1e-9, rel=0)
        assert scorer.index.score(candidates)[1] == pytest.approx(each_cider, abs=1e-9, rel=0)


@pytest.mark.parametrize("longest", [1, 63, 64, 65, 130])
def test_indexed_rouge_equals_pycocoevalcaps_around_the_width_of_an_integer(longest):
    rng = random.Random(longest)
    candidates = [rng.choices("abcx", k=length) for length in (longest, longest, 0, 1)]
    references = [[rng.choices("abc", k=length) for length in (0, 5, 70)] for _ in candidates]
    references[0].append(candidates[0])
    expected = [
        Rouge().calc_score([" ".join(words)], [" ".join(one) for one in group if one])
        for words, group in zip(candidates, references, strict=True)
    ]
    assert Scorer(references).rouge.score(candidates).tolist() == pytest.approx(expected, abs=1e-12)


def test_references_without_words_score_nothing():
    assert Scorer([[[]], [[]]]).score([["a"], []]) == pytest.approx(
        dict.fromkeys(METRICS, 0), abs=1e-3
    )


def test_empty_candidates_score_as_in_pycocoevalcap():
    references = [[["a", "dog"]], [["a", "red", "cat"]]]
    expected, _ = published([[], []], references)
    assert Scorer(references).score([[], []]) == pytest.approx(expected, abs=1e-9)


def test_words_that_the_weights_lack_match_only_themselves():
    weights = NgramWeights([[["a", "dog"]], [["a", "cat"]]])
    index = NgramIndex([[["an", "owl"]], [["one", "bat"]]], weights)
    assert index.compare([["an", "owl"]] * 2)[1] == pytest.approx([5, 0])


def corpus(images, longest=12):
    rng, words = random.Random(0), [f"w{number}" for number in range(12)]
    texts = [
        [rng.choices(words, k=rng.randrange(longest)) for _ in range(4)] for _ in range(images)
    ]
    return [[*some[0], "unseen"][:7] for some in texts], [x[rng.randint(1, 3) :] for x in texts]


@pytest.mark.parametrize("longest", [1, 3, 12])
def test_scoring_in_parts_equals_the_whole_index(monkeypatch, longest):
    guesses, truths = corpus(60, longest)
    guesses[5], guesses[9] = guesses[5] * 80, []
    whole_counts, whole_cider = NgramIndex(truths).compare(guesses)
    monkeypatch.setattr("raycap.metrics.scorer._IMAGES_AT_ONCE", 7)
    counts, cider, rouge = score_in_parts(guesses, truths)
    assert np.array_equal(counts, whole_counts) and cider == pytest.approx(whole_cider, abs=1e-12)
    assert np.array_equal(rouge, Scorer(truths).rouge.score(guesses))


def test_scores_are_rounded_alike_in_every_process():
    guesses, truths = corpus(60)
    code = "from raycap.metrics.scorer import NgramIndex;"
    code += f"print(NgramIndex({truths}).score({guesses})[1].tolist())"
    printed = subprocess.check_output(
        [sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": "random"}, text=True
    )
    assert printed.strip() == str(NgramIndex(truths).score(guesses)[1].tolist())


def test_memory_for_each_reference_word_is_small_even_beside_a_long_result(monkeypatch):
    monkeypatch.setattr("raycap.metrics.scorer._IMAGES_AT_ONCE", 100)
    guesses, truths = corpus(2000, longest=40)
    guesses[0] = ["w1"] * 5000
    texts = list(map(" ".join, guesses)), [list(map(" ".join, some)) for some in truths]
    tracemalloc.start()
    try:
        compute_metrics(*texts, tools=(), without_a=False)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 80 * sum(len(words) for some in truths for words in some)


def test_no_two_orders_of_the_same_words_share_a_hash():
    phrases = [list(words) for words in itertools.product("abcdefghijkl", repeat=4)]
    *_, (hashes, _) = FlatReferences([phrases]).ngrams()
    assert len(set(hashes.tolist())) == len(phrases)
