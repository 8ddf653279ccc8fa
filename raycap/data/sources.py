"""A user's dataset: shards as they are, or a caption table joined to its image files."""

import posixpath
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePosixPath

from raycap.config import DataConfig
from raycap.data import images
from raycap.data.formats import fscoco, read_captions, tables_in
from raycap.data.formats.table import CaptionTable
from raycap.data.samples import BadSample, Problem, Record
from raycap.data.shardset import ShardSet, find_shards, has_manifest
from raycap.data.splits import assign_splits
from raycap.errors import RaycapError
from raycap.progress import Progress
from raycap.storage import Location

_CHECK_BATCH = 1024


def open_source(data: str, config: DataConfig) -> ShardSet | CaptionTable:
    """Recognise `data`. A table comes back with only the records whose image files exist."""
    source = recognise(data)
    if isinstance(source, ShardSet):
        stated = {shard.split for shard in source.shards}
    else:
        place = Location.of(data)
        root = place if place.is_dir() else place.parent
        _require_records(source, "has no usable row", "")
        _locate_images(source, Location.of(config.images) if config.images else root)
        _require_records(
            source, "none of its images was found", " Name their folder with --images."
        )
        _leave_out_unlisted(source)
        stated = {record.entry.split for record in source.records.values()}
    source.warnings += [
        f"data.{split} is not used, as the source has a {split} split of its own."
        for split in ("val", "test")
        if split in stated and getattr(config, split) is not None
    ]
    return source


def recognise(data: str) -> ShardSet | CaptionTable:
    place, found = Location.of(data), find_shards(data)
    if found and not _has_captioned_images(place):
        return found
    table = read_captions(place)
    if found:
        table.warnings.append(
            f"Read {table.file.name} and its images, and not the tar files in the same folder, "
            f"such as {found.shards[0].location}. To use those, name them."
        )
    return table


def _has_captioned_images(place: Location) -> bool:
    """Then tars beside them are their download or their old shards, and would be stale."""
    if not place.is_dir() or has_manifest(place):
        return False
    loose = any(images.has_image_extension(file.name) for file in place.files())
    return loose and (fscoco.matches(place) or bool(tables_in(place)))


def _require_records(table: CaptionTable, cause: str, mend: str) -> None:
    if not table.records:
        example = "".join(f" {last.where}: {last.cause}." for last in table.problems[-1:])
        raise RaycapError(f"{table.file}: {cause}.{example}{mend}")


def _locate_images(table: CaptionTable, root: Location) -> None:
    if not root.is_dir():
        raise RaycapError(f"{root}: no such folder of images.")
    # Only files found below the root are ever read, whatever a caption file names.
    by_name: dict[str, list[Location]] = {}
    for file in root.files():
        by_name.setdefault(file.name, []).append(file)
    beside = table.file if table.file.is_dir() else table.file.parent
    claims: dict[Location, list[str]] = {}
    for name, record in table.records.items():
        with table.row(record.where):
            claims.setdefault(_best_match(name, by_name, root, beside), []).append(name)
    for file, names in claims.items():
        # train/0.jpg and test/0.jpg are two pictures, and this file is only one of them.
        owner = next((n for n in names if file.uri.endswith(f"/{n}") or len(names) == 1), None)
        for name in names:
            if name == owner:
                table.records[name].image = file
            else:
                cause = f"{names[0]} and {names[1]} would both be the file {file}"
                table.problems.append(Problem(table.records[name].where, cause))
    table.records = {name: record for name, record in table.records.items() if record.image}


def _best_match(
    name: str, by_name: dict[str, list[Location]], root: Location, beside: Location
) -> Location:
    files = by_name.get(PurePosixPath(name).name, [])
    exact = (Location(posixpath.normpath(posixpath.join(f.uri, name))) for f in (beside, root))
    matches = (
        [file for file in exact if file in files][:1]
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
