"""`raycap deliver`: a dataset's own captions, to sidecars or into copies of its images."""

import itertools
import re
from collections.abc import Iterator

import typer

from raycap.cli.options import CopyTo, Data, DataOptions, Overwrite, Sidecar
from raycap.config import DataConfig
from raycap.data import images
from raycap.data.listing import is_below
from raycap.data.readers import open_source
from raycap.data.readers.streaming import stream_samples, whole_shards
from raycap.data.readers.table import CaptionTable
from raycap.data.samples import BadSample, Entry, Problem, Record, warn_problems
from raycap.data.shards import ShardSet
from raycap.delivery import Delivery, DeliveryOptions, SourceImage, Sources
from raycap.delivery.output import common_folder
from raycap.progress import Progress, say
from raycap.storage import Location
from raycap.text.parsers import keywords, load_parser
from raycap.text.tokens import normalise

_Captioned = tuple[SourceImage, Entry]


def deliver(
    captions: Data,
    options: DataOptions,
    sidecar: Sidecar = None,
    copy_to: CopyTo = None,
    overwrite: Overwrite = False,
) -> None:
    """Write captions to sidecar files, or into copies of images.

    Needs no model. CAPTIONS is any dataset, such as a table from `raycap caption --out` or from the
    server's page that you have corrected.
    """
    if not (sidecar or copy_to):
        raise typer.BadParameter("Give --sidecar txt, --sidecar xmp or --copy-to DIR.")
    failed = False
    with Delivery(DeliveryOptions(None, sidecar, copy_to, overwrite)) as delivery:
        for problem in _deliver_all(captions, options.config().data, delivery):
            say(f"Error: {problem.where}: {problem.cause}.")
            failed = True
    print(f"Delivered the captions of {delivery.delivered:,} images")
    raise typer.Exit(int(failed))


def _deliver_all(data: str, config: DataConfig, delivery: Delivery) -> Iterator[Problem]:
    """Yields what could not be delivered, which costs the other images nothing."""
    source = open_source(data, config)
    warn_problems([], source.warnings)
    if isinstance(source, ShardSet):
        source = whole_shards(source, config.skip_damaged)
        delivery.check(Sources([], [], [shard.location for shard in source.shards]))
        items = _packed(source)
        total = None
    else:
        items = _of_table(source, config, delivery)
        total = len(source.records)
    yield from source.problems
    parser = load_parser("chunker")
    stale = []
    with Progress("deliver", total, "images") as progress:
        for item in items:
            progress.advance()
            if isinstance(item, Problem):
                yield item
                continue
            image, entry = item
            outputs, problems = delivery.wanting(image)
            yield from problems
            if outputs:
                texts = entry.captions or entry.paragraphs
                outdated = _stale_keywords(entry)
                stated = [] if outdated else _stated_keywords(entry)
                words = stated or entry.tags or keywords(*parser.parse(texts[:1]))
                line = {"caption": texts[0], "captions": texts, "keywords": words}
                yield from delivery.write(outputs, image, line)
                if delivery.has_keywords:
                    stale += outdated[:1]
    if stale:
        say(
            f"Note: {len(stale):,} rows have a keyword that is not in their caption, such as "
            f"{stale[0]}. Their keywords were taken from the caption instead."
        )


def _of_table(
    table: CaptionTable, config: DataConfig, delivery: Delivery
) -> Iterator[_Captioned | Problem]:
    records = list(table.records.values())
    files = [(x.image, x.entry) for x in records if isinstance(x.image, Location)]
    packed = [record for record in records if not isinstance(record.image, Location)]
    folders = {file.parent for file, _ in files}
    if config.images:
        root = Location.of(config.images)
    else:
        root = table.file if table.file.is_dir() else table.file.parent
    if not all(is_below(file, root) for file, _ in files):
        root = common_folder(folders)
    loose = [
        (SourceImage(file.uri, entry.image_id, file.relative_to(root), file), entry)
        for file, entry in files
    ]
    containers = [table.file] if packed else []
    delivery.check(Sources([image for image, _ in loose], sorted(folders), containers))
    return itertools.chain(loose, _packed(packed))


def _packed(source: ShardSet | list[Record]) -> Iterator[_Captioned | Problem]:
    """Images that lie inside another file: a shard, an archive or a table."""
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
            yield SourceImage(item.key, item.entry.image_id, name, content=item.image), item.entry


def _stated_keywords(entry: Entry) -> list[str]:
    cell: object = next((x for name, x in entry.fields.items() if name.lower() == "keywords"), "")
    words = re.split("[,;]", cell) if isinstance(cell, str) else cell
    listed = words if isinstance(words, list) else []
    return [word.strip() for word in listed if isinstance(word, str) and word.strip()]


def _stale_keywords(entry: Entry) -> list[str]:
    """The model's keywords stay in a table when a person corrects the caption beside them."""
    if "calibrated" not in entry.fields:
        return []
    known = {word for text in entry.captions for word in normalise(text)}
    others = (word for word in _stated_keywords(entry) if not known.issuperset(normalise(word)))
    return [f"'{word}' for {entry.file_name}" for word in others]
