from collections import Counter

import pytest

from raycap.text.tokens import normalise
from raycap.text.word_counts import english_warning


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
