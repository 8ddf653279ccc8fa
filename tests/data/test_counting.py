import random
from collections import Counter

import pyarrow as pa
import pytest

from raycap.data.cache.counting import _count_forms, captions_among
from raycap.data.cache.files import ShardReader
from raycap.text.style import align, count_forms
from raycap.text.tokens import normalise
from tests.datasets import prepared_index


def test_forms_are_counted_as_aligning_each_caption_counts_them():
    pieces = [
        "A",
        "a",
        "dog",
        "Dog",
        "NASA",
        "iPad",
        "U.S.",
        "Mr.",
        "can't",
        "Tom's",
        "T-shirt",
        "-10",
        ".5",
        "3.5",
        "Straße",
        "Öl",
        "猫が",
        ".",
        "!",
        "?",
        ",",
        '"',
        "(",
        ")",
        "-",
        "…",
        "end.",
        "Next.",
        '"Quoted"',
        "(Aside)",
        "one.Two",
    ]
    rng = random.Random(0)
    texts = [
        "".join(rng.choice(pieces) + rng.choice("    \n") for _ in range(rng.randint(1, 8)))
        for _ in range(2000)
    ]
    assert _count_forms(texts) == count_forms(align(text, normalise(text)) for text in texts)
    assert _count_forms([]) == Counter()


@pytest.mark.parametrize("paragraphs", [False, True])
def test_captions_are_recognised_as_written_and_in_normalised_words(tmp_path, paragraphs):
    [block] = prepared_index(tmp_path, sizes=[20], paragraphs=paragraphs).blocks("train")
    table = ShardReader(block.files).read_table(0)
    written = pa.array([["Written ."]] * len(table))
    table = table.set_column(table.schema.get_field_index("captions"), "captions", written)
    texts = {parse.text() for row in block.read_parsed() for parse in row.parses} | {"Written."}
    assert captions_among(table, pa.array([*texts, "dog is"])) == texts
