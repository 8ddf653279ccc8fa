"""Images that each come with their own caption: in a text file, an .xmp file or their metadata.

A text file has its image's name, and lies beside it or in a parallel folder.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator

from raycap.config import DataConfig
from raycap.data import metadata
from raycap.data.image_names import is_mask_name, masked_stem
from raycap.data.images import has_image_extension
from raycap.data.listing import Listing, read_at_most
from raycap.data.metadata import PhotoCaption
from raycap.data.readers.image_files import LinkGuard
from raycap.data.readers.table import CaptionTable
from raycap.data.samples import BadSample, Entry, split_field, split_from_name
from raycap.data.shards.members import (
    MAX_TEXT_BYTES,
    TEXT_EXTENSIONS,
    describe,
    find_unused_text,
    unused_warning,
)
from raycap.data.shards.tars import Member
from raycap.errors import RaycapError
from raycap.plaintext import NotText, Text, decode
from raycap.progress import Progress
from raycap.storage import Location, thread_map

_NOT_CAPTIONS = ("readme", "license", "licence", "notes", "classes")
_TEXTS_AT_ONCE = 1024
_Texts = dict[str, tuple[Location, Text | None]]  # By extension. None if the file is too large.

_PHOTOS_AT_ONCE = 256

_Pairs = dict[Location, dict[str, Location]]  # Each image's text files, by extension.
_Folders = dict[Location, dict[str, dict[str, Location]]]  # Text files by folder, stem, extension.
_CAPTION_FOLDER = re.compile(r"caption|text|txt|descri", re.IGNORECASE)
_MAX_RIVALS = 64
_TEXT_FILES = (*TEXT_EXTENSIONS, "json")


def read_text_files(
    listing: Listing, images: Listing, found: _Pairs, config: DataConfig
) -> CaptionTable:
    """`listing` has the text files, and `images` the images. They are mostly the same."""
    table = CaptionTable(listing.root, "images with text files")
    pairs = without_masks(found)
    splits = _folder_splits(images, list(pairs))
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
            entry.file_name = name
            entry.captions = [text.strip() for text in entry.captions]
            stated = split_field(entry.fields.pop(config.split_column or "split", None))
            entry.split = splits.get(image) or stated
            looks_for_unused = not (unused or config.caption_column)
            if looks_for_unused and (unused_text := find_unused_text(entry, parts)):
                unused.append(unused_warning(where, unused_text))
            table.add(entry, where)
    for file in _orphans(listing, pairs):
        table.note(file, "has no image of the same name")
    table.warnings += unused + _shared_text_warnings(pairs)
    table.warn_of_left_out()
    return table


def _folder_splits(listing: Listing, images: list[Location]) -> dict[Location, str | None]:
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
    pairs: _Pairs, root: Location, config: DataConfig
) -> Iterator[tuple[Location, _Texts | BadSample]]:
    images = list(pairs)
    texts_apart = [f for i in images for f in pairs[i].values() if f.parent != i.parent]
    link_guard = LinkGuard.around(root, texts_apart or images, config.follow_links)
    for start in range(0, len(images), _TEXTS_AT_ONCE):
        batch = images[start : start + _TEXTS_AT_ONCE]
        texts = thread_map(lambda image: _load(pairs[image], link_guard, config.encoding), batch)
        yield from zip(batch, texts, strict=True)


def _load(
    files: dict[str, Location], link_guard: LinkGuard, encoding: str | None
) -> _Texts | BadSample:
    texts: _Texts = {}
    try:
        if not files:
            raise BadSample("has no .txt file of the same name")
        for extension, file in files.items():
            link_guard.check(file)
            content = read_at_most(file, MAX_TEXT_BYTES)
            texts[extension] = file, None if content is None else decode(content, file, encoding)
    except (BadSample, RaycapError) as error:
        if isinstance(error, RaycapError) and not isinstance(error, NotText) and not file.is_local:
            raise  # A failure of the remote store says nothing about the sample.
        return BadSample(str(error).rstrip("."))
    return texts


def _shared_text_warnings(pairs: _Pairs) -> list[str]:
    owners: dict[Location, Location] = {}
    for image, texts in pairs.items():
        for file in texts.values():
            if (other := owners.setdefault(file, image)) != image:
                return [f"{other} and {image.name} share {file.name}. If one is a mask, move it."]
    return []


def _orphans(listing: Listing, pairs: _Pairs) -> list[Location]:
    used = {file for files in pairs.values() for file in files.values()}
    folders = {file.parent for file in used}
    return [
        file
        for file in listing.visible()
        if file.name.lower().endswith(".txt") and file not in used and file.parent in folders
        if not file.name.lower().startswith(_NOT_CAPTIONS)
    ]


def read_photo_metadata(listing: Listing, config: DataConfig) -> CaptionTable:
    table = CaptionTable(listing.root, "photos with captions in their metadata")
    found = _photo_captions(listing, config)
    captioned = {image for image, x in found.items() if isinstance(x, PhotoCaption) and x.text}
    images = list(without_masks({x: {"xmp": x} if x in captioned else {} for x in found}))
    splits = _folder_splits(listing, images)
    for image in images:
        with table.row(where := str(image)):
            if isinstance(caption := found[image], BadSample):
                raise caption
            if not caption.text:
                raise BadSample("has no caption in its metadata, nor in an .xmp file")
            table.warn_of_guess(Text(caption.text, caption.guess), f"The caption in {image}")
            name = image.relative_to(listing.root)
            fields = {"keywords": caption.keywords} if caption.keywords else {}
            table.add(Entry(name, name, [caption.text], splits.get(image), fields), where)
    return table


def _photo_captions(
    listing: Listing, config: DataConfig
) -> dict[Location, PhotoCaption | BadSample]:
    pairs = pair_up(listing.visible(), ("xmp",))
    link_guard = LinkGuard.around(listing.root, list(pairs), config.follow_links)

    def attempt(image: Location) -> PhotoCaption | BadSample:
        try:
            for file in (image, *pairs[image].values()):
                link_guard.check(file)
            return _photo_caption(image, pairs[image].get("xmp"), config.encoding)
        except (BadSample, RaycapError) as error:
            if isinstance(error, RaycapError) and not image.is_local:
                raise  # A failure of the remote store says nothing about the photo.
            return BadSample(str(error).rstrip("."))

    found: dict[Location, PhotoCaption | BadSample] = {}
    rest = iter(pairs)
    with Progress("read metadata", len(pairs), "images") as progress:
        while batch := list(itertools.islice(rest, _PHOTOS_AT_ONCE)):
            found |= zip(batch, thread_map(attempt, batch), strict=True)
            progress.advance(len(batch))
    return found


def _photo_caption(image: Location, sidecar: Location | None, encoding: str | None) -> PhotoCaption:
    """A sidecar comes first: programs write to it, and leave the photo as it was."""
    if sidecar:
        with metadata.open_xmp_sidecar(sidecar) as packet:
            fields = metadata.read_xmp(packet)
        if text := metadata.first_caption([*fields.descriptions, *fields.alt_texts]):
            return PhotoCaption(text, fields.keywords)
    return metadata.read_embedded_caption(image, encoding)


def pair_up(files: list[Location], extensions: tuple[str, ...] = _TEXT_FILES) -> _Pairs:
    """photo.jpg goes with photo.txt or photo.jpg.txt."""
    texts = _by_folder(files, extensions)
    images = (file for file in files if has_image_extension(file.name))
    return {image: _texts_of(image, texts.get(image.parent, {})) for image in images}


def without_masks(pairs: _Pairs) -> _Pairs:
    """Leave out masks and the like: they have no text, and are named after an image that has."""
    captioned = {(image.parent, stem_of(image)) for image, texts in pairs.items() if texts}
    stems = {stem for _, stem in captioned}

    def is_mask(image: Location) -> bool:
        stem = masked_stem(stem_of(image))
        if stem != stem_of(image) and (image.parent, stem.removesuffix(".jpg")) in captioned:
            return True
        return stem in stems and is_mask_name(image.parent.name)

    return {image: texts for image, texts in pairs.items() if texts or not is_mask(image)}


def pair_apart(
    images: list[Location], root: Location, files: list[Location], config: DataConfig
) -> _Pairs:
    """images/photo.jpg goes with texts/photo.txt, if the folders share most of their names."""
    texts = _by_folder(files)
    by_folder: dict[Location, list[Location]] = defaultdict(list)
    for image in images:
        by_folder[image.parent].append(image)
    holders: dict[str, list[Location]] = defaultdict(list)
    # Where each of many folders has a 1.txt, compare only those that are one step away.
    near: dict[str, list[Location]] = defaultdict(list)
    for folder, stems in texts.items():
        if folder not in by_folder:
            for stem in stems:
                holders[stem].append(folder)
            for key in _neighbourhood(folder):
                near[key].append(folder)
    pairs: _Pairs = {image: {} for image in images}
    masks = {folder for folder in by_folder if folder != root and is_mask_name(folder.name)}
    photos = {stem_of(image) for image in images if image.parent not in masks}
    for folder, its_images in by_folder.items():
        if folder in masks and masked_stem(stem_of(its_images[0])) in photos:
            continue
        groups = [
            holders.get(name, []) for one in its_images[:20] for name in (stem_of(one), one.name)
        ]
        groups += [near.get(key, []) for key in _neighbourhood(folder)]
        rivals = {one for group in groups if len(group) <= _MAX_RIVALS for one in group}
        fitting = [
            one
            for one in sorted(rivals)
            if _may_pair(folder, one, by_folder, len(rivals))
            and 2 * sum(bool(_texts_of(image, texts[one])) for image in its_images)
            > len(texts[one])
        ]
        if fitting:
            chosen = texts[_choose_folder(folder, fitting, config)]
            pairs |= {image: _texts_of(image, chosen) for image in its_images}
    return pairs


def _may_pair(
    images: Location, texts: Location, image_folders: dict[Location, list[Location]], rivals: int
) -> bool:
    """Folders pair neither across splits, nor as cats/images and dogs/texts would."""
    image_path, text_path = ({*folder.uri.split("/")} for folder in (images, texts))
    splits = [
        split_from_name("/".join(sorted(names)))
        for names in (image_path - text_path, text_path - image_path)
    ]
    if all(splits) and splits[0] != splits[1]:
        return False
    is_only = rivals == 1 and len(image_folders) == 1
    return is_only or not _neighbourhood(images).isdisjoint(_neighbourhood(texts))


def _choose_folder(images: Location, folders: list[Location], config: DataConfig) -> Location:
    def differing(folder: Location) -> set[str]:
        return {*folder.uri.lower().split("/")} - {*images.uri.lower().split("/")}

    named = {name.lower().strip("/") for name in config.caption_column or ()}
    for test in (named.intersection, lambda names: any(map(_CAPTION_FOLDER.search, names))):
        folders = [folder for folder in folders if test(differing(folder))] or folders
    if len(folders) > 1:
        example = min(differing(folders[0]), default=folders[0].name)
        raise RaycapError(
            f"{folders[0]} and {folders[1]} could both hold the captions of {images}. "
            f"Choose with --caption-column, as in --caption-column {example}."
        )
    return folders[0]


def _neighbourhood(folder: Location) -> set[str]:
    """A folder's path, whole and without each of its names. Parallel folders share one of these."""
    names = folder.uri.split("/")
    return {folder.uri, *("/".join(names[:at] + names[at + 1 :]) for at in range(len(names)))}


def _by_folder(files: list[Location], extensions: tuple[str, ...] = _TEXT_FILES) -> _Folders:
    texts: _Folders = {}
    for file in files:
        stem, _, extension = file.name.rpartition(".")
        if extension.lower() in extensions:
            texts.setdefault(file.parent, {}).setdefault(stem, {})[extension.lower()] = file
    return texts


def _texts_of(image: Location, texts: dict[str, dict[str, Location]]) -> dict[str, Location]:
    return texts.get(stem_of(image), {}) | texts.get(image.name, {})


def stem_of(file: Location) -> str:
    return file.name.rpartition(".")[0]
