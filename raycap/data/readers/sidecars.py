"""Images that each come with their own caption: in a text file, an .xmp file or their metadata."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import TypeVar

from raycap.config import DataConfig
from raycap.data import metadata
from raycap.data.authors import Authors, Existing
from raycap.data.cleaning import Cleaner
from raycap.data.listing import Listing, read_at_most
from raycap.data.metadata import PhotoCaption
from raycap.data.readers.image_files import LinkGuard
from raycap.data.readers.pairing import Pairs, pair_up, without_masks
from raycap.data.readers.table import CaptionTable
from raycap.data.review import ReviewRow
from raycap.data.sample_files import MAX_TEXT_BYTES, Files, choose_image, describe
from raycap.data.samples import DRAFT, Ambiguous, BadSample, Entry, Record, split_in
from raycap.errors import RaycapError
from raycap.plaintext import NotText, UnsureEncoding, decode_text, detect_encoding
from raycap.progress import Progress
from raycap.storage import Location, thread_map

T = TypeVar("T")
_NOT_CAPTIONS = ("readme", "license", "licence", "notes", "classes")
_FILES_AT_ONCE = 1024
_MANY_PHOTOS = 3  # A text that is only in their EXIF, and the same in so many, is their camera's.


def read_text_files(
    listing: Listing, images: Listing, found: Pairs, config: DataConfig
) -> CaptionTable:
    """`listing` has the text files, and `images` the images. They are mostly the same."""
    table = CaptionTable(listing.root, "images with text files", Cleaner.of(config))
    pairs = without_masks(found)
    splits = _folder_splits(images, list(pairs))
    apart = [file for x in pairs for file in pairs[x].values() if file.parent != x.parent]
    link_guard = LinkGuard.around(listing.root, apart or list(pairs), config.follow_links)
    authors = Authors(listing.files if images is listing else [*listing.files, *images.files])
    # A folder's listing shows all its records, which spares a look for one beside each image.
    has_record = not images.is_folder or authors.knows_of(images.root)
    drafts: dict[Location, Existing] = {}

    def load(image: Location) -> Files:
        files = _load(pairs[image], link_guard)
        if not (has_record and authors.knows_of(image.parent)):
            return files
        for name, content in files.items():
            if content and not name.endswith("json"):
                lines = authors.in_text(image, pairs[image][name], content)
                if draft := next((line for line in lines if line.is_models), None):
                    drafts[image] = draft
                    files[name] = "\n".join(x.text for x in lines if not x.is_models).encode()
        return files

    loaded = _read_each(pairs, load, "read captions")
    to_utf8 = _transcoder(list(loaded.values()), listing.root, config.encoding)
    sharers = _sharers(pairs) if config.clean or config.image_column else {}
    for image in pairs:
        with table.row(where := str(image)):
            if image in drafts and not _holds_captions(loaded[image]):
                _add_draft(table, image, images.root, drafts[image])
                continue
            if image in sharers and not _is_chosen(image, sharers[image], config):
                continue
            if isinstance(contents := loaded.pop(image), BadSample):
                raise contents
            files = {x: text and to_utf8(text, pairs[image][x]) for x, text in contents.items()}
            name = image.relative_to(images.root)
            named = _named_fields(config, pairs[image], image)
            if entry := describe(name, files, named, table.cleaner):
                entry.image_id = name if entry.image_id == entry.file_name else entry.image_id
                entry.file_name = name
                entry.captions = [text.strip() for text in entry.captions]
                column = config.split_column or "split"
                stated = split_in(
                    entry.fields, column, config.clean and config.split_column is None
                )
                entry.fields.pop(column, None)
                entry.split = splits.get(image) or stated
                table.add(entry, where)
    for file in _orphans(listing, pairs):
        table.note(file, "has no image of the same name")
    return table


def _holds_captions(files: Files | BadSample) -> bool:
    if isinstance(files, BadSample):
        return True
    entry = describe("", files, (), Cleaner())
    return bool(entry and entry.text_count)


def _add_draft(table: CaptionTable, image: Location, root: Location, draft: Existing) -> None:
    assert draft.note
    name = image.relative_to(root)
    row = ReviewRow(name, draft.text, draft.note.stamp, keywords=list(draft.note.keywords))
    entry = Entry(name, name, [draft.text], DRAFT)
    # Beside 1.jpg, 1.txt may be the draft of 1.png.
    sibling = draft.file.parent / draft.note.image
    is_anothers = sibling.name != image.name and sibling.exists()
    table.cleaner.clean(entry)
    if entry.captions and draft.note.author == "model" and not is_anothers:
        table.drafts[name] = Record(entry, str(image), rows=(row,))


def _folder_splits(listing: Listing, images: list[Location]) -> dict[Location, str | None]:
    likely = zip(images, listing.likely_splits(images), strict=True)
    splits = {image: split or listing.folder_split(image) for image, split in likely}
    # One folder called test is somebody's trial.
    return splits if len(set(splits.values())) > 1 else {}


def _read_each(
    pairs: Pairs, read: Callable[[Location], T], title: str
) -> dict[Location, T | BadSample]:
    def attempt(image: Location) -> T | BadSample:
        try:
            return read(image)
        except BadSample as error:
            return error.with_traceback(None)
        except RaycapError as error:
            if not image.is_local:
                raise  # A failure of the remote store says nothing about the sample.
            return BadSample(str(error).rstrip("."))

    found: dict[Location, T | BadSample] = {}
    rest = iter(pairs)
    with Progress(title, len(pairs), "images") as progress:
        while batch := list(itertools.islice(rest, _FILES_AT_ONCE)):
            found |= zip(batch, thread_map(attempt, batch), strict=True)
            progress.advance(len(batch))
    return found


def _load(files: dict[str, Location], link_guard: LinkGuard) -> Files:
    if not files:
        raise BadSample("has no .txt file of the same name")
    for file in files.values():
        link_guard.check(file)
    return {name: read_at_most(file, MAX_TEXT_BYTES) for name, file in files.items()}


def _transcoder(
    loaded: list[Files | BadSample], folder: Location, stated: str | None
) -> Callable[[bytes, Location], bytes]:
    """One caption is too short to tell its code page, so those that have one are judged as one."""
    contents = (x for files in loaded if isinstance(files, dict) for x in files.values() if x)
    coded = list(filter(_is_in_code_page, contents))
    pooled = None
    if coded and not stated:
        try:
            pooled = detect_encoding(b"\n".join(coded), f"{folder}: one of its text files")
        except UnsureEncoding:
            raise
        except NotText:
            pass  # Each of them is then judged, and rejected, by itself.

    def to_utf8(content: bytes, file: Location) -> bytes:
        if not stated and b"\0" not in content and not _is_in_code_page(content):
            return content
        try:
            encoding = stated or (pooled if b"\0" not in content else None)
            return decode_text(content, file, encoding).encode(errors="surrogateescape")
        except NotText as error:
            kind = Ambiguous if isinstance(error, UnsureEncoding) else BadSample
            raise kind(str(error).rstrip(".")) from error

    return to_utf8


def _is_in_code_page(content: bytes) -> bool:
    is_utf8 = content.isascii() or content.decode(errors="ignore").encode() == content
    return not (is_utf8 or b"\0" in content or content.startswith((b"\xff\xfe", b"\xfe\xff")))


def _sharers(pairs: Pairs) -> dict[Location, list[Location]]:
    """For each image that shares a text file, as 1.jpg and 1.png share 1.txt: all that do."""
    owners = defaultdict(list)
    for image, files in pairs.items():
        for file in files.values():
            owners[file].append(image)
    return {image: group for group in owners.values() if len(group) > 1 for image in group}


def _is_chosen(image: Location, sharers: list[Location], config: DataConfig) -> bool:
    extensions = [one.name.rpartition(".")[2].lower() for one in sharers]
    return sharers[extensions.index(choose_image(extensions, config.image_column))] == image


def _named_fields(
    config: DataConfig, texts: dict[str, Location], image: Location
) -> tuple[str, ...]:
    """The names of --caption-column, but for one that chose the folder of the text files."""
    if not config.caption_column:
        return ()
    folders = {name for file in texts.values() for name in file.parent.uri.lower().split("/")}
    folders -= {*image.parent.uri.lower().split("/")}
    return tuple(name for name in config.caption_column if name.lower().strip("/") not in folders)


def _orphans(listing: Listing, pairs: Pairs) -> list[Location]:
    used = {file for files in pairs.values() for file in files.values()}
    folders = {file.parent for file in used}
    return [
        file
        for file in listing.visible()
        if file.name.lower().endswith(".txt") and file not in used and file.parent in folders
        if not file.name.lower().startswith(_NOT_CAPTIONS)
    ]


def read_photo_metadata(listing: Listing, config: DataConfig) -> CaptionTable:
    table = CaptionTable(listing.root, "photos with captions in their metadata", Cleaner.of(config))
    pairs = pair_up(listing.visible(), ("xmp",))
    link_guard = LinkGuard.around(listing.root, list(pairs), config.follow_links)
    authors = Authors(listing.files)
    drafts: dict[Location, Existing] = {}

    def persons_caption(image: Location) -> PhotoCaption:
        for file, caption in _captions_of(image, pairs[image], link_guard, config):
            for one in authors.in_xmp(image, file, caption.texts, caption.stamp):
                if not one.is_models:
                    return caption._replace(texts=[one.text])
                drafts.setdefault(image, one)
        return PhotoCaption([], [])

    found = _read_each(pairs, persons_caption, "read metadata")
    captions = {image: x for image, x in found.items() if isinstance(x, PhotoCaption) and x.text}
    uses = Counter(caption.text for caption in captions.values() if caption.may_be_preset)
    # What one photo's few bytes did not decide, all of them together may.
    undecided = {x.uri: one.text.encode(errors="surrogateescape") for x, one in captions.items()}
    to_utf8 = _transcoder([dict(undecided)], listing.root, config.encoding)
    images = list(without_masks({x: {"xmp": x} if x in captions else {} for x in found}))
    splits = _folder_splits(listing, images)
    for image in images:
        with table.row(where := str(image)):
            if isinstance(caption := found[image], BadSample):
                raise caption
            if not caption.text and image in drafts:
                _add_draft(table, image, listing.root, drafts[image])
                continue
            if not caption.text:
                raise BadSample("has no caption in its metadata, nor in an .xmp file")
            if caption.may_be_preset and config.clean and uses[caption.text] >= _MANY_PHOTOS:
                raise BadSample(
                    f"has no caption but {caption.text!r}, which a camera seems to have put in "
                    "many photos (data.clean=false keeps it)"
                )
            name = image.relative_to(listing.root)
            fields = {"keywords": caption.keywords} if caption.keywords else {}
            text = caption.text
            if _is_in_code_page(undecided[image.uri]):
                text = to_utf8(undecided[image.uri], image).decode(errors="surrogateescape")
            table.add(Entry(name, name, [text], splits.get(image), fields), where)
    return table


def _captions_of(
    image: Location, sidecars: dict[str, Location], link_guard: LinkGuard, config: DataConfig
) -> Iterator[tuple[Location, PhotoCaption]]:
    """Sidecars come first, the longer name before the shorter. Programs leave the photo alone."""
    link_guard.check(image)
    for name in sorted(sidecars, key=len, reverse=True):
        link_guard.check(sidecars[name])
        yield sidecars[name], metadata.read_sidecar_caption(sidecars[name])
    yield image, metadata.read_embedded_caption(image, config.encoding)


def read_model_captions(listing: Listing) -> CaptionTable:
    """What a model wrote into a folder's text files, or else into its .xmp files and photos."""
    texts = read_text_files(listing, listing, pair_up(listing.visible()), DataConfig())
    return (texts if texts.drafts else read_photo_metadata(listing, DataConfig())).of_drafts()
