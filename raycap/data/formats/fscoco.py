"""FS-COCO: `raster_sketches/<drawer>/<id>.jpg`, and its caption in `text/<drawer>/<id>.txt`."""

from pathlib import PurePosixPath

from raycap.data.formats.table import CaptionTable, numbered_lines, read_text
from raycap.data.images import has_image_extension
from raycap.data.samples import BadSample, Entry, Problem
from raycap.errors import RaycapError
from raycap.storage import Location

# The ids that its authors hold out and report on. The first is the default.
_HELD_OUT_LISTS = ("val_normal.txt", "val_unseen_user.txt")


def matches(place: Location) -> bool:
    """`place` is the dataset's folder, or the list of held-out ids to use."""
    root = _root(place)
    return root.is_dir() and (root / "raster_sketches").is_dir() and (root / "text").is_dir()


def read(place: Location) -> CaptionTable:
    root = _root(place)
    lists = [root / name for name in _HELD_OUT_LISTS if (root / name).is_file()]
    chosen = next(iter(lists), None) if place == root else place
    held_out = {line.strip() for _, line in numbered_lines(read_text(chosen))} if chosen else set()
    table, texts = CaptionTable(root, "FS-COCO"), _by_id(root / "text")
    sketches = _by_id(root / "raster_sketches")
    for (drawer, sketch_id), sketch in sketches.items():
        with table.row(where := str(sketch)):
            caption = _caption(texts.pop((drawer, sketch_id), None))
            split = "test" if sketch_id in held_out else "train" if chosen else None
            name = sketch.relative_to(root)
            table.add(Entry(name, name, [caption], split, {"drawer": drawer}), where)
    table.problems += [Problem(str(file), "has no sketch") for file in texts.values()]
    unknown = sorted(held_out - {sketch_id for _, sketch_id in sketches})
    table.problems += [Problem(str(chosen), f"no sketch has the id {one}") for one in unknown]
    return table


def _root(place: Location) -> Location:
    return place.parent if place.name in _HELD_OUT_LISTS else place


def _by_id(folder: Location) -> dict[tuple[str, str], Location]:
    return {
        (file.parent.name, PurePosixPath(file.name).stem): file
        for file in folder.files()
        if not file.name.startswith(".")
        and (has_image_extension(file.name) or file.name.lower().endswith(".txt"))
    }


def _caption(file: Location | None) -> str:
    if file is None:
        raise BadSample("has no .txt file under text/")
    try:
        return " ".join(read_text(file).split())
    except RaycapError as error:
        raise BadSample(str(error)) from error
