"""`raycap deliver`: a dataset's own captions, to sidecars or into copies of its images."""

import itertools
import re
from collections.abc import Iterator

from raycap.config import DataConfig
from raycap.data import images
from raycap.data.samples import BadSample, Entry, Problem, Record, warn_problems
from raycap.data.shards import ShardSet
from raycap.data.sources import CaptionTable, open_source
from raycap.data.sources.streaming import stream_samples, whole_shards
from raycap.delivery import Delivery, SourceImage, Sources
from raycap.delivery.paths import common_folder, is_below
from raycap.progress import Progress, say
from raycap.storage import Location
from raycap.text.keywords import keywords
from raycap.text.parsers import Parser, load_parser
from raycap.text.tokens import normalise

_Captioned = tuple[SourceImage, Entry]


def deliver(data: str, config: DataConfig, delivery: Delivery) -> Iterator[Problem]:
    """Yields what could not be delivered, which costs the other images nothing."""
    source = open_source(data, config)
    warn_problems([], source.warnings)
    if isinstance(source, ShardSet):
        source = whole_shards(source, config.skip_damaged)
        delivery.check(Sources([], [], [shard.location for shard in source.shards]))
        items, total = _packed(source), None
    else:
        items, total = _of_table(source, config, delivery), len(source.records)
    yield from source.problems
    parser, stale = load_parser("chunker"), []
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
                texts, words = entry.captions or entry.paragraphs, _keywords(entry, parser)
                line = {"caption": texts[0], "captions": texts, "keywords": words}
                yield from delivery.write(outputs, image, line)
                stale += _stale_keywords(entry)[:1] if delivery.has_keywords else []
    if stale:
        say(
            f"Warning: {len(stale):,} rows have a keyword that is not in their caption, such as "
            f"{stale[0]}. Where a `keywords` cell is empty, they are taken from the caption."
        )


def _of_table(
    table: CaptionTable, config: DataConfig, delivery: Delivery
) -> Iterator[_Captioned | Problem]:
    records = list(table.records.values())
    files = [(r.image, r.entry) for r in records if isinstance(r.image, Location)]
    packed = [record for record in records if not isinstance(record.image, Location)]
    folders = {file.parent for file, _ in files}
    root = table.file if table.file.is_dir() else table.file.parent
    root = Location.of(config.images) if config.images else root
    if not all(is_below(file, root) for file, _ in files):
        root = common_folder(folders)
    loose = [(SourceImage(x.uri, e.image_id, x.relative_to(root), x), e) for x, e in files]
    delivery.check(
        Sources([image for image, _ in loose], sorted(folders), [table.file] * bool(packed))
    )
    return itertools.chain(loose, _packed(packed))


def _packed(source: ShardSet | list[Record]) -> Iterator[_Captioned | Problem]:
    for item in stream_samples(source):
        if isinstance(item, Problem):
            yield item
            continue
        name = item.entry.file_name
        try:
            # Parquet may know an image only by its hash.
            name += "" if images.has_image_extension(name) else f".{images.check(item.image)}"
        except BadSample as error:
            yield Problem(item.key, str(error))
        else:
            yield SourceImage(item.key, item.entry.image_id, name, content=item.image), item.entry


def _keywords(entry: Entry, parser: Parser) -> list[str]:
    texts = entry.captions or entry.paragraphs
    return _stated_keywords(entry) or entry.tags or keywords(parser.parse(texts[:1])[0])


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
