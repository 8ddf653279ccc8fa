"""Photos with their captions inside them, or in .xmp files beside them."""

import itertools

from raycap.config import DataConfig
from raycap.data.listing import Listing
from raycap.data.metadata import PhotoCaption, embedded, xmp
from raycap.data.metadata.captions import first_caption
from raycap.data.samples import BadSample, Entry
from raycap.data.sources.formats.pairing import pair_up, without_masks
from raycap.data.sources.formats.sidecars import folder_splits
from raycap.data.sources.formats.table import CaptionTable
from raycap.data.sources.links import LinkGuard
from raycap.errors import RaycapError
from raycap.plaintext import Text
from raycap.progress import Progress
from raycap.storage import Location, thread_map

_AT_ONCE = 256


def read(listing: Listing, config: DataConfig) -> CaptionTable:
    table = CaptionTable(listing.root, "photos with captions in their metadata")
    found = _read_all(listing, config)
    captioned = {image for image, x in found.items() if isinstance(x, PhotoCaption) and x.text}
    images = list(without_masks({x: {"xmp": x} if x in captioned else {} for x in found}))
    splits = folder_splits(listing, images)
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


def _read_all(listing: Listing, config: DataConfig) -> dict[Location, PhotoCaption | BadSample]:
    pairs = pair_up(listing.visible(), ("xmp",))
    bounds = LinkGuard.around(listing.root, list(pairs), config.follow_links)

    def attempt(image: Location) -> PhotoCaption | BadSample:
        try:
            for file in (image, *pairs[image].values()):
                bounds.check(file)
            return _caption(image, pairs[image].get("xmp"), config.encoding)
        except (BadSample, RaycapError) as error:
            if isinstance(error, RaycapError) and not image.is_local:
                raise  # The store's trouble, which says nothing about the photo.
            return BadSample(str(error).rstrip("."))

    found: dict[Location, PhotoCaption | BadSample] = {}
    rest = iter(pairs)
    with Progress("read metadata", len(pairs), "images") as progress:
        while batch := list(itertools.islice(rest, _AT_ONCE)):
            found |= zip(batch, thread_map(attempt, batch), strict=True)
            progress.advance(len(batch))
    return found


def _caption(image: Location, sidecar: Location | None, encoding: str | None) -> PhotoCaption:
    """A sidecar comes first: programs write to it, and leave the photo as it was."""
    if sidecar:
        with xmp.read_sidecar(sidecar) as packet:
            fields = xmp.read(packet)
        if text := first_caption([*fields.descriptions, *fields.alt_texts]):
            return PhotoCaption(text, fields.keywords)
    return embedded.read_caption(image, encoding)
