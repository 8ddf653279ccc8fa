"""The layouts of published datasets: COCO, Karpathy's splits, Stanford, Flickr and FS-COCO."""

import re
from pathlib import PurePosixPath
from typing import Any

from raycap.config import DataConfig
from raycap.data import nested
from raycap.data.cleaning import Cleaner
from raycap.data.images import has_image_extension
from raycap.data.listing import Listing
from raycap.data.readers.cells import Cells
from raycap.data.readers.image_files import LinkGuard
from raycap.data.readers.json_tables import Document, coco_file_name, coco_images
from raycap.data.readers.rows import Row, Rows, numbered_lines
from raycap.data.readers.split_column import find_split_column
from raycap.data.readers.table import CaptionTable, NotCaptions
from raycap.data.samples import (
    SPLITS,
    BadSample,
    Entry,
    caption_list,
    id_field,
    parse_split,
    split_field,
)
from raycap.errors import RaycapError
from raycap.plaintext import decode_text
from raycap.storage import Location

_FLICKR_SPLIT_LIST = re.compile(r"flickr.*\.(train|dev|test)images\.txt", re.IGNORECASE)
# The ids that FS-COCO's authors hold out and report on. The first is the default.
_FSCOCO_TEST_LISTS = ("val_normal.txt", "val_unseen_user.txt")


def read_document(document: Document, table: CaptionTable) -> bool:
    """Fill the table if the JSON has a published layout, and say whether it has."""
    layouts = {
        "coco": ("COCO captions", _is_coco, _read_coco),
        "stanford": ("Stanford paragraphs", _is_stanford, _read_stanford),
        "karpathy": ("Karpathy split", _is_karpathy, _read_karpathy),
    }
    stated, content = document.options.format, document.content
    for name, (title, matches, read) in layouts.items():
        if stated in (None, name) and matches(document):
            table.format = title
            read(document, table)
            return True
    is_coco_table = stated == "coco" and isinstance(content, dict) and "annotations" in content
    if stated not in (None, "json") and not is_coco_table:
        raise NotCaptions(f"{table.file}: is not in the format {stated}. Leave --format out.")
    return False


def _list_under(content: Any, key: str) -> list[Any]:
    items = content.get(key) if isinstance(content, dict) else None
    return items if isinstance(items, list) else []


class _ImageSplits:
    """The splits of the entries of `images`, from whichever field holds them."""

    def __init__(self, document: Document, table: CaptionTable) -> None:
        images = _list_under(document.content, "images")
        options = document.options.below(["images"])
        rows = Rows(document.file, "", options, lambda _: (("", image) for image in images))
        self.column, self.cells = find_split_column(rows, {"filepath"}, table.warnings), Cells()
        stated = options.split_column
        if stated and not any(nested.select(images, nested.steps_of(stated))):
            raise RaycapError(f"{document.file}: no entry of `images` has the field '{stated}'.")

    def take(self, image: Row) -> tuple[str | None, Row]:
        """Its split, and its other fields."""
        self.cells.start(image)
        return self.column.take(self.cells), self.cells.rest


def _is_coco(document: Document) -> bool:
    """COCO has `images`, and `annotations` with a `caption`. With other keys, it is a table."""
    annotations = _list_under(document.content, "annotations")
    named = map(nested.steps_of, document.options.caption_columns)
    others = [steps for steps in named if steps[-1:] != ["caption"]]
    if any(nested.select([*annotations[:10], document.content], steps) for steps in others):
        return False
    return any(isinstance(one, dict) and {"caption", "image_id"} <= {*one} for one in annotations)


def _read_coco(document: Document, table: CaptionTable) -> None:
    images, splits = coco_images(document.content), _ImageSplits(document, table)
    described: dict[str, Entry | None] = {}  # None if its entry of `images` is unusable.
    for index, annotation in table.counted(enumerate(document.content["annotations"])):
        with table.row(where := f"{table.file}: annotations[{index}]"):
            image = described.setdefault(key := str(id_field(annotation)), None)
            if table.cleaner.is_flagged(annotation):
                continue
            if annotation.get("caption") is None:
                raise BadSample("its 'caption' is missing or empty")
            captions = caption_list(annotation["caption"])
            if not (image and images):
                image = described[key] = _coco_image(annotation, images, splits)
            table.add(
                Entry(image.image_id, image.file_name, captions, image.split, image.fields), where
            )
    for image_id, group in images.items():
        for one in group if image_id not in described else ():
            table.note(f"{table.file}: image {image_id}", f"{one['file_name']} has no caption")


def _coco_image(annotation: Row, images: dict[str, list[Row]], splits: _ImageSplits) -> Entry:
    """The annotation's image, as an entry without captions."""
    image_id = id_field(annotation)
    if not images:  # References for scoring often name no files.
        return Entry(image_id, str(coco_file_name(annotation) or image_id), [])
    if (group := images.get(str(image_id))) is None:
        raise BadSample(f"no entry of `images` has id {image_id!r} and a file_name")
    image = group[0]
    if others := [one["file_name"] for one in group if one["file_name"] != image["file_name"]]:
        raise BadSample(f"{image['file_name']} and {others[0]} both have id {image['id']!r}")
    split, rest = splits.take(image)
    fields = {key: value for key, value in rest.items() if key not in ("id", "file_name", "split")}
    return Entry(image["id"], str(image["file_name"]), [], split, fields)


def _is_karpathy(document: Document) -> bool:
    """Karpathy's split JSON has `images`, each with its `split` and `sentences`."""
    return any(
        "filename" in image and isinstance(line, dict) and {"raw", "tokens"} & {*line}
        for image in _list_under(document.content, "images")
        for line in _list_under(image, "sentences")
    )


def _read_karpathy(document: Document, table: CaptionTable) -> None:
    splits = _ImageSplits(document, table)
    for index, image in table.counted(enumerate(document.content["images"])):
        with table.row(where := f"{table.file}: images[{index}]"):
            try:
                name = "/".join(filter(None, [image.get("filepath"), image["filename"]]))
                kept = [line for line in image["sentences"] if not table.cleaner.is_flagged(line)]
                texts = [line.get("raw") or " ".join(line["tokens"]) for line in kept]
            except (AttributeError, KeyError, TypeError):
                cause = "needs a `filename`, and `sentences` with `raw` or `tokens`"
                raise BadSample(cause) from None
            if texts or not image["sentences"]:
                image_id = image.get("cocoid", image.get("imgid", name))
                table.add(Entry(image_id, name, caption_list(texts), splits.take(image)[0]), where)


def _is_stanford(document: Document) -> bool:
    """Stanford's `paragraphs_v1.json` comes with a list of ids for each split."""
    rows = document.content[:10] if isinstance(document.content, list) else []
    return any(isinstance(row, dict) and {"image_id", "paragraph"} <= row.keys() for row in rows)


def _read_stanford(document: Document, table: CaptionTable) -> None:
    splits: dict[str, str] = {}
    for split in SPLITS:
        file = table.file.parent / f"{split}_split.json"
        if not isinstance(ids := file.read_json() if file.is_file() else [], list):
            raise RaycapError(f"{file}: expected a list of image ids.")
        for listed in map(str, ids):
            _list_once(splits, listed, split, file)
    for index, row in enumerate(document.content):
        with table.row(where := f"{table.file}: entry {index}"):
            image_id, paragraphs = id_field(row), caption_list(row.get("paragraph"))
            # Only the name is taken from the URL. Nothing is downloaded.
            name = str(row.get("url") or f"{image_id}.jpg").rpartition("/")[2]
            stated = splits.get(str(image_id)) or split_field(row.get("split"))
            table.add(Entry(image_id, name, [], stated, paragraphs=paragraphs), where)
    described = {str(record.entry.image_id) for record in table.records.values()}
    for listed, split in splits.items():
        if listed not in described:
            table.note(table.file, f"image {listed} is listed for {split} but has no paragraph")
    table.only_listed = "train" in splits.values()


def read_flickr(rows: Rows, table: CaptionTable) -> None:
    """Lines of a name and a caption, with Flickr8k's lists of splits if they lie beside them."""
    splits: dict[str, str] = {}
    folder = rows.file.parent
    for file in folder.children() if folder.is_dir() else ():
        if match := _FLICKR_SPLIT_LIST.fullmatch(file.name):
            for number, line in numbered_lines(_text(file, rows.options.encoding)):
                _list_once(splits, line.strip(), str(parse_split(match[1])), f"{file}:{number}")
    if not any(has_image_extension(row["1"]) for row in rows.sample()):
        splits = {re.sub(r"\.jpe?g$", "", name): split for name, split in splits.items()}
    for where, row in table.counted(rows):
        with table.row(where):
            if isinstance(row, BadSample):
                raise row
            table.add(Entry(row["1"], row["1"], [row["2"]], splits.get(row["1"])), where)
    for name, split in splits.items():
        if name not in table.records:
            table.note(rows.file, f"{name} is listed for {split} but has no caption")
    # Published scores train on the listed images alone.
    table.only_listed = "train" in splits.values()


def _list_once(splits: dict[str, str], name: str, split: str, where: object) -> None:
    """Record an image that a split's list names, unless another split's list names it too."""
    if (other := splits.setdefault(name, split)) != split:
        raise RaycapError(
            f"{where}: {name} is also listed for {other}. Keep each image in one list."
        )


def _text(file: Location, encoding: str | None) -> str:
    return decode_text(file.read_bytes(), file, encoding)


def find_fscoco(listing: Listing) -> Location | None:
    """FS-COCO's folder or the list of held-out ids to use, if one of them was named."""
    place = listing.root if listing.is_folder else listing.files[0]
    if not listing.is_folder and place.name not in _FSCOCO_TEST_LISTS:
        return None
    is_whole = all((listing.root / name).is_dir() for name in ("raster_sketches", "text"))
    return place if is_whole else None


def read_fscoco(place: Location, root: Location, config: DataConfig) -> CaptionTable:
    """FS-COCO has `raster_sketches/<drawer>/<id>.jpg`, and `text/<drawer>/<id>.txt` for each."""
    lists = [root / name for name in _FSCOCO_TEST_LISTS if (root / name).is_file()]
    chosen = next(iter(lists), None) if place == root else place
    table = CaptionTable(root, "FS-COCO", cleaner=Cleaner.of(config))
    texts = _by_drawer_and_id(root / "text")
    ids = _text(chosen, config.encoding) if chosen else ""
    held_out = {line.strip() for _, line in numbered_lines(ids)}
    sketches = _by_drawer_and_id(root / "raster_sketches")
    link_guard = LinkGuard.around(root, [*texts.values(), *sketches.values()], config.follow_links)
    for (drawer, sketch_id), sketch in sketches.items():
        with table.row(where := str(sketch)):
            if (file := texts.pop((drawer, sketch_id), None)) is None:
                raise BadSample("has no .txt file under text/")
            link_guard.check(file)
            try:
                caption = " ".join(_text(file, config.encoding).split())
            except RaycapError as error:
                raise BadSample(str(error)) from error
            split = None
            if chosen:
                split = "test" if sketch_id in held_out else "train"
            name = sketch.relative_to(root)
            table.add(Entry(name, name, [caption], split, {"drawer": drawer}), where)
    for file in texts.values():
        table.note(file, "has no sketch")
    for one in sorted(held_out - {sketch_id for _, sketch_id in sketches}):
        table.note(chosen, f"no sketch has the id {one}")
    return table


def _by_drawer_and_id(folder: Location) -> dict[tuple[str, str], Location]:
    return {
        (file.parent.name, PurePosixPath(file.name).stem): file
        for file in folder.files()
        if not file.name.startswith(".")
        and (has_image_extension(file.name) or file.name.lower().endswith(".txt"))
    }
