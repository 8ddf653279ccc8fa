import re

import pytest

from raycap.text.decompose import decompose
from raycap.text.keyword_lists import cut_between_keywords
from raycap.text.parsers import load_parser
from raycap.text.tokens import normalise, tokenize


@pytest.mark.parametrize(
    "caption",
    [
        "Nurse Holding Tablet | Healthcare, Trust, Innovation",
        "1girl, solo, long hair, blue eyes, red, smile, white background",
        "Woman in red, fashion, style",
        "A dog runs on the beach. pet, happy, wet, summer fun",
        "golden; autumn; forest path",
        "Old barn #rustic #farm life",
    ],
)
def test_no_phrase_joins_two_keywords(caption):
    [parse] = load_parser("chunker").parse([caption])
    items = [" ".join(normalise(item)) for item in re.split("[,;|#]", caption)]
    assert parse.words() == normalise(caption)
    for before, word in zip(parse.attributes, parse.skeleton, strict=True):
        assert not before or any(" ".join([*before, word]) in item for item in items)


@pytest.mark.parametrize(
    ("caption", "phrase"),
    [
        ("A big, brown dog runs", (0, 4)),
        ("a large, brown, furry dog", (0, 5)),
        ("a man with long, dark, curly hair", (3, 7)),
        ("Blue, white, and green bus at a stop", (0, 5)),
        ("Two young, white males are outside", (0, 4)),
    ],
)
def test_adjectives_stay_with_their_noun(caption, phrase):
    assert cut_between_keywords(tokenize(caption), [phrase]) == [phrase]


def test_any_parsers_phrase_is_cut():
    phrases = cut_between_keywords(tokenize("sea, blue sky | sand"), [(0, 5)])
    parse = decompose(normalise("sea, blue sky | sand"), phrases)
    assert (parse.skeleton, parse.attributes[1]) == (["sea", "sky", "|", "sand"], ["blue"])
