"""Images that each have a text file of the same name beside them."""

from raycap.config import DataConfig
from raycap.data.formats.table import CaptionTable
from raycap.data.images import has_image_extension
from raycap.data.links import Bounds
from raycap.data.listing import Listing
from raycap.data.members import TEXT_EXTENSIONS
from raycap.data.sample_texts import MAX_TEXT_BYTES, describe
from raycap.data.samples import BadSample, split_field
from raycap.data.tars import Member
from raycap.errors import RaycapError
from raycap.plaintext import decode
from raycap.storage import Location, each

Pairs = dict[Location, dict[str, Location]]  # Each image's text files, by extension.
_NOT_CAPTIONS = ("readme", "license", "licence", "notes", "classes")
_AT_ONCE = 1024


def pair_up(files: list[Location]) -> Pairs:
    """photo.jpg goes with photo.txt or photo.jpg.txt."""
    texts: dict[str, dict[str, Location]] = {}
    for file in files:
        stem, _, extension = file.uri.rpartition(".")
        if extension.lower() in (*TEXT_EXTENSIONS, "json"):
            texts.setdefault(stem, {})[extension.lower()] = file
    return {
        file: texts.get(file.uri.rpartition(".")[0], {}) | texts.get(file.uri, {})
        for file in files
        if has_image_extension(file.name)
    }


def read(listing: Listing, pairs: Pairs, config: DataConfig) -> CaptionTable:
    table = CaptionTable(listing.root, "images with text files")
    images = list(pairs)
    bounds = Bounds.around(listing.root, images, config.follow_links)
    # One folder called test is somebody's trial.
    by_folder = len({listing.folder_split(image) for image in images}) > 1
    guesses = []
    for start in range(0, len(images), _AT_ONCE):
        batch = images[start : start + _AT_ONCE]
        loaded = each(lambda image: _load(pairs[image], bounds, config.encoding), batch)
        for image, parts in zip(batch, loaded, strict=True):
            with table.row(where := str(image)):
                if isinstance(parts, BadSample):
                    raise parts
                name = image.relative_to(listing.root)
                entry = describe(name, parts[0], tuple(config.caption_column or ()))
                stated = entry.fields.pop(config.split_column or "split", None)
                entry.split = (listing.folder_split(image) if by_folder else None) or split_field(
                    stated
                )
                entry.image_id = name if entry.image_id == entry.file_name else entry.image_id
                entry.file_name = name
                table.add(entry, where)
                guesses += parts[1]
    for file in _orphans(listing, pairs):
        table.note(file, "has no image of the same name")
    table.warnings += [
        f"{len(guesses):,} text files, such as {file}, are not UTF-8 and were read as "
        "Windows-1252. If that is wrong, set data.encoding."
        for file in guesses[:1]
    ]
    return table


def _load(
    files: dict[str, Location], bounds: Bounds, encoding: str | None
) -> tuple[dict[str, Member], list[Location]] | BadSample:
    """The files in UTF-8, and those of them whose encoding was guessed."""
    parts, guesses = {}, []
    try:
        if not files:
            raise BadSample("has no .txt file of the same name")
        for extension, file in files.items():
            bounds.check(file)
            with file.open() as opened:
                content = bytes(opened.read(min(opened.size(), MAX_TEXT_BYTES + 1)))
            text, guessed = decode(content, file, encoding)
            parts[extension] = Member(file.name, text.encode(errors="surrogateescape"), None)
            guesses += [file] * guessed
    except (BadSample, RaycapError) as error:
        return BadSample(str(error).rstrip("."))
    return parts, guesses


def _orphans(listing: Listing, pairs: Pairs) -> list[Location]:
    used = {file for files in pairs.values() for file in files.values()}
    folders = {file.parent for file in used}
    return [
        file
        for file in listing.visible()
        if file.name.lower().endswith(".txt") and file not in used and file.parent in folders
        if not file.name.lower().startswith(_NOT_CAPTIONS)
    ]
