import pytest

from raycap.jvm import fetch_jars
from raycap.text.parsers import load_parser
from raycap.text.tokens import normalise
from raycap.text.trees import Tree, TreeParser
from tests.text.samples import AWKWARD, random_texts, show


class Counting(TreeParser):
    def __init__(self, cached):
        super().__init__(cached)
        self.asked = []

    def trees(self, sentences):
        self.asked += map(" ".join, sentences)
        return [Tree(tokens, ["JJ"] * len(tokens), [(0, len(tokens))]) for tokens in sentences]


def test_the_cache_keeps_the_latest_parses_and_no_more():
    parser = Counting(cached=2)
    for batch in (["red dog", "old cat", "red dog"], ["red dog"], ["big boat"], ["red dog"]):
        assert list(map(show, parser.parse(batch))) == [f"[{text}]" for text in batch]
    parser.parse(["old cat"])
    assert parser.asked == ["red dog", "old cat", "big boat", "old cat"]


def test_long_text_is_parsed_in_pieces_even_with_a_small_cache():
    [parse] = Counting(cached=1).parse(["red " * 60 + "dog. " + "old " * 60 + "cat"])
    assert parse.skeleton == ["dog", "cat"]


@pytest.mark.jars
@pytest.mark.parametrize("name", ["corenlp", "corenlp-sr"])
def test_corenlp_parses_any_text_and_keeps_in_step(name):
    fetch_jars(name)
    short = [text for text in AWKWARD + random_texts(40) if len(text) < 100]
    texts = ["q", "(a) [b]", "Dogs run. Cats sit.", *short, "A small red boat is on the lake."]
    parses = load_parser(name).parse(texts)
    assert [parse.words() for parse in parses] == list(map(normalise, texts))
    assert show(parses[-1]) == "[a small red boat] is on [the lake]"
