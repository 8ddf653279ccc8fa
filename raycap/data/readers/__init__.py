"""Open a user's dataset: shards as they are, or a caption table joined to its image files.

`discovery` finds the caption files and their formats, a module for each format fills a
`CaptionTable`, and `locate` gives each of its records an image.
"""

import math
from collections import defaultdict

from raycap.config import DataConfig
from raycap.data.authors import Authors
from raycap.data.images import has_image_extension
from raycap.data.listing import Listing, list_files
from raycap.data.readers import rivals
from raycap.data.readers.discovery import read_captions
from raycap.data.readers.image_files import ImageFiles
from raycap.data.readers.locate import locate_images
from raycap.data.readers.pairing import pair_up
from raycap.data.readers.sidecars import read_model_captions, read_text_files
from raycap.data.readers.streaming import image_digest, with_embedded
from raycap.data.readers.table import CaptionTable
from raycap.data.rejects import refuse_ambiguity
from raycap.data.review import HOW_TO_APPROVE, cell_of, confidence_of
from raycap.data.samples import DRAFT, Record, Sample, with_words
from raycap.data.shards.shard_set import (
    ENDINGS,
    ShardSet,
    check_first_samples,
    detect_shards,
    first_items,
)
from raycap.errors import RaycapError
from raycap.storage import Location, thread_map


def open_source(
    data: str, config: DataConfig, quick: bool = False, rejections: bool = False
) -> ShardSet | CaptionTable:
    """Detect the format of `data` and read it. A table keeps only records whose image exists.

    A model's captions are in the split DRAFT. With `quick`, only the beginning of a long caption
    file is read. With `rejections`, images whose rows are all rejected stay, without captions.
    """
    listing = list_files(Location.of(data), gaps=True)
    images = ImageFiles(listing, config)
    source = _detect_source(listing, images, config, quick)
    if isinstance(source, ShardSet):
        stated = {shard.split for shard in source.shards}
        check_first_samples(source, listing, config)
    else:
        if not rejections:
            _leave_out(source, [x for x, one in source.records.items() if not one.entry.text_count])
        _locate(source, listing, images, config)
        stated = {record.entry.split for record in source.records.values()}
    source.warnings += [
        f"data.{split} is not used, as the source has a {split} split of its own."
        for split in ("val", "test")
        if split in stated and getattr(config, split) is not None
    ]
    return source


def _locate(table: CaptionTable, listing: Listing, images: ImageFiles, config: DataConfig) -> None:
    _require_records(table, "has no usable row", "")
    advice = " Name their folder with --images."
    if any(name.startswith(("http://", "https://")) for name in table.records):
        advice = " raycap downloads no images: fetch them first, for instance with img2dataset."
    if any(record.image is None for record in table.records.values()):
        files, zipped = images.for_names(table.records)
        locate_images(table, files, zipped, config, whole=listing.is_folder)
    _require_records(table, "none of its images was found", advice)
    _drop_unlisted(table)


def open_references(data: str, config: DataConfig) -> ShardSet | CaptionTable:
    """As `open_source`, but only the captions that people wrote or approved."""
    return _without_drafts(open_source(data, config), data)


def open_captions(data: str, config: DataConfig | None = None) -> ShardSet | CaptionTable:
    """Read only people's captions, without looking for their images."""
    listing = list_files(Location.of(data), gaps=True)
    config = config or DataConfig()
    source = _detect_source(listing, ImageFiles(listing, config), config, quick=False)
    return _without_drafts(source, data)


def _without_drafts(source: ShardSet | CaptionTable, data: str) -> ShardSet | CaptionTable:
    if isinstance(source, ShardSet):
        count = sum(shard.samples or 1 for shard in source.shards if shard.split == DRAFT)
        source.shards = [shard for shard in source.shards if shard.split != DRAFT]
        has_others = bool(source.shards)
    else:
        entries = {name: record.entry for name, record in source.records.items()}
        count = sum(entry.split == DRAFT for entry in entries.values())
        _leave_out(
            source, [name for name, x in entries.items() if x.split == DRAFT or not x.text_count]
        )
        has_others = bool(source.records)
    if count and not has_others:
        raise RaycapError(
            f"{data}: a model wrote all its captions, so none is a reference. {HOW_TO_APPROVE}"
        )
    if count:
        source.warnings.append(f"{count:,} images have only a model's caption, and are left out.")
    return source


def _detect_source(
    listing: Listing, images: ImageFiles, config: DataConfig, quick: bool
) -> ShardSet | CaptionTable:
    found = detect_shards(listing, config) if config.format in (None, "webdataset") else None
    if not found and config.format == "webdataset":
        raise RaycapError(f"{listing.root}: holds no shard ({', '.join(ENDINGS)}).")
    if not found:
        table = read_captions(listing, images, config, quick)
        assert table
        return _settled(table, listing, config)
    is_foreign = listing.is_folder and not config.format and not found.shards[0].sha256
    loose = is_foreign and any(has_image_extension(file.name) for file in listing.files)
    if not loose:
        return found
    return _shards_or_loose_images(found, listing, images, config, quick)


def _shards_or_loose_images(
    found: ShardSet, listing: Listing, images: ImageFiles, config: DataConfig, quick: bool
) -> ShardSet | CaptionTable:
    """Tars beside captioned images are mostly their download or their old shards. Make sure."""
    table = read_captions(listing, images, config, quick, exact_only=True)
    source = rivals.as_source(table.file, listing.root) if table else rivals.TEXT_FILES
    pairs = {} if table else pair_up(listing.visible())
    loose = read_text_files(listing, listing, pairs, config) if any(pairs.values()) else table
    if not (loose and loose.records):
        return found
    items = first_items(found.shards[0])
    packed = [item.entry for item in items if isinstance(item, Sample)]
    if config.clean and rivals.adds_captions(packed, loose):
        raise rivals.two_sources(listing.root, source, rivals.SHARDS)
    return found if packed and not table else _settled(loose, listing, config)


def _settled(table: CaptionTable, listing: Listing, config: DataConfig) -> CaptionTable:
    """Stop if a row needs a flag, and otherwise tell of what was cleaned."""
    start = "" if table.records else f"{table.file}: has no usable row. "
    refuse_ambiguity(table.problems, config.max_rejected, start)
    if listing.missing or table.file == listing.root:  # One table's rows count a closed folder.
        table.warnings += listing.check_complete(config.max_rejected)
    table.warnings += table.cleaner.summary()
    return table


def _require_records(table: CaptionTable, cause: str, advice: str) -> None:
    if not table.records:
        example = "".join(f" {last.where}: {last.cause}." for last in table.problems[-1:])
        raise RaycapError(f"{table.file}: {cause}.{example}{advice}")


def _drop_unlisted(table: CaptionTable) -> None:
    unlisted = [name for name, record in table.records.items() if not record.entry.split]
    if table.only_listed and unlisted:
        _leave_out(table, unlisted)
        table.warnings.append(
            f"{len(unlisted):,} images, such as {unlisted[0]}, are in none of the split lists "
            "and are left out."
        )


def read_drafts(config: DataConfig, labelled: list[Record]) -> tuple[CaptionTable, str]:
    """Read data.drafts, a model's captions of unlabelled images, which join the training split.

    Also return a line that says how many were left out, and why.
    """
    assert config.drafts
    reading = DataConfig(images=config.drafts_images, follow_links=config.follow_links)
    try:
        table = _model_captions_in(config.drafts, reading) or open_source(config.drafts, reading)
    except RaycapError as error:
        cause = str(error).replace("--images", "data.drafts_images")
        raise RaycapError(f"data.drafts: {cause}") from error
    if not isinstance(table, CaptionTable):
        raise RaycapError(
            f"data.drafts: {config.drafts} holds shards. Name a table, as `raycap caption --out` "
            "writes one."
        )
    read = len(table.records)
    copies = _copies(table, labelled)
    _leave_out(table, copies)
    rated = {name: _confidence(record) for name, record in table.records.items()}
    ranked = sorted((-score, name) for name, score in rated.items() if score is not None)
    doubtful = [name for _, name in ranked[math.ceil(config.drafts_keep * len(ranked)) :]]
    _leave_out(table, doubtful)
    if not table.records:
        raise RaycapError(
            f"{table.file}: every draft is of an image that has real captions. "
            "Caption other images, or leave data.drafts out."
        )
    for record in table.records.values():
        entry = record.entry
        alternatives = _alternatives(record)
        table.read += len(alternatives)
        entry.captions += alternatives
        # Every image needs the field of data.group, though a draft's split is fixed.
        entry.split = DRAFT
        entry.fields = {config.group: DRAFT} if config.group else {}
    return table, (
        f"{read:,} drafts read = {len(table.records):,} for training + {len(doubtful):,} least "
        f"confident + {len(copies):,} of images with real captions"
    )


def _model_captions_in(data: str, config: DataConfig) -> CaptionTable | None:
    """If `data` is a folder, the captions that a model wrote beside or into its images."""
    if not Location.of(data).is_dir():
        return None
    listing = list_files(Location.of(data))
    if not Authors(listing.files).knows_of(listing.root):  # It is not worth opening every photo.
        return None
    if not (table := read_model_captions(listing)).records:
        return None
    _locate(table, listing, ImageFiles(listing, config), config)
    table.warnings.clear()  # Its other images are no drafts.
    return table


def _leave_out(table: CaptionTable, names: list[str]) -> None:
    """Remove records that are not faulty, and so must not count towards data.max_rejected."""
    table.read -= sum(table.records.pop(name).entry.text_count for name in names)


def _copies(table: CaptionTable, labelled: list[Record]) -> list[str]:
    """The drafts of labelled images, which may be test images. Only equal sizes are compared."""
    by_size = defaultdict(list)
    for record, size in zip(labelled, thread_map(_image_size, labelled), strict=True):
        by_size[size].append(record)
    drafts = list(table.records.values())
    sized = zip(drafts, thread_map(_image_size, drafts), strict=True)
    suspects = [(record, size) for record, size in sized if size in by_size]
    rivals = [record for size in {size for _, size in suspects} for record in by_size[size]]
    known = set(_digests(rivals).values())
    found = _digests([record for record, _ in suspects])
    return [name for name, digest in found.items() if digest in known]


def _image_size(record: Record) -> int | None:
    assert record.image
    return record.image.stamp()[0]


def _digests(records: list[Record]) -> dict[str, bytes]:
    return {
        record.entry.file_name: image_digest(content or record.image.read_bytes())
        for record, content in with_embedded(records)
        if record.image
    }


def _confidence(record: Record) -> float | None:
    """A person's words have none, and are always kept."""
    if any(row.stamp and row.persons_text for row in record.rows):
        return None
    return confidence_of(record.entry.fields, record.where)


def _alternatives(record: Record) -> list[str]:
    """The other captions of `--n-best`, unless somebody has corrected the best one."""
    rows = cell_of(record.entry.fields, "n_best")
    if not isinstance(rows, list):
        return []
    listed = (row.get("caption") for row in rows if isinstance(row, dict))
    texts = with_words(text for text in listed if isinstance(text, str))
    return texts[1:] if texts[:1] == record.entry.captions else []
