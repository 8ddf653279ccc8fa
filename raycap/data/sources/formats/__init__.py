"""Caption files, a module for each format. The content decides which one reads a file."""

import json
import re

from raycap.config import DataConfig
from raycap.data.sources.formats import (
    coco,
    delimited,
    flickr,
    header,
    jsonl,
    karpathy,
    keyed,
    parquet,
    stanford,
)
from raycap.data.sources.formats.table import CaptionTable, NotCaptions
from raycap.errors import RaycapError
from raycap.plaintext import decode
from raycap.storage import Location

KNOWN_FORMATS = (
    "raycap reads COCO captions JSON, Karpathy's split JSON, Flickr token files, FS-COCO, Stanford "
    "paragraphs, CSV, TSV, JSON Lines and Parquet tables, images with .txt or .xmp files beside "
    "them or captions inside them, and WebDataset shards."
)
MAX_TEXT_FILE_BYTES = 16 << 30
QUICK_ROWS, _QUICK_BYTES = 50_000, 8 << 20
_JSON_FORMATS = {"coco": coco, "stanford": stanford, "karpathy": karpathy}
_NOT_TEXT = {
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): "a zip file or a workbook. Unpack it, or save it as CSV",
    (b"\x1f\x8b",): "compressed. Unpack it, or if it is a shard, add --format webdataset",
    (b"\xff\xd8\xff", b"\x89PNG"): "an image. Name its folder, or the file of captions",
    (b"version https://git-lfs",): "a Git LFS pointer. Run `git lfs pull`",
}


def read_file(file: Location, config: DataConfig, quick: bool = False) -> CaptionTable:
    """With `quick`, read only the beginning of a long file, unless it is one JSON document."""
    table = _read_file(file, config, quick)
    table.warn_of_left_out()
    return table


def _read_file(file: Location, config: DataConfig, quick: bool) -> CaptionTable:
    head = file.read_range(0, 32)
    if config.format == "parquet" or (not config.format and head.startswith(parquet.MAGIC)):
        return parquet.read(file, config, QUICK_ROWS if quick else None)
    for marks, what in _NOT_TEXT.items():
        if head.startswith(marks):
            raise NotCaptions(f"{file}: is {what}.")
    if head.startswith(parquet.MAGIC):
        raise NotCaptions(f"{file}: is Parquet, not {config.format}.")
    if (size := file.info().size or 0) > MAX_TEXT_FILE_BYTES:
        limit = f"{MAX_TEXT_FILE_BYTES >> 30} GiB"
        raise RaycapError(
            f"{file}: is over {limit}. Split it into parts, or use Parquet or shards."
        )
    start = _first_lines(file) if quick and size > _QUICK_BYTES else b""
    is_partial = bool(start)
    decoded = decode(start or file.read_bytes(), file, config.encoding)
    text = decoded.text
    if not text or text.isspace():
        raise NotCaptions(f"{file}: is empty.")
    kind = config.format or _text_format(file, text, config)
    if is_partial and kind not in ("csv", "tsv", "jsonl", "flickr"):
        return _read_file(file, config, quick=False)
    table = _read_text(file, text.rpartition("\n")[0] if is_partial else text, kind, config)
    table.is_partial = is_partial
    table.warn_of_guess(decoded, file.name)
    return table


def _first_lines(file: Location) -> bytes:
    """Cut between two characters, in any encoding. The last line may be incomplete."""
    head = file.read_range(0, _QUICK_BYTES)
    while b"\0" in head and any(0xD8 <= byte <= 0xDB for byte in head[-2:]):
        head = head[:-4]  # Half of a UTF-16 surrogate pair.
    return head if b"\0" in head else head[: head.rfind(b"\n") + 1]


def _text_format(file: Location, text: str, config: DataConfig) -> str | None:
    """Detect the format from the content. None stands for JSON of any kind."""
    if jsonl.matches(text, config):
        return "jsonl"
    # A table's title may begin with a bracket too.
    if re.match(r'\s*(\{|\[\s*([\[{"\]\d]|$))', text) or file.name.lower().endswith(".json"):
        return None
    if flickr.matches(text, loosely=not header.has_header(text, config)):
        return "flickr"
    if header.find_header(text, config):
        return "csv"
    raise NotCaptions(f"{file}: not a caption file of a known format. {KNOWN_FORMATS}")


def _read_text(file: Location, text: str, kind: str | None, config: DataConfig) -> CaptionTable:
    if kind in ("csv", "tsv"):
        return delimited.read(file, text, config)
    if kind == "jsonl":
        return jsonl.read(file, text, config)
    if kind == "flickr":
        return flickr.read(file, text, config.encoding)
    try:
        content = json.loads(text, object_pairs_hook=keyed.keep_repeats)
    except (ValueError, RecursionError) as error:
        cause = "it is nested too deeply." if isinstance(error, RecursionError) else error
        raise RaycapError(f"{file}: not valid JSON: {cause}") from error
    for name, module in _JSON_FORMATS.items():
        if kind in (None, name) and module.matches(content, config):
            return module.read(file, content, config)
    is_coco = kind == "coco" and isinstance(content, dict) and "annotations" in content
    if kind not in (None, "json") and not is_coco:
        raise NotCaptions(f"{file}: is not in the format {kind}. Leave --format out.")
    return jsonl.read_json(file, content, config)
