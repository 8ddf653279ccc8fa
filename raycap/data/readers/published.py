"""The layouts of published datasets: COCO, Karpathy's splits, Stanford, Flickr and FS-COCO."""

import contextlib
import re
from pathlib import PurePosixPath
from typing import Any

from raycap.config import DataConfig
from raycap.data import nested
from raycap.data.cleaning import Cleaner
from raycap.data.image_names import is_image_name
from raycap.data.images import has_image_extension
from raycap.data.listing import Listing
from raycap.data.readers.columns import IMAGE_COLUMNS, mostly
from raycap.data.readers.image_files import LinkGuard
from raycap.data.readers.table import (
    CaptionTable,
    MatchLevel,
    first_lines,
    list_once,
    numbered_lines,
)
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

_FLICKR_LINE = re.compile(r"\s*+([^\t]+?)#\d+\s*\t(.*)")
# The same line after a spreadsheet or an editor has changed its delimiter and quotes.
_RESAVED_LINE = re.compile(r'\s*+"?([^\t"]+?\.\w{3,4}(?:\.\d)?)#\d+"? *([\t,;| ])(.*)')
# An id with a digit, a number or an extension. The caption follows a space, or a numbered id.
_PLAIN_LINE = re.compile(
    r'\s*+"?([^\s",;|#]++)(?:(?:#[a-z]{2,4})?#\d+"? *([\t,;| ])|([ \xa0])(?![,;|\t]))(.*)'
)
_SPACED_NAME = re.compile(r'\s*+([^\t",;|]{1,255}?\.\w{3,4}):? ++(?![,;|])([^\t]*)$')
_QUOTED = re.compile(r'"((?:[^"]|"")*+)"')
_FLICKR_SPLIT_LIST = re.compile(r"flickr.*\.(train|dev|test)images\.txt", re.IGNORECASE)

# The ids that FS-COCO's authors hold out and report on. The first is the default.
_FSCOCO_TEST_LISTS = ("val_normal.txt", "val_unseen_user.txt")


def is_coco(content: Any, config: DataConfig) -> bool:
    """COCO has `images`, and `annotations` with a `caption`. For other keys, see `coco_rows`."""
    annotations = content.get("annotations") if isinstance(content, dict) else None
    if not isinstance(annotations, list):
        return False
    named = [nested.steps_of(path) for path in config.caption_column or ()]
    others = [steps for steps in named if steps[-1:] != ["caption"]]
    if any(nested.select([*annotations[:10], content], steps) for steps in others):
        return False
    return any(
        isinstance(annotation, dict) and {"caption", "image_id"} <= {*annotation}
        for annotation in annotations
    )


def coco_rows(content: dict[str, Any]) -> list[Any]:
    """Each annotation as a row, with the fields of the image that its `image_id` points at."""
    pointing = [
        key
        for key, rows in content.items()
        if key != "images" and isinstance(rows, list)
        if any(isinstance(row, dict) and "image_id" in row for row in rows[:10])
    ]
    pointing = ["annotations"] if "annotations" in pointing else pointing
    if len(pointing) != 1 or not (images := _coco_images(content.get("images"))):
        return []

    def row(annotation: Any) -> Any:
        with contextlib.suppress(BadSample):
            if len(group := images.get(str(id_field(annotation)), [])) == 1:
                return group[0] | annotation | {"id": group[0]["id"]}
        return annotation

    return list(map(row, content[pointing[0]]))


def read_coco(file: Location, content: dict[str, Any], config: DataConfig) -> CaptionTable:
    table = CaptionTable(file, "COCO captions", cleaner=Cleaner.of(config))
    images = _coco_images(content.get("images"))
    captioned = set()
    for index, annotation in table.counted(enumerate(content["annotations"])):
        with table.row(where := f"{file}: annotations[{index}]"):
            captioned.add(str(id_field(annotation)))
            if not table.cleaner.is_flagged(annotation):
                table.add(
                    _coco_entry(annotation | {"image_id": id_field(annotation)}, images), where
                )
    for image_id, group in images.items():
        if image_id not in captioned:
            for image in group:
                table.note(f"{file}: image {image_id}", f"{image['file_name']} has no caption")
    return table


def _coco_images(listed: Any) -> dict[str, list[dict[str, Any]]]:
    images: dict[str, list[dict[str, Any]]] = {}
    for image in listed if isinstance(listed, list) else []:
        with contextlib.suppress(BadSample):  # Reported later, through its annotations.
            if isinstance(image, dict) and (name := _coco_file_name(image)):
                image_id = id_field(image, "id" if "id" in image else "image_id")
                whole = image | {"id": image_id, "file_name": name}
                images.setdefault(str(image_id), []).append(whole)
    return images


def _coco_file_name(fields: dict[str, Any]) -> Any:
    """Home-made COCO files use other keys than `file_name`."""
    usual = filter(None, map(fields.get, (*IMAGE_COLUMNS, "file")))
    # Beside a URL, the id is the better guide to the file's name.
    others = (value for value in fields.values() if is_image_name(value) and "://" not in value)
    return next(usual, None) or next(others, None)


def _coco_entry(annotation: dict[str, Any], images: dict[str, list[dict[str, Any]]]) -> Entry:
    captions = caption_list(annotation.get("caption"))
    if not images:  # References for scoring often name no files.
        return Entry(
            annotation["image_id"],
            str(_coco_file_name(annotation) or annotation["image_id"]),
            captions,
        )
    if (group := images.get(str(annotation["image_id"]))) is None:
        raise BadSample(f"no entry of `images` has id {annotation['image_id']!r} and a file_name")
    image = group[0]
    if others := [one["file_name"] for one in group if one["file_name"] != image["file_name"]]:
        raise BadSample(f"{image['file_name']} and {others[0]} both have id {image['id']!r}")
    fields = {key: value for key, value in image.items() if key not in ("id", "file_name", "split")}
    split = split_field(image.get("split"))
    return Entry(image["id"], str(image["file_name"]), captions, split, fields)


def is_karpathy(content: Any, config: DataConfig) -> bool:
    """Karpathy's split JSON has `images`, each with its `split` and `sentences`."""
    images = content.get("images") if isinstance(content, dict) else None
    return isinstance(images, list) and any(
        isinstance(image, dict) and "filename" in image and _has_sentences(image)
        for image in images
    )


def _has_sentences(image: dict[str, Any]) -> bool:
    lines = image.get("sentences")
    return isinstance(lines, list) and any(
        isinstance(line, dict) and {"raw", "tokens"} & {*line} for line in lines
    )


def read_karpathy(file: Location, content: dict[str, Any], config: DataConfig) -> CaptionTable:
    table = CaptionTable(file, "Karpathy split", cleaner=Cleaner.of(config))
    for index, image in table.counted(enumerate(content["images"])):
        with table.row(where := f"{file}: images[{index}]"):
            lines = image.get("sentences") if isinstance(image, dict) else None
            if config.skip_flagged and lines and isinstance(lines, list):
                image["sentences"] = [x for x in lines if not table.cleaner.is_flagged(x)]
                if not image["sentences"]:
                    continue
            table.add(_karpathy_entry(image), where)
    return table


def _karpathy_entry(image: Any) -> Entry:
    try:
        name = "/".join(filter(None, [image.get("filepath"), image["filename"]]))
        texts = [line.get("raw") or " ".join(line["tokens"]) for line in image["sentences"]]
    except (AttributeError, KeyError, TypeError):
        raise BadSample("needs a `filename`, and `sentences` with `raw` or `tokens`") from None
    image_id = image.get("cocoid", image.get("imgid", name))
    return Entry(image_id, name, caption_list(texts), split_field(image.get("split")))


def is_stanford(content: Any, config: DataConfig) -> bool:
    """Stanford's `paragraphs_v1.json` comes with a list of ids for each split."""
    return isinstance(content, list) and any(
        isinstance(row, dict) and {"image_id", "paragraph"} <= row.keys() for row in content[:10]
    )


def read_stanford(file: Location, content: list[Any], config: DataConfig) -> CaptionTable:
    table = CaptionTable(file, "Stanford paragraphs", cleaner=Cleaner.of(config))
    splits = _stanford_splits(file.parent)
    for index, row in enumerate(content):
        with table.row(where := f"{file}: entry {index}"):
            image_id, paragraphs = id_field(row), caption_list(row.get("paragraph"))
            # Only the name is taken from the URL. Nothing is downloaded.
            name = str(row.get("url") or f"{image_id}.jpg").rpartition("/")[2]
            entry = Entry(image_id, name, [], splits.get(str(image_id)), paragraphs=paragraphs)
            table.add(entry, where)
    described = {str(record.entry.image_id) for record in table.records.values()}
    for image_id, split in splits.items():
        if image_id not in described:
            table.note(file, f"image {image_id} is listed for {split} but has no paragraph")
    table.only_listed = "train" in splits.values()
    return table


def _stanford_splits(folder: Location) -> dict[str, str]:
    splits: dict[str, str] = {}
    for split in SPLITS:
        file = folder / f"{split}_split.json"
        ids = file.read_json() if file.is_file() else []
        if not isinstance(ids, list):
            raise RaycapError(f"{file}: expected a list of image ids.")
        for image_id in map(str, ids):
            list_once(splits, image_id, split, file)
    return splits


def is_flickr(text: str, loosely: bool) -> bool:
    """Flickr's lines are `image.jpg#0<TAB>caption`. With `loosely`, `id caption` counts too."""
    lines = text[:4096].lstrip().split("\n")[:10]
    if any(_FLICKR_LINE.match(line) or (loosely and _RESAVED_LINE.match(line)) for line in lines):
        return True
    filled = [line for line in lines if line.strip()]
    return loosely and 2 * sum(map(_starts_with_id, filled)) > len(filled)


def _starts_with_id(line: str) -> bool:
    if _name_and_text(line):
        return True
    if not (match := _PLAIN_LINE.match(line)) or match[2]:
        return bool(match)
    # In `1 (2).jpg,a dog`, the space is part of a table's first cell.
    is_table = "\t" in line or re.search(r"\.\w{3,4}\"?[,;|]", match[4])
    if is_table or not re.search(r"[^\W\d]", match[4]):
        return False
    return is_image_name(match[1]) or bool(re.search(r"\d", match[1]))


def read_flickr(file: Location, text: str, config: DataConfig) -> CaptionTable:
    if is_flickr(text, loosely=False):
        level = MatchLevel.EXACT
    elif any(map(_RESAVED_LINE.match, text[:4096].lstrip().split("\n")[:10])):
        level = MatchLevel.LIKELY
    else:
        level = MatchLevel.INFERRED
    is_plain = level is MatchLevel.INFERRED
    table = CaptionTable(
        file,
        "ids and captions" if is_plain else "Flickr token file",
        match=level,
        cleaner=Cleaner.of(config),
    )
    splits = _flickr_splits(file.parent, table, config.encoding)
    parse = _parse_plain_line if is_plain else _parse_flickr_line
    first = first_lines(text, 10)
    if is_plain and mostly(first, _name_and_text):
        parse = _name_and_text
    lines = [(n, parse(line)) for n, line in numbered_lines(text) if line.strip(' \t,;|"')]
    if all("\t" in parts[1] for _, parts in lines if parts):  # Drop an extra column.
        lines = [(n, parts and (parts[0], parts[1].split("\t")[0])) for n, parts in lines]
    if is_plain and not splits.keys() & {parts[0] for _, parts in lines if parts}:
        splits = {name.rpartition(".")[0]: split for name, split in splits.items()}
    quoted = _are_quoted([parts[1] for _, parts in lines if parts])
    for number, parts in table.counted(lines):
        with table.row(where := f"{file}:{number}"):
            if not parts:
                start = "an id, a space" if is_plain else "image.jpg#0, a tab"
                raise BadSample(f"expected {start} and a caption")
            name, caption = parts
            if quoted and (inside := _QUOTED.fullmatch(caption)):
                caption = inside[1].replace('""', '"').strip()
            table.add(Entry(name, name, [caption], splits.get(name)), where)
    for name, split in splits.items():
        if name not in table.records:
            table.note(file, f"{name} is listed for {split} but has no caption")
    # Published scores train on the listed images alone.
    table.only_listed = "train" in splits.values()
    return table


def _parse_flickr_line(line: str) -> tuple[str, str] | None:
    if match := _FLICKR_LINE.match(line):
        return re.sub(r"#[a-z]{2,4}$", "", match[1]), match[2].strip()
    if match := _RESAVED_LINE.match(line):
        return match[1], match[3].strip().rstrip(match[2]).strip()
    return None


def _name_and_text(line: str) -> tuple[str, str] | None:
    """A file name may hold spaces, as its extension shows where it ends."""
    match = _SPACED_NAME.match(line)
    return (match[1], match[2].strip()) if match and is_image_name(match[1]) else None


def _parse_plain_line(line: str) -> tuple[str, str] | None:
    if not (match := _PLAIN_LINE.match(line)):
        return None
    return match[1].removesuffix(":"), match[4].strip().rstrip(match[2] or "").strip()


def _are_quoted(captions: list[str]) -> bool:
    """Whether the quotes are CSV quoting: around every caption, or around those that need them."""
    marked = [caption for caption in captions if '"' in caption]
    if not marked or not all(map(_QUOTED.fullmatch, marked)):
        return False
    return len(marked) == len(captions) or all(re.search(r'""|[\t,;|]', one) for one in marked)


def _flickr_splits(folder: Location, table: CaptionTable, encoding: str | None) -> dict[str, str]:
    splits: dict[str, str] = {}
    for file in folder.children() if folder.is_dir() else ():
        if match := _FLICKR_SPLIT_LIST.fullmatch(file.name):
            for number, line in numbered_lines(decode_text(file.read_bytes(), file, encoding)):
                list_once(splits, line.strip(), str(parse_split(match[1])), f"{file}:{number}")
    return splits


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
    ids = decode_text(chosen.read_bytes(), chosen, config.encoding) if chosen else ""
    held_out = {line.strip() for _, line in numbered_lines(ids)}
    sketches = _by_drawer_and_id(root / "raster_sketches")
    link_guard = LinkGuard.around(root, [*texts.values(), *sketches.values()], config.follow_links)
    for (drawer, sketch_id), sketch in sketches.items():
        with table.row(where := str(sketch)):
            if (file := texts.pop((drawer, sketch_id), None)) is None:
                raise BadSample("has no .txt file under text/")
            link_guard.check(file)
            try:
                caption = " ".join(decode_text(file.read_bytes(), file, config.encoding).split())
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
