"""The captions that an image has, in every place that raycap reads, each with its author.

The readers choose one place for a whole dataset. Whoever writes a caption must see them all.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from raycap.config import DataConfig
from raycap.data import metadata
from raycap.data.authors import Authors, Existing
from raycap.data.cleaning import Cleaner
from raycap.data.images import has_image_extension
from raycap.data.listing import Listing, list_files, read_at_most
from raycap.data.readers.discovery import read_caption_tables
from raycap.data.readers.locate import locate_images
from raycap.data.readers.pairing import Pairs, pair_apart, pair_up, stem_of
from raycap.data.sample_files import MAX_TEXT_BYTES, TEXT_FILES, describe, is_caption_name
from raycap.data.samples import DRAFT, BadSample
from raycap.errors import RaycapError
from raycap.storage import Location

# No stop where a folder has captions in several places.
_AS_THEY_STAND = DataConfig(clean=False, max_rejected=1)


class ExistingCaptions:
    def __init__(self, folders: Iterable[Location], but: Location | None = None) -> None:
        """`folders` are searched for caption files, `but` one, and for folders of text files."""
        listings = [list_files(folder) for folder in folders if folder.is_dir()]
        self.authors = Authors(file for listing in listings for file in listing.files)
        self._apart: Pairs = {}
        self._listed: dict[Location, list[Existing]] = {}
        self._folder = functools.cache(_read_folder)
        for listing in listings:
            # What a reader could use only with a flag is not found here. It is not touched either.
            with contextlib.suppress(RaycapError):
                files = listing.visible()
                images = [file for file in files if has_image_extension(file.name)]
                self._apart |= pair_apart(images, listing.root, files, _AS_THEY_STAND)
            with contextlib.suppress(RaycapError):
                self._listed |= _in_caption_files(listing, but)

    def of(self, image: Location, content: bytes | None = None) -> list[Existing]:
        """In the order in which readers prefer the places. `content` spares reading the image."""
        found = list(self._listed.get(image, ()))
        files = [*self.sidecars(image).items(), *self._apart.get(image, {}).items()]
        for name, file in sorted(files, key=lambda pair: pair[0].endswith("xmp")):
            with contextlib.suppress(BadSample):  # It is reported if it is to be written.
                if name.endswith("json"):
                    found += _in_json(file, name)
                elif name.endswith("xmp") or is_caption_name(name):
                    found += self.in_sidecar(image, file)
        with contextlib.suppress(BadSample):
            found += self.in_photo(image, content)
        return found

    def sidecars(self, image: Location) -> dict[str, Location]:
        """The files beside an image, by the rest of their names, the longer first."""
        found = self._folder(image.parent)[0].get(image, {})
        return {name: found[name] for name in sorted(found, key=len, reverse=True)}

    def text_files(self, image: Location) -> list[Location]:
        files = [*self.sidecars(image).items(), *self._apart.get(image, {}).items()]
        return [x for name, x in files if is_caption_name(name) and not name.endswith("json")]

    def namesakes(self, image: Location) -> list[str]:
        """The other images with its stem, in any case, which macOS and Windows ignore."""
        names = self._folder(image.parent)[1].get(stem_of(image).casefold(), [])
        return [name for name in names if name != image.name]

    def in_sidecar(self, image: Location, file: Location) -> list[Existing]:
        if not file.is_file():
            return []
        if file.name.lower().endswith(".xmp"):
            caption = metadata.read_sidecar_caption(file)
            found = self.authors.in_xmp(image, file, caption.texts, caption.stamp)
        elif (content := read_at_most(file, MAX_TEXT_BYTES)) is None:
            raise BadSample(f"{file.name} is over {MAX_TEXT_BYTES >> 20} MiB")
        else:
            found = self.authors.in_text(image, file, content)
        others = self.namesakes(image)  # 1.txt was written for 1.png, before 1.jpg came.
        return [one for one in found if not (one.note and one.note.image in others)]

    def in_photo(self, image: Location, content: bytes | None = None) -> list[Existing]:
        caption = metadata.read_embedded_caption(image if content is None else content)
        return self.authors.in_xmp(image, image, caption.texts, caption.stamp)


def _read_folder(folder: Location) -> tuple[Pairs, dict[str, list[str]]]:
    """Listed once, which on S3 saves several requests for each image."""
    files = folder.children()
    pairs, stems = pair_up(files, TEXT_FILES), defaultdict(list)
    for image, packets in pair_up(files, ("xmp",)).items():
        pairs[image] = pairs[image] | packets
        stems[stem_of(image).casefold()].append(image.name)
    return pairs, stems


def _in_json(file: Location, name: str) -> list[Existing]:
    entry = describe(file.name, {name: read_at_most(file, MAX_TEXT_BYTES)}, (), Cleaner())
    return [Existing(text, file) for text in entry.captions + entry.paragraphs] if entry else []


def _in_caption_files(listing: Listing, but: Location | None) -> dict[Location, list[Existing]]:
    listing = replace(listing, files=[file for file in listing.files if file != but])
    if not (table := read_caption_tables(listing, _AS_THEY_STAND)):
        return {}
    locate_images(table, listing, {}, _AS_THEY_STAND, whole=True)
    return {
        record.image: [
            Existing(x, table.file) for x in record.entry.captions + record.entry.paragraphs
        ]
        for record in table.records.values()
        if isinstance(record.image, Location) and record.entry.split != DRAFT
    }
