"""Reading a model's results in the shapes that people save them in."""

import contextlib
import csv
import io
import json

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raycap.data.readers.rows import TableOptions
from raycap.errors import RaycapError
from raycap.metrics.results import read_results
from raycap.storage import Location

SAID = {"7": "a café, at night", "8": "", "12": 'a "stop" sign'}
PAIRS = [(int(image), text) for image, text in SAID.items()]
FRAME = pd.DataFrame(PAIRS, columns=["image_id", "prediction"])


def rows(image="image_id", caption="caption", /, **more):
    return [more | {image: number, caption: text} for number, text in PAIRS]


def lines(items, **options):
    return "\n".join(json.dumps(item, **options) for item in items)


def table(items, **options):
    csv.writer(out := io.StringIO(), **options).writerows(items)
    return out.getvalue()


def read(folder, content, caption_column=None, **options):
    options["caption_columns"] = (caption_column,) if caption_column else ()
    text = content if isinstance(content, str | bytes) else json.dumps(content)
    (folder / "out").write_bytes(text.encode() if isinstance(text, str) else text)
    return read_results(Location.of(folder / "out"), TableOptions(**options))


SHAPES = {
    "coco": rows(),
    "ids as floats": [{"image_id": float(image), "caption": text} for image, text in PAIRS],
    "mapping": SAID,
    "mapping to lists": {image: [text] for image, text in SAID.items()},
    "mapping to records": {image: [{"caption": text}] for image, text in SAID.items()},
    "pipeline outputs": {image: [{"generated_text": text}] for image, text in SAID.items()},
    "pairs": PAIRS,
    "one key each": [{image: text} for image, text in SAID.items()],
    "under a key": {"epoch": 3, "scores": {"CIDEr": 1}, "predictions": rows("imgId", "hyp")},
    "under any key": {"beam_3": None, "mine": rows()},
    "mapping under keys": {"results": {"test": SAID}},
    "annotations": {"annotations": rows(id=1)},
    "a prompt beside": lines(rows("question_id", "text", prompt="Describe it.", answer_id="x1")),
    "the truth beside": lines(rows("image", "pred_caption", caption="the true one")),
    "other names": rows("Bild", "Ausgabe"),
    "nested": [{"image": {"id": n}, "output": {"text": x, "score": -1}} for n, x in PAIRS],
    "indented lines": lines(rows(), indent=2),
    **{
        f"pandas {orient}": FRAME.to_json(orient=orient)
        for orient in ("columns", "index", "split", "table", "values")
    },
    "columns": FRAME.to_dict("list"),
    "pandas csv": FRAME.to_csv(),
    "pandas lists": FRAME.assign(prediction=[[text] for _, text in PAIRS]).to_csv(),
    "pandas parquet": FRAME.to_parquet(),
    "csv with the truth": FRAME.assign(caption="the true one").to_csv(index=False),
    "spreadsheet": "Run 3;;\n;;\n" + table([("ID", "Caption", ""), *PAIRS], delimiter=";") + ";;",
    "other headings": table([("Bild", "Ausgabe"), *PAIRS]),
    "no header": table(PAIRS),
    "no header, no quotes": "\n".join(map(",".join, SAID.items())),
    "tabs": "\n".join(map("\t".join, SAID.items())),
    "tabs and scores": "\n".join(f"{image}\t{text}\t-3.5" for image, text in PAIRS),
    "spaces": "\n".join(map(" ".join, SAID.items())),
    **{
        encoding: json.dumps(SAID, ensure_ascii=False).encode(encoding)
        for encoding in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32-le", "cp1252")
    },
}


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_gives_the_same_results(tmp_path, shape, capsys):
    assert read(tmp_path, SHAPES[shape]) == SAID
    assert "1 of its 3 captions are empty" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "cause"), [("// run 3\n[]", "not valid JSON"), ("3", "no list of rows")]
)
def test_a_file_that_is_called_json_is_judged_as_json(tmp_path, text, cause):
    (tmp_path / "out.json").write_text(text)
    with pytest.raises(RaycapError, match=cause):
        read_results(Location.of(tmp_path / "out.json"), TableOptions())


def test_images_may_be_named_by_words(tmp_path):
    said = {"train": "a train", "boat": "a boat"}
    for wrap in (str, lambda text: [text], lambda text: {"caption": text}):
        assert read(tmp_path, {name: wrap(text) for name, text in said.items()}) == said
    assert read(tmp_path, "train\ta train\nboat\ta boat") == said
    assert read(tmp_path, "my dog.jpg,a dog") == {"my dog.jpg": "a dog"}


def test_a_file_name_is_preferred_to_a_number_that_may_be_the_files_own(tmp_path):
    whole = {"images": [{"id": 0, "file_name": "a.jpg"}]}
    whole["annotations"] = [{"image_id": 0, "caption": "x"}]
    for content in (whole, {"id": 0, "foto": "a.jpg", "caption": "x", "image": None}):
        assert read(tmp_path, content) == {"a.jpg": "x"}


def test_folders_of_texts_and_of_parts_are_read(tmp_path, capsys):
    texts, parts = Location.of(tmp_path / "texts"), Location.of(tmp_path / "parts")
    for (image, text), row in zip(PAIRS, rows("image", error=None, key="0"), strict=True):
        (texts / f"{image}.txt").write_bytes(f"{text}\n".encode())
        failed = {"image": f"9{image}", "caption": None, "error": "truncated"}
        (parts / f"{image}.jsonl").write_bytes(
            lines([row, failed, {"key": "x", "error": "no image"}]).encode()
        )
    (texts / "settings.json").write_json({})
    (parts / "_captions.json").write_json({})
    assert read_results(texts, TableOptions()) == SAID
    assert read_results(parts, TableOptions()) == SAID | {f"9{image}": "" for image in SAID}
    assert "4 of its 6 captions are empty" in capsys.readouterr().err


@pytest.mark.parametrize(
    "content",
    [
        {"1": None, "2": "a dog"},
        [{"image_id": 1, "error": "timeout"}, {"image_id": 2, "caption": "a dog"}],
        [{"image_id": 1, "caption": float("nan")}, {"image_id": 2, "caption": "a dog"}],
        "1,\n2,a dog",
        "1\t\n2\ta dog",
    ],
)
def test_a_failed_image_has_an_empty_caption(tmp_path, content):
    assert read(tmp_path, content) == {"1": "", "2": "a dog"}


@pytest.mark.parametrize(
    ("content", "message", "settled_by"),
    [
        (rows("id", "beam", greedy="a dog"), "'greedy' and 'beam'", {"caption_column": "Beam"}),
        (rows(prediction="dog"), "'caption' and 'prediction'", {"caption_column": "caption"}),
        (rows("id", result="ok"), "'caption' and 'result'", {"caption_column": "caption"}),
        (rows("id", key="k1"), "'key' and 'id'.*--results-image-column", {"image_column": "id"}),
        (rows("id", "reference"), "no column clearly", {"caption_column": "reference"}),
        (table((n, "a dog", x) for n, x in PAIRS), "'2' and '3'", {"caption_column": "3"}),
    ],
)
def test_a_doubtful_column_is_settled_by_a_flag(tmp_path, content, message, settled_by):
    with pytest.raises(RaycapError, match=message):
        read(tmp_path, content)
    assert read(tmp_path, content, **settled_by) == SAID


def test_another_encoding_is_guessed_or_settled_by_a_flag(tmp_path):
    content = table([(1, "Собака бежит по траве"), (2, "Кошка спит на диване")]).encode("cp1251")
    for stated in (None, "cp1251"):
        assert read(tmp_path, content, encoding=stated)["2"] == "Кошка спит на диване"
    with pytest.raises(RaycapError, match="--results-encoding"):
        read(tmp_path, "1,Il cane è nero.".encode("cp1252"))


REFUSED = {
    "image 1 has two captions": '{"1": "a dog", "1": "a cat"}',
    "out:3: image 1 has two captions": "id,caption\n1,a dog\n1,a cat",
    "entry 0: has 2 captions": {"1": ["a dog", "a cat"]},
    "entry 1: its 'caption' is missing": [*rows()[:1], {"image_id": 2, "txt": "a cat"}],
    "'val' and 'test'": {"val": rows(), "test": rows()},
    "no list of rows": ["a dog", "a cat"],
    "out:2: its .* is missing": "a dog, running\na cat",
    "out:2: has 3 cells": "id,caption\n1,a dog, running",
    "out:2: not valid JSON": lines(rows())[:70],
    "nested too deeply": "[" * 100_000,
    "entry 0: its caption is over 20,000": {"1": "dog " * 5001},
    "out:1: its caption is over 20,000": "1\t" + "dog " * 50_000,
    "is empty": "\n",
    "a workbook": b"PK\x03\x04",
    "not a whole Parquet": b"PAR1",
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_scored_is_refused_with_its_cause(tmp_path, message):
    with pytest.raises(RaycapError, match=message):
        read(tmp_path, REFUSED[message])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("results")


@given(
    st.lists(
        st.lists(st.sampled_from("ab é,;|\t\"'\n")).map(lambda x: "".join(x).strip()),
        min_size=1,
        max_size=5,
    ),
    st.sampled_from("\t,;|"),
    st.sampled_from([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]),
)
def test_a_table_in_any_dialect_is_read_back(folder, texts, delimiter, quoting):
    said = {f"{number}.jpg": text for number, text in enumerate(texts)}
    content = table([("file", "output"), *said.items()], delimiter=delimiter, quoting=quoting)
    assert read(folder, content) == said


WORDS = st.sampled_from(["image_id", "caption", "annotations", "images", "data", "columns", "1"])
ANY_JSON = st.recursive(
    WORDS | st.none() | st.floats(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
)
ANY_TABLE = st.lists(WORDS | st.sampled_from([*'\n\n,\t "\0', "['"])).map("".join)


@given(st.lists(ANY_JSON | ANY_TABLE | st.binary(), min_size=5, max_size=5))
def test_anything_gives_results_or_one_error(folder, contents):
    for content in contents:
        with contextlib.suppress(RaycapError):
            assert all(isinstance(text, str) for text in read(folder, content).values())


def test_a_folder_with_two_kinds_of_results_is_a_stop(tmp_path):
    (tmp_path / "a.csv").write_text("image_id,caption\n1,a dog\n")
    (tmp_path / "b.json").write_text('{"1": "a cat"}')
    with pytest.raises(RaycapError, match=r"\.csv and its \.json files could both"):
        read_results(Location.of(tmp_path), TableOptions())
