"""The one table reader: a file's format is told by its content, and its rows are read.

Datasets, a model's results and delivered tables all come through here.
"""

from raycap.data.authors import stamped_code_page
from raycap.data.readers import delimited, json_tables, lines, parquet
from raycap.data.readers.json_tables import Document
from raycap.data.readers.rows import Rows, TableOptions
from raycap.data.readers.table import NotCaptions, UnknownFormat
from raycap.errors import RaycapError
from raycap.plaintext import DATASET_SETTING, decode_text
from raycap.storage import Location

_MAX_TEXT_FILE_BYTES = 16 << 30
_QUICK_ROWS, _QUICK_BYTES = 50_000, 8 << 20
_NO_TABLES = {
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): "a zip file or a workbook. Unpack it, or save it as CSV",
    (b"\x1f\x8b",): "compressed. Unpack it, or if it is a shard, add --format webdataset",
    (b"\xff\xd8\xff", b"\x89PNG"): "an image. Name its folder, or the file of captions",
    (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"): "a pickle. Save it as JSON or CSV",
    (b"version https://git-lfs",): "a Git LFS pointer. Run `git lfs pull`",
    (parquet.MAGIC,): "Parquet. Leave --format out",
}


def read_rows(file: Location, options: TableOptions) -> Rows:
    parsed = parse_file(file, options)
    return parsed.rows() if isinstance(parsed, Document) else parsed


def parse_file(file: Location, options: TableOptions, quick: bool = False) -> Rows | Document:
    """With `quick`, read only the beginning of a long file, unless it is one JSON document."""
    head = file.read_range(0, 32)
    if options.format == "parquet" or (not options.format and head.startswith(parquet.MAGIC)):
        return parquet.read_parquet(file, options, _QUICK_ROWS if quick else None)
    for marks, what in _NO_TABLES.items():
        if head.startswith(marks):
            raise NotCaptions(f"{file}: is {what}.")
    if (size := file.info().size or 0) > _MAX_TEXT_FILE_BYTES:
        raise RaycapError(
            f"{file}: is over {_MAX_TEXT_FILE_BYTES >> 30} GiB. Split it into parts, or use "
            "Parquet or shards."
        )
    start = _read_start(file) if quick and size > _QUICK_BYTES else b""
    setting = options.flag("encoding") if options.is_results else DATASET_SETTING
    content = start or file.read_bytes()
    text = decode_text(content, file, options.encoding or stamped_code_page(content), setting)
    del content  # It may be gigabytes.
    if not text or text.isspace():
        raise NotCaptions(f"{file}: is empty.")
    readers = {
        "jsonl": json_tables.read_json_lines,
        "flickr": lines.read_lines,
        "csv": delimited.read_delimited,
        "tsv": delimited.read_delimited,
    }
    if not (reader := readers.get(options.format or _detect_format(file, text, options))):
        return parse_file(file, options) if start else Document.parse(file, text, options)
    rows = reader(file, text.rpartition("\n")[0] if start else text, options)
    rows.is_partial = bool(start)
    return rows


def _read_start(file: Location) -> bytes:
    """Cut between two characters, in any encoding. The last line may be incomplete."""
    head = file.read_range(0, _QUICK_BYTES)
    while b"\0" in head and any(0xD8 <= byte <= 0xDB for byte in head[-2:]):
        head = head[:-4]  # Half of a UTF-16 surrogate pair.
    return head if b"\0" in head else head[: head.rfind(b"\n") + 1]


def _detect_format(file: Location, text: str, options: TableOptions) -> str:
    if json_tables.is_json_lines(text, options):
        return "jsonl"
    if json_tables.is_json(file, text):
        return "json"
    has_ids = lines.has_ids_and_texts(text) and not delimited.has_usual_header(text, options)
    if (has_ids or lines.is_token_file(text)) and not lines.has_several_texts(text):
        return "flickr"
    if delimited.find_header(text, options):
        return "csv"
    raise UnknownFormat(
        f"{file}: not a caption file of a known format. raycap reads JSON, JSON Lines, CSV, TSV "
        "and Parquet, and lines that begin with an image's name or id."
    )
