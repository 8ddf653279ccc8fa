"""FS-COCO: `raster_sketches/<drawer>/<id>.jpg`, and its caption in `text/<drawer>/<id>.txt`."""

from pathlib import PurePosixPath

from raycap.config import DataConfig
from raycap.data.images import has_image_extension
from raycap.data.listing import Listing
from raycap.data.samples import BadSample, Entry
from raycap.data.sources.formats.table import CaptionTable, numbered_lines
from raycap.data.sources.links import LinkGuard
from raycap.errors import RaycapError
from raycap.storage import Location

# The ids that its authors hold out and report on. The first is the default.
_HELD_OUT_LISTS = ("val_normal.txt", "val_unseen_user.txt")


def detect(listing: Listing) -> Location | None:
    """The dataset's folder or the list of held-out ids to use, if one of them was named."""
    place = listing.root if listing.is_folder else listing.files[0]
    if not listing.is_folder and place.name not in _HELD_OUT_LISTS:
        return None
    is_whole = all((listing.root / name).is_dir() for name in ("raster_sketches", "text"))
    return place if is_whole else None


def read(place: Location, root: Location, config: DataConfig) -> CaptionTable:
    lists = [root / name for name in _HELD_OUT_LISTS if (root / name).is_file()]
    chosen = next(iter(lists), None) if place == root else place
    table, texts = CaptionTable(root, "FS-COCO"), _by_id(root / "text")
    ids = table.read_text(chosen, config.encoding) if chosen else ""
    held_out = {line.strip() for _, line in numbered_lines(ids)}
    sketches = _by_id(root / "raster_sketches")
    bounds = LinkGuard.around(root, [*texts.values(), *sketches.values()], config.follow_links)
    for (drawer, sketch_id), sketch in sketches.items():
        with table.row(where := str(sketch)):
            if (file := texts.pop((drawer, sketch_id), None)) is None:
                raise BadSample("has no .txt file under text/")
            bounds.check(file)
            try:
                caption = " ".join(table.read_text(file, config.encoding).split())
            except RaycapError as error:
                raise BadSample(str(error)) from error
            split = "test" if sketch_id in held_out else "train" if chosen else None
            name = sketch.relative_to(root)
            table.add(Entry(name, name, [caption], split, {"drawer": drawer}), where)
    for file in texts.values():
        table.note(file, "has no sketch")
    for one in sorted(held_out - {sketch_id for _, sketch_id in sketches}):
        table.note(chosen, f"no sketch has the id {one}")
    return table


def _by_id(folder: Location) -> dict[tuple[str, str], Location]:
    return {
        (file.parent.name, PurePosixPath(file.name).stem): file
        for file in folder.files()
        if not file.name.startswith(".")
        and (has_image_extension(file.name) or file.name.lower().endswith(".txt"))
    }
