"""Images that each have a text file of the same name."""

from collections.abc import Iterator

from raycap.config import DataConfig
from raycap.data.listing import Listing, read_at_most
from raycap.data.samples import BadSample, split_field
from raycap.data.shards.members import MAX_TEXT_BYTES
from raycap.data.shards.sample_texts import describe, find_unused_text, unused_warning
from raycap.data.shards.tars import Member
from raycap.data.sources.formats.pairing import Pairs, without_masks
from raycap.data.sources.formats.table import CaptionTable
from raycap.data.sources.links import LinkGuard
from raycap.errors import RaycapError
from raycap.plaintext import NotText, Text, decode
from raycap.storage import Location, thread_map

_NOT_CAPTIONS = ("readme", "license", "licence", "notes", "classes")
_AT_ONCE = 1024
_Texts = dict[str, tuple[Location, Text | None]]  # By extension. None if the file is too large.


def read(listing: Listing, images: Listing, found: Pairs, config: DataConfig) -> CaptionTable:
    """`listing` has the text files, and `images` the images. They are mostly the same."""
    table, pairs = CaptionTable(listing.root, "images with text files"), without_masks(found)
    splits = folder_splits(images, list(pairs))
    unused: list[str] = []
    for image, texts in _loaded(pairs, listing.root, config):
        with table.row(where := str(image)):
            if isinstance(texts, BadSample):
                raise texts
            parts = {}
            for extension, (file, decoded) in texts.items():
                content = decoded.text.encode(errors="surrogateescape") if decoded else b""
                parts[extension] = Member(file.name, content, None, too_large=not decoded)
                table.warn_of_guess(decoded or Text(""), file)
            name = image.relative_to(images.root)
            entry = describe(name, parts, _named_fields(config, pairs[image], image))
            if config.skip_flagged and table.leave_out_if_flagged(entry.fields):
                continue
            entry.image_id = name if entry.image_id == entry.file_name else entry.image_id
            entry.file_name, entry.captions = name, [text.strip() for text in entry.captions]
            stated = split_field(entry.fields.pop(config.split_column or "split", None))
            entry.split = splits.get(image) or stated
            if not (unused or config.caption_column) and (
                unused_text := find_unused_text(entry, parts)
            ):
                unused.append(unused_warning(where, unused_text))
            table.add(entry, where)
    for file in _orphans(listing, pairs):
        table.note(file, "has no image of the same name")
    table.warnings += unused + _shared_text_warnings(pairs)
    table.warn_of_left_out()
    return table


def folder_splits(listing: Listing, images: list[Location]) -> dict[Location, str | None]:
    likely = zip(images, listing.likely_splits(images), strict=True)
    splits = {image: split or listing.folder_split(image) for image, split in likely}
    # One folder called test is somebody's trial.
    return splits if len(set(splits.values())) > 1 else {}


def _named_fields(
    config: DataConfig, texts: dict[str, Location], image: Location
) -> tuple[str, ...]:
    """The names of --caption-column, but for one that chose the folder of the text files."""
    if not config.caption_column:
        return ()
    folders = {name for file in texts.values() for name in file.parent.uri.lower().split("/")}
    folders -= {*image.parent.uri.lower().split("/")}
    return tuple(name for name in config.caption_column if name.lower().strip("/") not in folders)


def _loaded(
    pairs: Pairs, root: Location, config: DataConfig
) -> Iterator[tuple[Location, _Texts | BadSample]]:
    images = list(pairs)
    texts_apart = [f for i in images for f in pairs[i].values() if f.parent != i.parent]
    bounds = LinkGuard.around(root, texts_apart or images, config.follow_links)
    for start in range(0, len(images), _AT_ONCE):
        batch = images[start : start + _AT_ONCE]
        texts = thread_map(lambda image: _load(pairs[image], bounds, config.encoding), batch)
        yield from zip(batch, texts, strict=True)


def _load(
    files: dict[str, Location], bounds: LinkGuard, encoding: str | None
) -> _Texts | BadSample:
    texts: _Texts = {}
    try:
        if not files:
            raise BadSample("has no .txt file of the same name")
        for extension, file in files.items():
            bounds.check(file)
            content = read_at_most(file, MAX_TEXT_BYTES)
            texts[extension] = file, None if content is None else decode(content, file, encoding)
    except (BadSample, RaycapError) as error:
        if isinstance(error, RaycapError) and not isinstance(error, NotText) and not file.is_local:
            raise  # The store's trouble, which says nothing about the sample.
        return BadSample(str(error).rstrip("."))
    return texts


def _shared_text_warnings(pairs: Pairs) -> list[str]:
    owners: dict[Location, Location] = {}
    for image, texts in pairs.items():
        for file in texts.values():
            if (other := owners.setdefault(file, image)) != image:
                return [f"{other} and {image.name} share {file.name}. If one is a mask, move it."]
    return []


def _orphans(listing: Listing, pairs: Pairs) -> list[Location]:
    used = {file for files in pairs.values() for file in files.values()}
    folders = {file.parent for file in used}
    return [
        file
        for file in listing.visible()
        if file.name.lower().endswith(".txt") and file not in used and file.parent in folders
        if not file.name.lower().startswith(_NOT_CAPTIONS)
    ]
