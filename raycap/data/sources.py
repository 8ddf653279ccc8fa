"""A user's dataset: shards as they are, or a caption table joined to its image files."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePosixPath

from raycap.config import DataConfig
from raycap.data import images
from raycap.data.formats import read_captions
from raycap.data.formats.table import CaptionTable
from raycap.data.samples import BadSample, Problem, Record
from raycap.data.shardset import ShardSet, find_shards
from raycap.data.splits import assign_splits
from raycap.errors import RaycapError
from raycap.progress import Progress
from raycap.storage import Location

_CHECK_BATCH = 1024


def open_source(data: str, config: DataConfig) -> ShardSet | CaptionTable:
    """Recognise `data`. A table comes back with only the records whose image files exist."""
    if found := find_shards(data):
        return found
    place = Location.of(data)
    table = read_captions(place)
    root = place if place.is_dir() else place.parent
    _locate_images(table, Location.of(config.images) if config.images else root)
    _leave_out_unlisted(table)
    return table


def _locate_images(table: CaptionTable, root: Location) -> None:
    if not root.is_dir():
        raise RaycapError(f"{root}: no such folder of images.")
    # Only files found below the root are ever read, whatever a caption file names.
    by_name: dict[str, list[Location]] = {}
    for file in root.files():
        by_name.setdefault(file.name, []).append(file)
    for name, record in list(table.records.items()):
        try:
            record.image = _best_match(name, by_name, root, table.file.parent)
        except BadSample as error:
            table.problems.append(Problem(record.where, str(error)))
            del table.records[name]
    if not table.records:
        example = f" {table.problems[-1].where}: {table.problems[-1].cause}." * bool(table.problems)
        raise RaycapError(
            f"{table.file}: none of its images was found.{example} "
            "Name the folder that holds them with --images."
        )


def _best_match(
    name: str, by_name: dict[str, list[Location]], root: Location, beside: Location
) -> Location:
    files = by_name.get(PurePosixPath(name).name, [])
    exact = (Location.of(name), Location.of(beside / name), Location.of(root / name))
    matches = (
        [file for file in exact[not name.startswith("/") :] if file in files][:1]
        or [file for file in files if file.uri.endswith(f"/{name}")]
        # With --images naming the very folder, the folders in the name are not below it.
        or [file for file in files if name.endswith(f"/{file.relative_to(root)}")]
    )
    if not matches:
        raise BadSample(f"the image {name} is not under {root}")
    if len(matches) > 1:
        raise BadSample(f"the image {name} could be {matches[0]} or {matches[1]}")
    return matches[0]


def _leave_out_unlisted(table: CaptionTable) -> None:
    unlisted = [name for name, record in table.records.items() if not record.entry.split]
    if table.only_listed and unlisted:
        for name in unlisted:
            del table.records[name]
        table.warnings.append(
            f"{len(unlisted):,} images, such as {unlisted[0]}, are in none of the split lists "
            "and are left out."
        )


def usable_records(table: CaptionTable, config: DataConfig) -> list[Record]:
    """Reject images that do not decode, and give each of the others its split."""
    records = []
    for record, cause in _checked(list(table.records.values())):
        with table.row(record.where):
            if cause:
                raise BadSample(cause)
            record.entry.split_hash(config.group)
            records.append(record)
    assign_splits([record.entry for record in records], config)
    return records


def _checked(records: list[Record]) -> Iterator[tuple[Record, str | None]]:
    with ThreadPoolExecutor() as pool, Progress("check", len(records), "images") as progress:
        for start in range(0, len(records), _CHECK_BATCH):
            batch = records[start : start + _CHECK_BATCH]
            yield from zip(batch, pool.map(_fault, batch), strict=True)
            progress.advance(len(batch))


def _fault(record: Record) -> str | None:
    assert record.image
    try:
        images.check(record.image.read_bytes())
    except BadSample as error:
        return f"{record.image}: {error}"
    except RaycapError as error:
        return str(error)
    return None
