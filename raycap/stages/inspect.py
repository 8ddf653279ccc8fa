"""`raycap inspect`: what raycap sees in a dataset. It writes nothing and starts no Ray."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from raycap.config import DataConfig
from raycap.data import images
from raycap.data.formats.table import CaptionTable
from raycap.data.samples import SPLITS, BadSample, Entry, Problem, Sample
from raycap.data.shards import Shard, read_shard
from raycap.data.shardset import ShardSet, check_size
from raycap.data.sources import open_source, usable_records
from raycap.data.splits import assign_splits
from raycap.data.tars import DamagedShard
from raycap.progress import Progress
from raycap.text.language import english_warning
from raycap.text.tokens import normalise


@dataclass(frozen=True)
class Inspection:
    format: str
    entries: list[Entry]  # The usable ones, each with its split.
    problems: list[Problem]
    warnings: list[str]
    damage: DamagedShard | None = None  # Of the first damaged shard.

    def summary(self) -> dict[str, Any]:
        splits = Counter(entry.split for entry in self.entries)
        texts = [text for entry in self.entries for text in entry.captions]
        paragraphs = [text for entry in self.entries for text in entry.paragraphs]
        language = english_warning(Counter(w for t in texts + paragraphs for w in normalise(t)))
        return {
            "format": self.format,
            "images": len(self.entries),
            "captions": len(texts),
            "paragraphs": len(paragraphs),
            "tagged_images": sum(bool(entry.tags) for entry in self.entries),
            "splits": {split: splits[split] for split in SPLITS},
            "problems": list(map(asdict, self.problems)),
            "warnings": [*self.warnings, *filter(None, [language])],
        }

    def listing(self) -> Iterator[dict[str, Any]]:
        for entry in self.entries:
            line = {"key": entry.file_name, "split": entry.split, "captions": entry.captions}
            more = {"paragraphs": entry.paragraphs, "tags": entry.tags}
            yield line | {name: texts for name, texts in more.items() if texts}


def inspect(data: str, config: DataConfig) -> Inspection:
    source = open_source(data, config)
    if isinstance(source, CaptionTable):
        entries = [record.entry for record in usable_records(source, config)]
        return Inspection(source.format, entries, source.problems, source.warnings)
    return _inspect_shards(source, config)


def _inspect_shards(found: ShardSet, config: DataConfig) -> Inspection:
    entries, problems, damage = [], list(found.problems), None
    with Progress("inspect", len(found.shards), "shards") as progress:
        for shard in found.shards:
            try:
                # A damaged shard counts for nothing, however much of it could be read.
                items = list(_read(shard, config))
            except DamagedShard as error:
                items = [Problem(str(error.shard), f"damaged shard: {error.cause}")]
                damage = damage or error
            entries += [item for item in items if isinstance(item, Entry)]
            problems += [item for item in items if isinstance(item, Problem)]
            progress.advance()
    assign_splits(entries, config)
    return Inspection("WebDataset shards", entries, problems, found.warnings, damage)


def _read(shard: Shard, config: DataConfig) -> Iterator[Entry | Problem]:
    check_size(shard)
    for item in read_shard(shard):
        if not isinstance(item, Sample):
            yield item
            continue
        try:
            images.check(item.image)
            item.entry.split_hash(config.group)
            yield item.entry
        except BadSample as error:
            yield Problem(f"{shard.location}: {item.key}", str(error))
