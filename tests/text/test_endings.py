import pytest

from raycap.text.sentences import whole_sentences


@pytest.mark.parametrize(
    ("text", "first"),
    [
        (" A dog runs. It is brown.", "A dog runs."),
        ("A dog runs . It is brown .", "A dog runs ."),
        ("Mr. J. Doe is 1.8 m tall! He waves.", "Mr. J. Doe is 1.8 m tall!"),
        ('A sign says "Stop. Go home." It is red.', 'A sign says "Stop. Go home."'),
        ('A 27" screen. "Hello", it says.', 'A 27" screen.'),
        ('A dog. "Sit", says a man.', "A dog."),
        ("1. A dog.\n2. A cat.", "1. A dog."),
        ("犬が走る。猫が見る。", "犬が走る。"),
        ("a dog on grass", "a dog on grass"),
    ],
)
def test_the_first_sentence(text, first):
    assert whole_sentences(text, 1, was_cut=False) == first


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("A dog runs. It is brown. In the backgr", "A dog runs. It is brown."),
        ("A brown dog runs on grass, while a m", "A brown dog runs on grass."),
        ("A dog runs on the gr", "A dog runs."),
        ('A sign says "Keep off gr', 'A sign says "Keep off".'),
    ],
)
def test_a_text_that_was_cut_ends_at_a_sentences_end(text, kept):
    assert whole_sentences(text, 6, was_cut=True) == kept
    assert whole_sentences(text, 6, was_cut=False) == text
