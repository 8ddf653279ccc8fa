from collections import Counter

import pytest

from raycap.text.tokens import normalise
from raycap.text.word_counts import WordRoles, english_warning, is_english


def warning_for(text):
    return english_warning(Counter(normalise(text) * 10))


@pytest.mark.parametrize(
    "text",
    [
        "A heron stands in a pond. Two boys are playing with a kite.",
        "Happy businesswoman, laptop, modern office. Fresh salad closeup. Autumn forest road.",
        "Los Angeles skyline at night. Café terrace in Rio de Janeiro. Rear view of a cyclist.",
        "",
    ],
)
def test_english_passes(text):
    assert warning_for(text) is None


@pytest.mark.parametrize(
    "text",
    [
        "Ein Hund rennt durch das Gras. Zwei Kinder spielen am Strand.",
        "Un perro corre por la playa. Dos chicos juegan a la pelota.",
        "Un chien court dans l'herbe. Deux enfants jouent sur la plage.",
        "Um cachorro corre na praia. Duas meninas brincam no parque.",
        "一只狗在草地上跑。",
        "Собака бежит по траве.",
    ],
)
def test_other_languages_are_flagged(text):
    assert "--recipe flat" in warning_for(text)


def test_two_words_are_too_few_to_judge():
    assert english_warning({"el": 1, "capitan": 1}) is None


@pytest.mark.parametrize(
    ("text", "english"),
    [
        ("A brown dog runs on the grass.", True),
        ("McAvoy's iPad Pro on a desk in Zürich", True),
        ("sunset, beach, golden hour, bokeh, 35mm", True),
        ("Ein Mann in einem roten Hemd", False),
        ("Mbwa anakimbia kwenye nyasi", False),
        ("犬が草の上を走る", False),
    ],
)
def test_english_is_told_from_other_languages(text, english):
    assert is_english({"skeleton": Counter(normalise(text) * 9), "attributes": {}}) == english


def test_the_training_captions_outweigh_the_shipped_roles():
    shipped = WordRoles.shipped().words
    assert shipped["brown"][1] > 5 * shipped["brown"][0] and "the" not in shipped
    counts = {"skeleton": {"brown": 50, "mcavoy": 1}, "attributes": {"the": 9}}
    own = WordRoles.of_captions(counts, flat=False).words
    assert own["brown"][0] > 5 * own["brown"][1] and own["mcavoy"] == [1, 0]
    assert own["dog"] == shipped["dog"] and "the" not in own
