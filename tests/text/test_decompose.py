import pytest

from raycap.text.decompose import TRAILING_WORDS, decompose, with_trailing_attributes
from raycap.text.parsers import load_parser
from raycap.text.stanza_parser import noun_phrases
from tests.text.samples import random_texts, show


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a man in a red shirt climbs a rock", "[a man] [in a red shirt climbs] [a rock]"),
        (
            "a girl wearing a hat and jeans is running",
            "[a girl] [wearing a hat and jeans is] running",
        ),
        ("a man in a hat and a woman talk", "[a man] [in a hat and] [a woman] talk"),
        ("a man drinks a cup of coffee", "[a man] drinks [a cup of coffee]"),
        ("a man in a boat is fishing", "[a man] in [a boat] is fishing"),
        ("a dog chases a man in a red shirt", "[a dog] chases [a man] in [a red shirt]"),
    ],
)
def test_clothes_and_amounts_become_attributes(text, expected):
    [parts] = load_parser("chunker").parse([text])
    assert show(with_trailing_attributes(parts)) == expected


def test_the_words_stay_and_only_listed_ones_leave_the_skeleton():
    texts = [f"a group of men in hats {text} with a cup of" for text in random_texts(100)]
    for before in load_parser("chunker").parse(texts):
        after = with_trailing_attributes(before)
        assert after.words() == before.words()
        assert set(before.skeleton) - set(after.skeleton) <= TRAILING_WORDS


@pytest.mark.parametrize(
    ("tagged", "expected"),
    [
        (
            "ein/DET sehr/ADV alter/ADJ mann/NOUN steht/VERB an/ADP der/DET ecke/NOUN",
            "[ein sehr alter mann] steht an [der ecke]",
        ),
        (
            "ein/DET roter/ADJ und/CCONJ gelber/ADJ ball/NOUN und/CCONJ hunde/NOUN",
            "[ein roter und gelber ball] und hunde",
        ),
        ("un/DET perro/NOUN negro/ADJ corre/VERB", "[un perro] [negro corre]"),
        ("un/DET perro/NOUN negro/ADJ", "[un perro] negro"),
        ("er/PRON ist/AUX nass/ADJ", "er ist nass"),
    ],
)
def test_universal_tags_give_attributes_on_either_side_of_a_noun(tagged, expected):
    words, tags = zip(*(item.split("/") for item in tagged.split()), strict=True)
    assert show(decompose(words, noun_phrases(tags), english=False)) == expected
