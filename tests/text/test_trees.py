import pytest

from raycap.jvm import fetch_jars
from raycap.text.decompose import decompose
from raycap.text.parsers import load_parser
from raycap.text.tokens import normalise
from raycap.text.trees import Tree, TreeParser, read_tree, repair_phrases
from tests.text.samples import AWKWARD, random_texts, show

SHAPES = {
    "[a small boat] floats on [the lake]": "(S (NP (DT A) (JJ small) (NN boat)) (VP (VBZ floats)"
    " (PP (IN on) (NP (DT the) (NN lake)))) (. .))",
    "[a man] and woman": "(NP (DT a) (NN man) (CC and) (NN woman))",
    "[a red hat] and [blue scarf]": "(NP (DT a) (JJ red) (NN hat) (CC and) (JJ blue) (NN scarf))",
    "[a hat] scarf and coat": "(NP (DT a) (NN hat) (, ,) (NN scarf) (CC and) (NN coat))",
    "[a black and white dog]": "(NP (DT a) (NN black) (CC and) (JJ white) (NN dog))",
    "[a red and green kite]": "(NP (NP (DT a) (NN red)) (CC and) (NP (JJ green) (NN kite)))",
    "[a tall thin man]": "(NP (DT a) (JJ tall) (, ,) (JJ thin) (NN man))",
    "[a tan dog] jumping": "(NP (DT a) (JJ tan) (NN dog) (NN jumping))",
    "[a girl] playing chess": "(NP (DT a) (NN girl) (VBG playing) (NN chess))",
    "[a brown horse] jumps": "(NP (DT a) (JJ brown) (NN horse) (NNS jumps))",
    "[two dogs] play": "(NP (CD two) (NNS dogs) (NN play))",
    "[a plastic bag]": "(S (NP (DT a) (NN plastic)) (VP (VB bag)))",
    "[a dark haired boy]": "(S (NP (DT a) (NN dark)) (VP (VBD haired) (NP (NN boy))))",
    "[a man] rowing [a boat]": "(NP (DT a) (NN man) (S (VBG rowing) (NP (DT a) (NN boat))))",
    "[a straw hat] and boots": "(NP (DT a) (NN straw) (NX (NX (NN hat)) (CC and)"
    " (NX (NNS boots))))",
    "[a brick building]": "(NP (DT a) (NN brick) (NN building))",
    "[the man 's hat]": "(NP (NP (DT the) (NN man) (POS 's)) (NN hat))",
    "[the girl 's red hat]": "(NP (NP (DT the) (NN girl) (POS 's)) (NP (JJ red) (NN hat)))",
    "[a man] holds [a cup] while walking": "(S (NP (DT a) (NN man)) (VP (VBZ holds)"
    " (NP (DT a) (NN cup) (NN while)) (VP (VBG walking))))",
    "on [the old bridge]": "(FRAG (PP (IN on) (NP (DT the) (JJ old) (NN bridge))))",
}


@pytest.mark.parametrize("wanted", SHAPES)
def test_shape_from_a_tree(wanted):
    assert show(decompose(*repair_phrases(read_tree(f"(ROOT {SHAPES[wanted]})")))) == wanted


@pytest.mark.parametrize("wanted", SHAPES)
def test_shape_through_the_chunker_in_any_case(wanted):
    text = " ".join(read_tree(SHAPES[wanted]).tokens).rstrip(" .")
    parses = load_parser("chunker").parse([text.lower(), text.upper(), text.title() + "."])
    assert [show(parse) for parse in parses] == [wanted] * 3


def test_heads_are_guarded_whatever_the_parser_says():
    assert show(decompose(["a", "cup", "while"], [(0, 3)])) == "[a cup] while"
    assert show(decompose(["jo", "'s", "hat"], [(0, 2)])) == "[jo 's hat]"


def test_a_final_possessive_stays_so_that_no_word_is_lost():
    assert decompose(["at", "jo", "'s"], [(1, 3)]).words() == ["at", "jo", "'s"]


def test_treebank_markup_is_understood():
    tree = read_tree("( (S (NP-SBJ (-NONE- *)) (-LRB- -LRB-) (NP-TMP (DT this) (NN day))))")
    assert (tree.tokens, tree.phrases) == (["(", "this", "day"], [(1, 3)])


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
