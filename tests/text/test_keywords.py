import pytest

from raycap.text.decompose import Decomposition
from raycap.text.parsers import keywords
from raycap.text.tokens import normalise


def flat(text):
    return Decomposition.flat(normalise(text))


@pytest.mark.parametrize(
    ("caption", "expected"),
    [
        ("A brown dog runs through the snow", ["dog", "snow"]),
        ("A group of people stand in front of a building", ["people", "building"]),
        ("A dog chases another dog", ["dog"]),
        ("A woman sits in a café with her laptop", ["woman", "café", "laptop"]),
        ("Ein Hund auf einer Wiese", ["hund", "wiese"]),
        ("", []),
    ],
)
def test_keywords_are_the_things_named(caption, expected):
    assert keywords(flat(caption)) == expected


def test_a_paragraph_is_read_by_sentence():
    paragraph = Decomposition.paragraph([flat("a boy holds a kite"), flat("the sky is blue")])
    assert keywords(paragraph) == ["boy", "kite", "sky"]
