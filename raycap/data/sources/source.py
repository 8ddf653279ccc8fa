"""A user's dataset: shards as they are, or a caption table joined to its image files."""

from raycap.config import DataConfig
from raycap.data.images import has_image_extension
from raycap.data.listing import Listing, list_files
from raycap.data.shards.shard_set import ENDINGS, ShardSet, detect_shards, unused_warnings
from raycap.data.sources.formats.discovery import read_captions
from raycap.data.sources.formats.table import CaptionTable
from raycap.data.sources.image_files import ImageFiles
from raycap.data.sources.locate import locate_images
from raycap.errors import RaycapError
from raycap.storage import Location


def open_source(data: str, config: DataConfig, quick: bool = False) -> ShardSet | CaptionTable:
    """Detect the format of `data` and read it. A table keeps only records whose image exists.

    With `quick`, only the beginning of a long caption file is read.
    """
    listing = list_files(Location.of(data), gaps=True)
    images = ImageFiles(listing, config)
    source = _detect_source(listing, images, config, quick)
    if isinstance(source, ShardSet):
        stated = {shard.split for shard in source.shards}
        source.warnings += unused_warnings(source.shards[0]) if source.shards else []
    else:
        _require_records(source, "has no usable row", "")
        if any(record.image is None for record in source.records.values()):
            files, zipped = images.for_names(source.records)
            locate_images(source, files, zipped, config, whole=listing.is_folder)
        _require_records(
            source, "none of its images was found", " Name their folder with --images."
        )
        _drop_unlisted(source)
        stated = {record.entry.split for record in source.records.values()}
    source.warnings += [
        f"data.{split} is not used, as the source has a {split} split of its own."
        for split in ("val", "test")
        if split in stated and getattr(config, split) is not None
    ]
    return source


def open_captions(data: str, config: DataConfig | None = None) -> ShardSet | CaptionTable:
    """Read only the captions, without looking for their images."""
    listing, config = list_files(Location.of(data), gaps=True), config or DataConfig()
    return _detect_source(listing, ImageFiles(listing, config), config, quick=False)


def _detect_source(
    listing: Listing, images: ImageFiles, config: DataConfig, quick: bool
) -> ShardSet | CaptionTable:
    found = detect_shards(listing, config) if config.format in (None, "webdataset") else None
    if not found and config.format == "webdataset":
        raise RaycapError(f"{listing.root}: holds no shard ({', '.join(ENDINGS)}).")
    if not found:
        table = read_captions(listing, images, config, quick)
        assert table
        return table
    # Prefer captioned images to tars beside them, which are usually their download or old shards.
    is_foreign = listing.is_folder and not config.format and not found.shards[0].sha256
    loose = is_foreign and any(has_image_extension(file.name) for file in listing.files)
    if not loose:
        return found
    if not (table := read_captions(listing, images, config, quick, exact_only=True)):
        found.warnings.append(
            f"Read the shards in {listing.root}, and not its loose images. To use those, name "
            "their caption file, or add --format txt."
        )
        return found
    table.warnings.append(
        f"Read {table.file.name} and its images, and not the tar files in the same folder, "
        f"such as {found.shards[0].location}. To use those, name them."
    )
    return table


def _require_records(table: CaptionTable, cause: str, advice: str) -> None:
    if not table.records:
        example = "".join(f" {last.where}: {last.cause}." for last in table.problems[-1:])
        if "the image http" in example:
            advice = " raycap downloads no images: fetch them first, for instance with img2dataset."
        raise RaycapError(f"{table.file}: {cause}.{example}{advice}")


def _drop_unlisted(table: CaptionTable) -> None:
    unlisted = [name for name, record in table.records.items() if not record.entry.split]
    if table.only_listed and unlisted:
        # They are no part of the dataset that the lists define, so they do not count as read.
        table.read -= sum(table.records.pop(name).entry.text_count for name in unlisted)
        table.warnings.append(
            f"{len(unlisted):,} images, such as {unlisted[0]}, are in none of the split lists "
            "and are left out."
        )
