from collections import Counter

import pytest

from raycap.text.tokens import normalise
from raycap.text.word_counts import WordRoles, is_english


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
