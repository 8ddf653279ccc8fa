"""Every source's captions pass through one cleaning step."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raycap.cli.inspect import inspect_dataset
from raycap.config import DataConfig
from raycap.data.cleaning import clean_text, is_device_text
from raycap.data.dataset_rows import Columns
from raycap.data.readers import open_captions
from raycap.data.samples import Ambiguous, BadSample, check_level, split_field
from raycap.errors import RaycapError
from tests.datasets import image_bytes, write_files, write_tar


@pytest.mark.parametrize(
    "form",
    [
        "startseq {} endseq",
        "<start> {} <end>",
        "<s>{}</s><pad><pad>",
        "[CLS] {} [SEP]",
        "<|im_start|>{}<|im_end|>",
        "<image>\n{}<end_of_turn>",
        "<think>It is wet.\nSo:</think> {}<extra_id_0>",
        "<go> {} <done>",
        "sostok {} eostok",
        "startcap {} endcap",
        '<p class="x">{}<br/></p>',
        "&amp;lt;div&amp;gt;{}&amp;lt;/div&amp;gt;&nbsp;",
        "<a href='http://x.invalid/?a=1'>{}</a><!-- end -->",
        "**{}**",
        "[quote][B]{}[/b][/quote] [img]http://x.invalid/1.jpg[/img]",
        "[url=http://x.invalid][s]{}[/s][/url]",
        "[INST] [/INST] {}",
        "<![CDATA[{}]]>",
        "ASSISTANT: {}</s>",
        "### Assistant: {}",
        "<p> {} <br>",
        "<table><tr><td>{} <td> </table>",
        "\x1b[32m{}\x1b[0m",
    ],
)
def test_marks_are_removed(form):
    assert clean_text(form.format("a wet dog runs")) == "a wet dog runs"


def test_entities_and_mojibake_are_repaired():
    garbled = "Zoë's crème brûlée".encode().decode("cp1252")
    assert clean_text(f"Tea &amp; {garbled} &#8211; H<sub>2</sub>O") == (
        "Tea & Zoë's crème brûlée \u2013 H2O"
    )


@pytest.mark.parametrize(
    "text",
    [
        "R&D at AT&T;  1 < 2 > 0 and x<y and z>w",
        "Press <Enter> on the [left] key[s]",
        "<PERSON> on a beach with <PERSON>",
        "start of a race at the far end",
        "starting line before the ending",
        "“Crème” à l\u2019école, 犬\uff0c\uff21 5 * 3 #1",
        "A sequence of sequins",
        "Digital camera",
        "AN OLD DIGITAL CAMERA",
        "Sony digital camera",
        "007",
        "A <table> and a <button>",
        "<table> beside a <button>",
        "<person> walks with <person>",
        "Assistant coach: on the field",
        "red-boat.jpg",
    ],
)
def test_what_people_write_stays(text):
    assert clean_text(text) == text and not is_device_text(text)


PIECES = ["<s>", "</b>", "<b>", "&amp;", "&lt;", "&gt;", "dog", " ", "Ã©", "é", "**", "endseq", "<"]


@given(st.lists(st.sampled_from(PIECES), max_size=8).map("".join))
def test_cleaning_twice_changes_nothing(text):
    assert clean_text(once := clean_text(text)) == once


ROWS = [
    {"caption": "<start> a cup &amp; a pot <end>"},
    {"caption": "junk", "is_rejected": True},
    {"caption": "FUJI DIGITAL CAMERA"},
    {"caption": "DSC_0042.JPG"},
    {"caption": "a cat"},
]


def as_table(folder):
    lines = [json.dumps(row | {"image": f"{at}.png"}) for at, row in enumerate(ROWS)]
    write_files(folder, {f"{at}.png": None for at in range(5)} | {"c.jsonl": "\n".join(lines)})


def files():
    for at, row in enumerate(ROWS):
        yield f"{at}.png", image_bytes((50 * at, 0, 0))
        yield f"{at}.json", json.dumps(row).encode()


def as_sidecars(folder):
    write_files(folder, dict(files()))


def as_shards(folder):
    write_tar(folder / "0.tar", files())


@pytest.mark.parametrize("write", [as_table, as_sidecars, as_shards])
def test_each_source_is_cleaned_and_counted(tmp_path, write):
    write(tmp_path)
    found = inspect_dataset(str(tmp_path), DataConfig())
    assert [entry.captions for entry in found.entries] == [["a cup & a pot"], ["a cat"]]
    assert (found.problems, found.read_stats.read, found.read_stats.rejected) == ([], 2, 0)
    for line in ("1 text: HTML", "1 text: a model's", "1 text: marked", "2 texts: written"):
        assert sum(line in warning for warning in found.warnings) == 1
    raw = inspect_dataset(str(tmp_path), DataConfig(clean=False, skip_flagged=False))
    assert [entry.captions for entry in raw.entries] == [[row["caption"]] for row in ROWS]


def test_a_datasets_rows_are_cleaned_and_counted():
    rows = [{"is_rejected": None, "image": image_bytes(), "subset": "dev"} | row for row in ROWS]
    columns = Columns.among(list(rows[0]), DataConfig())
    entries = [entry for entry, _ in filter(None, map(columns.sample, rows))]
    assert [(x.captions, x.split) for x in entries] == [
        (["a cup & a pot"], "val"),
        (["a cat"], "val"),
    ]
    assert columns.cleaner.counts.total() == 5


@pytest.mark.parametrize(
    ("value", "split"),
    [("human_dev", "val"), ("testA", "test"), ("test-dev", "test"), ("Train2017", "train")],
)
def test_a_split_may_have_a_longer_name(value, split):
    assert split_field(value) == split


def test_an_unknown_split_is_ambiguous_and_a_slip_is_bad_input():
    for value in ("challenge", "train_val"):
        with pytest.raises(Ambiguous, match="--split-column"):
            split_field(value)
    with pytest.raises(BadSample) as slip:
        split_field("trian")
    assert not isinstance(slip.value, Ambiguous)


def test_levels_are_not_mixed_unasked():
    for lacking in (0, 10):
        check_level(lacking, 10, "paragraph", DataConfig())
    with pytest.raises(RaycapError, match=r"4 of 10 .*data\.mix_levels=true"):
        check_level(4, 10, "paragraph", DataConfig())
    check_level(4, 10, "paragraph", DataConfig(mix_levels=True))


@pytest.mark.parametrize(
    "start",
    [
        "<|im_start|>assistant\n",
        "<start_of_turn>model\n",
        "<|start_header_id|>assistant<|end_header_id|>\n\n",
        "<MORE_DETAILED_CAPTION>",
    ],
)
def test_a_role_or_a_task_goes_with_its_token(start):
    assert clean_text(f"{start}A dog") == "A dog"


@pytest.mark.parametrize("last", ["valid", "invalid"])
def test_the_verdict_of_a_check_is_no_split(tmp_path, last):
    rows = f"image,caption,check\n1.jpg,a dog,valid\n2.jpg,a cat,valid\n3.jpg,a cow,{last}\n"
    write_files(tmp_path, {"captions.csv": rows})
    table = open_captions(str(tmp_path / "captions.csv"))
    assert [record.entry.split for record in table.records.values()] == [None] * 3


def test_an_empty_split_column_hides_no_other(tmp_path):
    rows = [
        {"image": f"{x}.jpg", "caption": "a", "split": "", "subset": x} for x in ("train", "test")
    ]
    write_files(tmp_path, {"c.json": json.dumps(rows)})
    table = open_captions(str(tmp_path / "c.json"))
    assert [record.entry.split for record in table.records.values()] == ["train", "test"]
