"""What is written in any dialect is read back, and any bytes give samples or one clear error."""

import csv
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raycap.config import DataConfig
from raycap.data.readers import delimited, open_captions
from raycap.errors import RaycapError
from tests.data.test_tables import as_csv, captions

PIECES = [*",;|\t\"'\\#{}[] ", "NA", "007", "é", "猫", "\u2028", "dog", "2.jpg"]
texts = st.lists(st.sampled_from(PIECES), max_size=8).map(lambda some: f"A b{''.join(some)}z")
numbers = st.integers(1, 5)
KEYS = ["image", "images", "caption", "text", "annotations", "image_id", "id", "file_name", "train"]
KEYS += ["test", "role", "content", "data", "columns", "sentences", "is_rejected", "1.jpg", "p1"]
VALUES = ["1.jpg", "a dog runs", "user", "assistant", "", "data:image/png,é", '[{"a": 1}]', "{'"]
documents = st.recursive(
    st.sampled_from([None, True, 1, 1.5, *VALUES]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner),
    max_leaves=25,
)
SCRAPS = [b"image", b"caption", b"1.jpg", b"7", b"#0", b"a dog", b"\xff", b"\0", b"['", b"PAR1"]
scraps = st.lists(
    st.sampled_from([*SCRAPS, *(bytes([x]) for x in b',;\t|" \n\r{}[]')]), max_size=40
)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("tables") / "table"


def grouped(rows):
    return {name: [text for own, text in rows if own == name] for name, _ in rows}


@given(
    rows=st.lists(st.tuples(numbers, texts | texts.map(lambda t: f"{t}\nmore")), min_size=1),
    ending=st.sampled_from(["", ".jpg"]),
    header=st.sampled_from([("image", "caption"), ("Image ID", "Description")]),
    order=st.sampled_from([1, -1]),
    dialect=st.fixed_dictionaries(
        {
            "delimiter": st.sampled_from(",;|\t"),
            "quoting": st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
            "lineterminator": st.sampled_from(["\n", "\r\n"]),
        }
    ),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_a_table_is_read_back(file, rows, ending, header, order, dialect, encoding):
    rows = [(f"{number}{ending}", text) for number, text in rows]
    file.write_bytes(as_csv([row[::order] for row in [header, *rows]], **dialect).encode(encoding))
    assert captions(open_captions(str(file))) == grouped(rows)


@given(
    rows=st.lists(
        st.tuples(numbers, st.lists(st.sampled_from(["a", "dog,", "5", "é"]))), min_size=1
    ),
    ending=st.sampled_from(["", ".jpg", ".jpg#0"]),
    gap=st.sampled_from("\t ,|"),
)
def test_lines_without_a_header_are_read_back(file, rows, ending, gap):
    rows = [(f"p{number}", " ".join(["A cat", *words, "sits"])) for number, words in rows]
    file.write_text("\n".join(f"{name}{ending}{gap}{text}" for name, text in rows))
    expected = grouped([(name + ending.removesuffix("#0"), text) for name, text in rows])
    assert captions(open_captions(str(file))) == expected


def read_or_refuse(file, config=None):
    try:
        table = open_captions(str(file), config)
    except RaycapError as error:
        assert str(error).startswith(str(file))
    else:
        assert table.read == table.read_stats().used + table.rejected


@given(content=scraps.map(b"".join) | st.binary())
def test_any_bytes_give_samples_or_an_error_that_names_the_file(file, content):
    file.write_bytes(content)
    read_or_refuse(file)


@given(
    rows=st.lists(documents, min_size=1, max_size=3),
    flag=st.sampled_from([None, ["caption"], ["data.0.text"], ["annotations.text"]]),
)
def test_any_json_gives_samples_or_an_error_that_names_the_file(file, rows, flag):
    for text in (json.dumps(rows[0]), json.dumps(rows), "\n".join(map(json.dumps, rows))):
        file.write_text(text)
        read_or_refuse(file, DataConfig(caption_column=flag))


def test_rows_that_each_reopen_a_quote_are_parsed_a_few_times_only():
    class Counting(list):
        reads = 0

        def __getitem__(self, index):
            Counting.reads += 1
            return super().__getitem__(index)

    lines = Counting(f'{n}.jpg,a pipe of 12","steel' for n in range(500))
    assert len(delimited.split_lines(lines, 0, ",", lambda *_: False)) == 500
    assert Counting.reads < 5 * 500
