"""What a person does to a table in a spreadsheet, and what raycap then takes for references."""

import csv
import io

from raycap.config import DataConfig
from raycap.data.readers import open_references
from raycap.errors import RaycapError


def rows_of(table):
    text = table.read_bytes().decode("utf-8-sig")
    delimiter = ";" if text.startswith("image;") else ","
    return list(csv.DictReader(io.StringIO(text, newline=""), delimiter=delimiter))


def save(table, rows, without=(), encoding="utf-8-sig", delimiter=",", names=None):
    names = [name for name in names or rows[0] if name not in without]
    writer = csv.DictWriter(
        text := io.StringIO(), names, delimiter=delimiter, extrasaction="ignore"
    )
    writer.writeheader()
    writer.writerows(rows)
    table.write_bytes(text.getvalue().encode(encoding, "replace"))


def change(table, image, **cells):
    save(table, [row | cells if row["image"] == image else row for row in rows_of(table)])


def delete(table, image):
    rows = rows_of(table)
    save(table, [row for row in rows if row["image"] != image], names=rows[0])


def references(data, **settings):
    try:
        table = open_references(str(data), DataConfig(**settings))
    except RaycapError as error:
        expected = ("a model wrote all", "no usable row", "holds no caption file")
        assert any(cause in str(error) for cause in expected), error
        return {}
    return {name: record.entry.captions for name, record in table.records.items()}


def texts(folder):
    return {str(x.relative_to(folder)): x.read_text().strip() for x in folder.rglob("*.txt")}


def replaced(folder):
    log = folder / "replaced-captions.log"
    return [line.split("\t")[2] for line in log.read_text().splitlines()] if log.exists() else []
