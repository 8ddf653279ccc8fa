import pytest

from raycap.text.tokens import normalise, normalise_token, tokenize
from tests.text.samples import AWKWARD, random_texts


@pytest.mark.parametrize(
    ("caption", "words"),
    [
        ("A Heron, wading.", "a heron wading"),
        ("the cook's hat", "the cook 's hat"),
        ("the cook 's hat .", "the cook 's hat"),
        ("the cook\u2019s \u201cbest\u201d hat", "the cook 's best hat"),
        ("the cooks' hats", "the cooks hats"),
        ("It isn't, can't and cannot", "it is n't ca n't and can not"),
        ("a well-worn T-shirt - torn--badly", "a well-worn t-shirt torn badly"),
        ("1,000 cups at $5.50, 50% off by 3:30", "1,000 cups at $ 5.50 50 % off by 3:30"),
        ("Mr. Li's U.S. map (red/blue)", "mr. li 's u.s. map red/blue"),
        ("five o'clock, ma'am", "five o'clock ma'am"),
        ("Cafe\u0301 co\u00adop", "café coop"),
        ("Собака бежит!", "собака бежит"),
        ("कुत्ता दौड़ता है।", "कुत्ता दौड़ता है"),
        ("一只狗。", "一 只 狗"),
        ("a\0dog\ud83d🐕", "a dog"),
    ],
)
def test_normalise(caption, words):
    assert normalise(caption) == words.split()


def test_tokenize_keeps_case_and_punctuation():
    assert tokenize("A tall, wet dog's tail.") == [
        "A",
        "tall",
        ",",
        "wet",
        "dog",
        "'s",
        "tail",
        ".",
    ]


def test_normalise_is_idempotent_and_agrees_with_tokenize():
    for text in AWKWARD + random_texts(20_000):
        words = normalise(text)
        assert normalise(" ".join(words)) == words, ascii(text)
        assert [
            normalise_token(token) for token in tokenize(text) if normalise_token(token)
        ] == words
