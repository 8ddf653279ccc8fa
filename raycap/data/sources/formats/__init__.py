"""Caption files, a module for each format. The content decides which one reads a file."""

import json
import re

from raycap.config import DataConfig
from raycap.data.sources.formats import coco, delimited, flickr, jsonl, karpathy, parquet, stanford
from raycap.data.sources.formats.table import CaptionTable, NotCaptions
from raycap.errors import RaycapError
from raycap.plaintext import decode
from raycap.storage import Location

KNOWN_FORMATS = (
    "raycap reads COCO captions JSON, Karpathy's split JSON, Flickr token files, FS-COCO, Stanford "
    "paragraphs, CSV, TSV, JSON Lines and Parquet tables, images with .txt files beside them, and "
    "WebDataset shards."
)
_JSON_FORMATS = {"coco": coco, "stanford": stanford, "karpathy": karpathy}
_NOT_TEXT = {
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): "a zip file or a workbook. Unpack it, or save it as CSV",
    (b"\x1f\x8b",): "compressed. Unpack it, or if it is a shard, add --format webdataset",
    (b"\xff\xd8\xff", b"\x89PNG"): "an image. Name its folder, or the file of captions",
    (b"version https://git-lfs",): "a Git LFS pointer. Run `git lfs pull`",
}


def read_file(file: Location, config: DataConfig) -> CaptionTable:
    head = file.read_range(0, 32)
    if config.format == "parquet" or (not config.format and head.startswith(parquet.MAGIC)):
        return parquet.read(file, config)
    for marks, kind in _NOT_TEXT.items():
        if head.startswith(marks):
            raise NotCaptions(f"{file}: is {kind}.")
    if head.startswith(parquet.MAGIC):
        raise NotCaptions(f"{file}: is Parquet, not {config.format}.")
    decoded = decode(file.read_bytes(), file, config.encoding)
    text = decoded.text
    if not text.strip():
        raise NotCaptions(f"{file}: is empty.")
    table = _read_text(file, text, config.format or _text_format(file, text, config), config)
    table.warn_of_guess(decoded, file.name)
    return table


def _text_format(file: Location, text: str, config: DataConfig) -> str | None:
    """Detect the format from the content. None stands for JSON of any kind."""
    if jsonl.matches(text, config):
        return "jsonl"
    # A table's title may begin with a bracket too.
    if re.match(r'\s*(\{|\[\s*([\[{"\]\d]|$))', text) or file.name.lower().endswith(".json"):
        return None
    if flickr.matches(text, loosely=not delimited.has_header(text, config)):
        return "flickr"
    if delimited.find_header(text, config):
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
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        cause = "it is nested too deeply." if isinstance(error, RecursionError) else error
        raise RaycapError(f"{file}: not valid JSON: {cause}") from error
    for name, module in _JSON_FORMATS.items():
        if kind in (None, name) and module.matches(content):
            return module.read(file, content)
    if kind not in (None, "json"):
        raise NotCaptions(f"{file}: is not in the format {kind}. Leave --format out.")
    return jsonl.read_json(file, text, content, config)
