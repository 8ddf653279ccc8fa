import pytest

from raycap.metrics import java

pytestmark = pytest.mark.jars


def test_ptb_tokens_stay_with_their_captions():
    texts = ["The man's hat,\nis red.", "", "...", "A dog\u2028doesn't run\r"]
    assert java.ptb_tokenize(texts) == [
        ["the", "man", "'s", "hat", "is", "red"],
        [],
        [],
        ["a", "dog", "does", "n't", "run"],
    ]


def test_meteor_equals_pycocoevalcaps():
    from pycocoevalcap.meteor.meteor import Meteor

    guesses = {0: ["a dog runs on grass"], 1: ["two cats sleeping"]}
    truths = {0: ["a puppy is running on the grass", "a dog"], 1: ["the cat sleeps"]}
    ours = java.meteor(
        [texts[0].split() for texts in guesses.values()],
        [[text.split() for text in texts] for texts in truths.values()],
    )
    assert 0 < ours == Meteor().compute_score(truths, guesses)[0]
