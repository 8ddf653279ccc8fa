"""A model's results: a caption for each image, which may be empty, and that image's reference."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from operator import attrgetter
from pathlib import PurePosixPath
from typing import Any, NamedTuple, Self

from raycap.data import nested
from raycap.data.listing import list_files
from raycap.data.readers.cells import Cells
from raycap.data.readers.columns import choose_columns
from raycap.data.readers.formats import read_rows
from raycap.data.readers.rows import TableOptions
from raycap.data.readers.values import unwrap
from raycap.data.resolver import Resolver, Wanted
from raycap.data.samples import BadSample, Entry
from raycap.errors import RaycapError
from raycap.plaintext import check_encoding, decode_text
from raycap.progress import say
from raycap.storage import Location, thread_map

_ENCODING_FLAG = "--results-encoding"
_BESIDE_IMAGES = (".txt", ".caption")
_ENDINGS = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", *_BESIDE_IMAGES)

_Result = tuple[str, str, str]  # Its place, its image and its caption.


class Reference(NamedTuple):
    image_id: str
    file_name: str
    texts: list[str]
    other_ids: tuple[str, ...] = ()  # A table's `id` or `key`, which may also be a row's number.

    @classmethod
    def of(cls, entry: Entry, paragraphs: bool = False) -> Self:
        texts = (entry.paragraphs if paragraphs else []) or entry.captions or entry.paragraphs
        ids = (value for name, value in entry.fields.items() if name.lower() in ("id", "key"))
        others = tuple(str(value) for value in ids if isinstance(value, int | str))
        return cls(str(entry.image_id).strip(), entry.file_name, texts, others)

    def __str__(self) -> str:
        has_id = self.image_id != self.file_name
        return f"{self.file_name} (id {self.image_id})" if has_id else self.file_name


def read_results(place: Location, options: TableOptions) -> dict[str, str]:
    """Each image's caption, from a file, a pattern, or a folder of tables or of text files."""
    check_encoding(options.encoding, _ENCODING_FLAG)
    results: dict[str, str] = {}
    for where, image, caption in _results(place, replace(options, is_results=True)):
        try:
            Entry(image, image, [caption]).check_limits()
        except BadSample as error:
            raise RaycapError(f"{where}: {error}.") from error
        if image in results:
            raise RaycapError(f"{where}: image {image} has two captions. Keep one for each image.")
        results[image] = caption
    if not results:
        raise RaycapError(f"{place}: holds no results.")
    if empty := sum(not caption.strip() for caption in results.values()):
        say(f"Warning: {place}: {empty:,} of its {len(results):,} captions are empty, and score 0.")
    return results


def _results(place: Location, options: TableOptions) -> Iterator[_Result]:
    listing = list_files(place)
    files, ending = listing.files, None
    if listing.is_folder:
        kinds = {file: PurePosixPath(file.name).suffix.lower() for file in listing.visible()}
        # As for any folder of Parquet, a name that begins with _ is metadata.
        kinds = {file: x for file, x in kinds.items() if file.name[0] != "_" or x in _BESIDE_IMAGES}
        counts = Counter(kind for kind in kinds.values() if kind in _ENDINGS)
        ending = max(counts, key=counts.__getitem__, default=None)
        tied = [kind for kind in counts if counts[kind] == counts[str(ending)]]
        if len(tables := [kind for kind in tied if kind not in _BESIDE_IMAGES]) > 1:
            raise RaycapError(
                f"{place}: its {tables[0]} and its {tables[1]} files could both be the results. "
                f"Name one file, or a pattern such as '{place}/*{tables[0]}'."
            )
        files = [file for file, kind in kinds.items() if kind == ending]
    if ending in _BESIDE_IMAGES and len(files) > 1:
        for file, content in zip(files, thread_map(Location.read_bytes, files), strict=True):
            text = decode_text(content, file, options.encoding, _ENCODING_FLAG)
            yield str(file), file.relative_to(listing.root).rpartition(".")[0], text.strip()
    else:
        for file in files:
            if len(files) == 1 or file.info().size:  # A part may have no rows.
                yield from _table(file, options)


def _table(file: Location, options: TableOptions) -> Iterator[_Result]:
    rows = read_rows(file, options)
    if not next(iter(rows), None):
        return
    columns, cells = choose_columns(rows), Cells()
    for where, row in rows:
        try:
            if isinstance(row, BadSample):
                raise row
            cells.start(row)
            if row.get("error") and not nested.select(row, nested.steps_of(columns.image[0])):
                continue  # As caption-shards reports a sample that has no image.
            image = str(cells.image(columns.image)[0]).strip()
            found = cells.take(columns.captions[0])
            # A failure leaves an empty cell, a null or an error. Any other row is of another shape.
            if not (found or rows.header or row.get("error") or None in row.values()):
                raise cells.missing(columns.captions[0])
            if not image:
                raise cells.missing(columns.image)
            yield where, image, _only_caption(found)
        except BadSample as error:
            raise RaycapError(f"{where}: {error}.") from error


def _only_caption(cells: list[Any]) -> str:
    parsed = (nested.parsed(x) if str(x).startswith("[{") else x for x in cells)
    texts = [unwrap(x) for cell in parsed for x in (cell if isinstance(cell, list) else [cell])]
    if len(texts) > 1:
        raise BadSample(
            f"has {len(texts)} captions. Keep one for each image, and check that the results come "
            "before the references"
        )
    text = texts[0] if texts else None
    if text is None or text != text:  # pandas writes NaN for a missing text.
        return ""
    if not isinstance(text, str):
        raise BadSample("its caption is no text")
    return text


def match_references(
    images: Collection[str],
    references: Sequence[Reference],
    results: object,
    source: object,
    wanted: str = "caption",
) -> list[Reference]:
    """The reference of each of `images`. `results` and `source` name the files in messages."""
    found = _matches(images, references)
    if unknown := [image for image, some in found.items() if not some]:
        example = "".join(f", whose images have names like {x.file_name}" for x in references[:1])
        raise RaycapError(
            f"{results}: {len(unknown):,} of its {len(images):,} images, such as {unknown[0]}, "
            f"have no {wanted} in {source}{example}. Check that the two belong together."
        )
    named_by: dict[int, str] = {}
    for image, (first, *others) in found.items():
        if others:
            one, other = references[first], references[others[0]]
            advice = "In the results, give each image's whole name."
            if one.file_name == other.file_name:
                advice = "If shards reuse their keys, add --set data.prefix_keys=true."
            raise RaycapError(
                f"{source}: several images match {image}, such as {one} and {other}. {advice}"
            )
        if (earlier := named_by.setdefault(first, image)) != image:
            raise RaycapError(
                f"{results}: {earlier} and {image} are both {references[first]}, which so has two "
                "captions. Keep one for each image."
            )
    for number, image in named_by.items():
        if image not in (references[number].image_id, references[number].file_name):
            say(f"score: matched names such as {image} to {references[number]}")
            break
    return [references[number] for number in named_by]


def _matches(images: Collection[str], references: Sequence[Reference]) -> dict[str, list[int]]:
    # If all results give an id, as COCO's do, it does not matter what the files are called.
    for name_of in (attrgetter("image_id"), attrgetter("file_name")):
        found: dict[str, list[int]] = {image: [] for image in images}
        for number, reference in enumerate(references):
            found.get(name_of(reference), []).append(number)
        if all(found.values()):
            return found
    ids = [
        (number, image_id)
        for number, reference in enumerate(references)
        for image_id in (reference.image_id, *reference.other_ids)
        if image_id != reference.file_name
    ]
    resolver = Resolver([reference.file_name for reference in references], ids=ids)
    matches = resolver.resolve([Wanted(image) for image in images])
    return {image: match.images for image, match in zip(images, matches, strict=True)}
