"""Tables without a header: an id, and then the text."""

import itertools

import pytest

from raycap.data.readers import open_captions
from raycap.errors import RaycapError
from tests.data.test_nested import by_file
from tests.data.test_tables import captions, read, splits
from tests.datasets import write_files

TEXTS = ["Fog", "A heron, grey and thin, wades.", "Two kites over 1,000 roofs, at dusk."]
FORMS = itertools.product(
    [("7", "12", "300"), ("ab_01.v2", "ab_02.v2", "c-3")],
    ["", ".jpg", "#0", ".jpg#0", ".jpg#zhc#0"],
    ["\t", "\t ", " ", ",", "|", ";"],
)


@pytest.mark.parametrize(("ids", "ending", "gap"), list(FORMS))
def test_every_row_is_read_whole(tmp_path, ids, ending, gap):
    content = "".join(f"{one}{ending}{gap}{text}\n" for one, text in zip(ids, TEXTS, strict=True))
    table = read(tmp_path, dict.fromkeys(f"p/{one}.jpg" for one in ids) | {"all.txt": content})
    assert by_file(table) == {f"{one}.jpg": [text] for one, text in zip(ids, TEXTS, strict=True)}
    assert (table.read, table.problems) == (3, [])


@pytest.mark.parametrize(
    "content",
    [
        "heron\tA heron wades by.\nkites\tTwo kites fly by.",
        "1\theron\tA heron wades by.\n2\tkites\tTwo kites fly by.",
        "A heron wades by.\theron\nTwo kites fly by.\tkites",
        "pic\tWhat is shown here\nheron\tA heron wades by.\nkites\tTwo kites fly by.",
    ],
)
def test_ids_that_are_words(tmp_path, content):
    table = read(tmp_path, {"heron.png": None, "kites.png": None, "c.tsv": content})
    assert by_file(table) == {
        "heron.png": ["A heron wades by."],
        "kites.png": ["Two kites fly by."],
    }


@pytest.mark.parametrize("ids", [("p1", "p2"), ("70", "31")])
def test_a_column_of_words_beside_the_ids(tmp_path, ids):
    rows = [f"{ids[0]}\tA heron wades by.\tbird", f"{ids[1]}\tTwo kites fly by.\ttoy"]
    table = read(tmp_path, dict.fromkeys(f"{one}.png" for one in ids) | {"c.tsv": "\n".join(rows)})
    assert list(by_file(table)) == [f"{one}.png" for one in ids]


def test_file_names_that_hold_spaces(tmp_path):
    names = {"my heron.jpg": ["A heron wades."], "2 kites (1).jpg": ["Two kites fly."]}
    content = "\n".join(f"{name} {text}" for name, [text] in names.items())
    assert by_file(read(tmp_path, dict.fromkeys(names) | {"c.txt": content})) == names


def test_ids_before_a_script_without_spaces(tmp_path):
    file = write_files(tmp_path, {"c.txt": "1 一只狗在草地上跑\n2 两个孩子在玩"}) / "c.txt"
    assert captions(open_captions(str(file))) == {"1": ["一只狗在草地上跑"], "2": ["两个孩子在玩"]}


def test_two_columns_of_numbers_need_the_flag(tmp_path):
    files = {"1.jpg": None, "2.jpg": None, "c.tsv": "1\t2\tA heron wades.\n2\t1\tTwo kites fly."}
    with pytest.raises(RaycapError, match="'1' and '2' could both name the images"):
        read(tmp_path, files, "c.tsv")
    assert by_file(read(tmp_path, files, image_column="2"))["2.jpg"] == ["A heron wades."]


def test_folders_of_splits_and_subjects_each_with_several_lists(tmp_path):
    files = {}
    folders = ["train/birds", "train/boats", "valid/birds"]
    for n, folder in enumerate(folders):
        files[f"{folder}/img/F{n}.jpg"] = None
        files[f"{folder}/descriptions.txt"] = f"F{n}\tA view of {folder}\n"
        files[f"{folder}/rights.txt"] = f"F{n}\tFree for all to use\n"
    table = read(tmp_path, files)
    assert list(captions(table).values()) == [[f"A view of {folder}"] for folder in folders]
    assert list(splits(table).values()) == ["train", "train", "val"]


def test_notes_in_the_folder_hide_no_table(tmp_path):
    files = {"1.jpg": None, "todo.txt": "10 more photos\n20 more words", "a/c.txt": "1 A heron."}
    assert by_file(read(tmp_path, files)) == {"1.jpg": ["A heron."]}
