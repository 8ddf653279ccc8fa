"""`raycap deliver`: a dataset's own captions, to sidecars or into copies of its images."""

import itertools
from collections.abc import Iterator

import typer

from raycap.cli.options import CopyTo, Data, DataOptions, Overwrite, Sidecar
from raycap.config import DataConfig
from raycap.data import images
from raycap.data.authors import Stamp
from raycap.data.listing import is_below
from raycap.data.readers import open_source
from raycap.data.readers.streaming import stream_samples, whole_shards
from raycap.data.readers.table import CaptionTable
from raycap.data.review import ReviewRow, cell_of, keyword_list
from raycap.data.samples import DRAFT, BadSample, Entry, Problem, Record, warn_problems
from raycap.data.shards import ShardSet
from raycap.delivery import Delivery, DeliveryOptions, Outcome, SourceImage, Sources
from raycap.delivery.output import common_folder
from raycap.progress import Progress, counted
from raycap.storage import Location

_Captioned = tuple[SourceImage, list[ReviewRow]]


def deliver(
    captions: Data,
    options: DataOptions,
    sidecar: Sidecar = None,
    copy_to: CopyTo = None,
    overwrite: Overwrite = False,
) -> None:
    """Write captions to sidecar files, or into copies of images.

    Needs no model. CAPTIONS is any dataset, such as a table from `raycap caption --out` or from the
    server's page. A model's caption gives way to any other, and a rejection removes it. A person's
    words give way only to a correction of them, and are then kept in replaced-captions.log.
    """
    if not (sidecar or copy_to):
        raise typer.BadParameter("Give --sidecar txt, --sidecar xmp or --copy-to DIR.")
    with Delivery(DeliveryOptions(None, sidecar, copy_to, overwrite)) as delivery:
        _deliver_all(captions, options.config().data, delivery)
    print(f"Delivered the captions of {counted(len(delivery.names(Outcome.WRITTEN)), 'image')}")
    raise typer.Exit(int(bool(delivery.names(Outcome.FAILED))))


def _deliver_all(data: str, config: DataConfig, delivery: Delivery) -> None:
    """What cannot be delivered is reported, and costs the other images nothing."""
    source = open_source(data, config, rejections=True)
    warn_problems([], source.warnings)
    if isinstance(source, ShardSet):
        source = whole_shards(source, config.skip_damaged)
        shards = [shard.location for shard in source.shards]
        delivery.check(Sources([], [], shards, Location.of(data)))
        items = _packed(source)
        total = None
    else:
        items = _of_table(source, config, delivery)
        total = len(source.records)
    with Progress("deliver", total, "images") as progress:
        for item in itertools.chain(source.problems, items):
            if isinstance(item, Problem):
                delivery.report.fail(item.where, item.cause)
                continue
            image, rows = item
            for output in delivery.admitting(image):
                output.write(image, rows)
            progress.advance()


def _of_table(
    table: CaptionTable, config: DataConfig, delivery: Delivery
) -> Iterator[_Captioned | Problem]:
    records = list(table.records.values())
    files = [(x.image, x) for x in records if isinstance(x.image, Location)]
    packed = [record for record in records if not isinstance(record.image, Location)]
    folders = {file.parent for file, _ in files}
    if config.images:
        root = Location.of(config.images)
    else:
        root = table.file if table.file.is_dir() else table.file.parent
    if not all(is_below(file, root) for file, _ in files):
        root = common_folder(folders)
    loose: list[_Captioned] = []
    for file, record in files:
        name = file.relative_to(root)
        image = SourceImage(name, record.entry.image_id, name, file)
        loose.append((image, list(record.rows) or _rows(record.entry)))
    containers = [table.file] if packed else []
    delivery.check(
        Sources([image for image, _ in loose], sorted(folders), containers, table.file, root)
    )
    return itertools.chain(loose, _packed(packed))


def _packed(source: ShardSet | list[Record]) -> Iterator[_Captioned | Problem]:
    """Images that lie inside another file: a shard, an archive or a table."""
    reviewed = {} if isinstance(source, ShardSet) else {x.entry.file_name: x.rows for x in source}
    for item in stream_samples(source):
        if isinstance(item, Problem):
            yield item
            continue
        name = item.entry.file_name
        try:
            if not images.has_image_extension(name):  # Parquet may know an image only by its hash.
                name += f".{images.check(item.image)}"
        except BadSample as error:
            yield Problem(item.key, str(error))
        else:
            image = SourceImage(item.key, item.entry.image_id, name, content=item.image)
            yield image, list(reviewed.get(item.key, ())) or _rows(item.entry)


def _rows(entry: Entry) -> list[ReviewRow]:
    """A dataset's captions as the rows of a table that nobody has marked."""
    words = keyword_list(cell_of(entry.fields, "keywords")) or entry.tags
    return [
        ReviewRow(
            entry.file_name, text, Stamp.of(text) if entry.split == DRAFT else None, keywords=words
        )
        for text in entry.captions or entry.paragraphs
    ]
