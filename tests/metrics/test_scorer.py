import random

import pytest
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge

from raycap.metrics.rouge import RougeIndex
from raycap.metrics.scorer import METRICS, Scorer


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
    assert RougeIndex(references).score(candidates).tolist() == pytest.approx(expected, abs=1e-12)


def test_references_without_words_score_nothing():
    assert Scorer([[[]], [[]]]).score([["a"], []]) == pytest.approx(
        dict.fromkeys(METRICS, 0), abs=1e-3
    )


def test_empty_candidates_score_as_in_pycocoevalcap():
    references = [[["a", "dog"]], [["a", "red", "cat"]]]
    expected, _ = published([[], []], references)
    assert Scorer(references).score([[], []]) == pytest.approx(expected, abs=1e-9)
