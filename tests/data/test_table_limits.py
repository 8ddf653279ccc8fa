"""Large and odd caption files: what is read of them, and where raycap stops."""

import json
import os

import pytest

from raycap.cli.inspect import inspect_dataset
from raycap.config import DataConfig
from raycap.data.readers import delimited, formats, open_captions, table
from raycap.data.samples import Entry
from raycap.errors import RaycapError
from raycap.storage import Location
from tests.data.test_tables import as_csv, as_parquet
from tests.data.test_warnings import warned
from tests.datasets import write_files

ROWS = [{"image": f"{n // 20}.jpg", "caption": f"A dog 🐕 number {n}"} for n in range(100)]
LINES = "\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS)
FILES = {
    "c.jsonl": LINES,
    "wide.jsonl": LINES.encode("utf-16"),
    "c.csv": as_csv([ROWS[0], *(row.values() for row in ROWS)]),
    "c.parquet": as_parquet(ROWS),
}
PHOTOS = dict.fromkeys(f"{n}.jpg" for n in range(5))


@pytest.mark.parametrize("name", FILES)
def test_quick_reads_whole_rows_from_the_beginning(tmp_path, monkeypatch, name):
    data = str(write_files(tmp_path, PHOTOS | {name: FILES[name]}))
    monkeypatch.setattr(formats, "_QUICK_ROWS", 30)
    for size in range(1000, 1120, 4):
        monkeypatch.setattr(formats, "_QUICK_BYTES", size)
        found = inspect_dataset(data, DataConfig(), quick=True)
        texts = [text for entry in found.entries for text in entry.captions]
        assert 5 < len(texts) < 50 and texts == [row["caption"] for row in ROWS[: len(texts)]]
        assert warned(found, "--quick: the counts are of the beginning") and not found.problems
    assert inspect_dataset(data, DataConfig()).read_stats.used == 100


def test_quick_reads_all_of_a_json_document(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "_QUICK_BYTES", 1000)
    data = write_files(tmp_path, PHOTOS | {"c.json": json.dumps(ROWS, indent=1)})
    assert inspect_dataset(str(data), DataConfig(), quick=True).read_stats.used == 100


def test_a_long_file_shows_progress(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(table, "_QUIET_ROWS", 10)
    monkeypatch.setattr("raycap.progress.SECONDS_BETWEEN_LINES", 0)
    assert open_captions(str(write_files(tmp_path, {"c.jsonl": LINES}))).read == 100
    assert "read c.jsonl: 100 rows" in capsys.readouterr().err


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    file = write_files(tmp_path, {"c.jsonl": LINES}) / "c.jsonl"
    os.truncate(file, formats._MAX_TEXT_FILE_BYTES + 1)
    with pytest.raises(RaycapError, match=r"c\.jsonl: is over 16 GiB"):
        open_captions(str(file))


def test_a_cell_of_unclosed_quotes_stays_text():
    cell = "['" + "\\'" * 1_000_000 + "]"  # Hours of work, if each quote began a search anew.
    assert delimited._parse_cell(cell) == cell


def test_merging_a_row_does_not_copy_the_images_tags():
    whole = table.CaptionTable(Location("c.csv"), "CSV")
    whole.add(first := Entry("a", "a", ["words"], tags=(tags := ["x"])), "")
    for n in range(3):
        whole.add(Entry("a", "a", ["words"], tags=["x", str(n // 2)]), "")
    assert first.tags is tags and tags == ["x", "0", "1"]
