"""Read a model's results as people save them: a caption for each image, which may be empty."""

import io
from collections import Counter
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from raycap.data.listing import list_files
from raycap.data.readers.json_tables import is_json
from raycap.data.samples import MAX_CAPTION_LENGTH
from raycap.errors import RaycapError, first_line
from raycap.metrics.results.matching import Reference, match_references
from raycap.metrics.results.tables import (
    EXPECTED,
    ResultsOptions,
    Row,
    Rows,
    choose_columns,
    json_rows,
    text_rows,
)
from raycap.plaintext import check_encoding, decode_text
from raycap.progress import say
from raycap.storage import Location, thread_map

_ENCODING_FLAG = "--results-encoding"
_BESIDE_IMAGES = (".txt", ".caption")
_ENDINGS = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", *_BESIDE_IMAGES)
_SAMPLE_ROWS = 200
_MAX_DEPTH = 8
_MAX_ID_LENGTH = 4096

_Result = tuple[str, Any, Any]  # Its place, and its cells for the image and the caption.


def read_results(place: Location, options: ResultsOptions) -> dict[str, str]:
    """Each image's caption, from a file, a pattern, or a folder of tables or of text files."""
    check_encoding(options.encoding, _ENCODING_FLAG)
    results: dict[str, str] = {}
    for where, image, caption in _results(place, options):
        if isinstance(image, float) and image.is_integer():  # As pandas and MATLAB write ids.
            image = int(image)
        if isinstance(caption, list) and len(caption) > 1:
            raise RaycapError(
                f"{where} has {len(caption)} captions. Keep one for each image, and check that "
                "the results come before the references."
            )
        name = str(image).strip() if isinstance(image, str | int | float) else ""
        if not name or not isinstance(caption, str):
            raise RaycapError(f"{where} lacks an image_id or a caption. {EXPECTED}")
        if len(name) > _MAX_ID_LENGTH:
            raise RaycapError(f"{where}: its image's id is over {_MAX_ID_LENGTH:,} characters.")
        if len(caption) > MAX_CAPTION_LENGTH:
            raise RaycapError(
                f"{where}: its caption is over {MAX_CAPTION_LENGTH:,} characters. Shorten it."
            )
        if name in results:
            raise RaycapError(f"{where}: image {name} has two captions. Keep one for each image.")
        results[name] = caption
    if not results:
        raise RaycapError(f"{place}: holds no results. {EXPECTED}")
    if empty := sum(not caption.strip() for caption in results.values()):
        say(f"Warning: {place}: {empty:,} of its {len(results):,} captions are empty, and score 0.")
    return results


def _results(place: Location, options: ResultsOptions) -> Iterator[_Result]:
    listing = list_files(place)
    files, ending = listing.files, None
    if listing.is_folder:
        kinds = {file: PurePosixPath(file.name).suffix.lower() for file in listing.visible()}
        # As for any folder of Parquet, a name that begins with _ is metadata.
        kinds = {file: x for file, x in kinds.items() if file.name[0] != "_" or x in _BESIDE_IMAGES}
        counts = Counter(kind for kind in kinds.values() if kind in _ENDINGS)
        ending = max(counts, key=counts.__getitem__, default=None)
        files = [file for file, kind in kinds.items() if kind == ending]
    if ending in _BESIDE_IMAGES and len(files) > 1:
        for file, content in zip(files, thread_map(Location.read_bytes, files), strict=True):
            name = file.relative_to(listing.root).rpartition(".")[0]
            yield str(file), name, _text(file, content, options).strip()
    else:
        for file in files:
            yield from _table(file, options)


def _table(file: Location, options: ResultsOptions) -> Iterator[_Result]:
    rows, from_json = _rows(file, options)
    if not rows:
        return
    sample = [_flat(row) for _, row in rows[:_SAMPLE_ROWS]]
    image, caption = choose_columns(file, sample, options, from_json)
    failed = 0
    for where, nested in rows:
        row = _flat(nested)
        if row.get(caption) is None and row.get("error"):  # As `raycap caption-shards` writes.
            failed += 1
        else:
            yield f"{file}: {where}", row.get(image), row.get(caption)
    if failed:
        say(f"Warning: {file}: {failed:,} images have an error for a caption, and are not scored.")


def _rows(file: Location, options: ResultsOptions) -> tuple[Rows, bool]:
    """The rows, and whether they are JSON."""
    content = file.read_bytes()
    if content.startswith(b"PAR1"):
        try:
            table = pq.read_table(io.BytesIO(content)).to_pylist()
        except (pa.ArrowException, OSError, ValueError) as error:
            raise RaycapError(f"{file}: not valid Parquet: {first_line(error)}") from error
        return [(f"row {index}", row) for index, row in enumerate(table)], False
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"\x80")):
        raise RaycapError(f"{file}: is an archive, a workbook or a pickle. Save it as JSON or CSV.")
    text = _text(file, content, options)
    if not text.strip():
        return [], False
    if is_json(file, text):
        return json_rows(file, text, options), True
    return text_rows(file, text, options), False


def _text(file: Location, content: bytes, options: ResultsOptions) -> str:
    return decode_text(content, file, options.encoding, _ENCODING_FLAG)


def _flat(row: Row, prefix: str = "", depth: int = 0) -> Row:
    """Nested fields get names such as output.text. A list of one item stands for the item."""
    flat: Row = {}
    for name, value in row.items():
        while isinstance(value, list) and len(value) == 1:
            value = value[0]
        if isinstance(value, dict) and depth < _MAX_DEPTH:
            flat |= _flat(value, f"{prefix}{name[:200]}.", depth + 1)
        else:
            flat[f"{prefix}{name}"] = value
    return flat
