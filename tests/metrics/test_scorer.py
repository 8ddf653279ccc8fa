import pytest

from raycap.metrics.scorer import ValidationScorer
from raycap.text.parsers import load_parser

REFERENCES = [
    ["a black and white dog runs on the grass", "two small dogs chase a tennis ball"],
    ["a man in a red shirt plays tennis", "a man plays"],
    ["a dog runs"],
]


@pytest.fixture(scope="module")
def scorer():
    return ValidationScorer([load_parser("chunker").parse(group) for group in REFERENCES])


@pytest.mark.parametrize(
    ("text", "pairs"),
    [
        ("a red and black dog runs", {("red", "dogs"), ("black", "dogs")}),
        ("two dogs chase the tennis ball", {("two", "dogs"), ("tennis", "balls")}),
        ("a man plays tennis", set()),
        ("a dog is white", set()),
        ("a red zebra", {("red", "zebras")}),
        ("", set()),
    ],
)
def test_pairs_are_found_without_parsing(scorer, text, pairs):
    assert scorer.pairs.pairs(text.split()) == pairs


def test_the_score_is_the_mean_f_score_against_all_references_together(scorer):
    captions = ["a small red dog runs", "a man in a red shirt", "a dog runs"]
    scores = scorer.score([text.split() for text in captions])
    precision, recall = 1 / 2, 1 / 5
    assert scores["Pairs"] == pytest.approx((2 / (1 / precision + 1 / recall) + 1 + 0) / 3)
    assert scores["CIDEr+Pairs"] == scores["CIDEr"] + scores["Pairs"]


def test_an_attribute_on_the_wrong_object_earns_nothing(scorer):
    captions = ["a black ball and a tennis dog", "a red man in a shirt", "a dog"]
    assert scorer.score([text.split() for text in captions])["Pairs"] == 0
