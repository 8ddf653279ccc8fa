"""The part of `raycap score` that needs no references: captions against their images."""

from dataclasses import dataclass, replace
from statistics import fmean

from raycap.config import AuditConfig, DataConfig
from raycap.data.listing import list_files
from raycap.data.samples import Entry, Problem, Record, Sample
from raycap.data.shards import ShardSet
from raycap.data.sources import open_source
from raycap.data.sources.image_files import ImageFiles
from raycap.data.sources.streaming import stream_samples, whole_shards
from raycap.errors import RaycapError
from raycap.metrics.results import Reference, match_references
from raycap.progress import Progress
from raycap.storage import Location

SIGLIP = "SigLIP_cosine"


@dataclass(frozen=True)
class CaptionedImages:
    source: ShardSet | list[Record]
    captions: dict[str, str]  # By the key that `stream_samples` gives.


def find_images(
    captions: dict[str, str], results: str, data: str, config: DataConfig
) -> CaptionedImages:
    """`captions` are by whatever names the file `results` gives its images."""
    try:
        source = open_source(data, config)
        if isinstance(source, ShardSet):
            return _matched(whole_shards(source, config.skip_damaged), captions, results, data)
        return _matched(list(source.records.values()), captions, results, data)
    except RaycapError:  # It is no dataset, or only some of its images have captions.
        files = ImageFiles(list_files(Location.of(data), gaps=True), config)
        if not (files.listing and files.loose):
            raise
    names = {file.relative_to(files.listing.root): file for file in files.loose}
    records = [Record(Entry(name, name, []), name, file) for name, file in names.items()]
    return _matched(records, captions, results, data)


def _matched(
    source: ShardSet | list[Record], captions: dict[str, str], results: str, data: str
) -> CaptionedImages:
    if isinstance(source, ShardSet):
        items = stream_samples(source, need_captions=False)
        entries = {item.key: item.entry for item in items if isinstance(item, Sample)}
    else:
        entries = {record.entry.file_name: record.entry for record in source}
    # A match comes back as its Reference, whose one text is here the image's key.
    known = [Reference.of(entry)._replace(texts=[key]) for key, entry in entries.items()]
    keys = [found.texts[0] for found in match_references(captions, known, results, data, "file")]
    return CaptionedImages(source, dict(zip(keys, captions.values(), strict=True)))


def mean_cosine(images: CaptionedImages, config: AuditConfig) -> float:
    """An empty caption scores 0, as it does against references."""
    # Imported here, so that the other metrics start without torch.
    from raycap.models.devices import best_device
    from raycap.models.vision.siglip import SiglipScorer, download_siglip

    scorer, cosines = SiglipScorer(download_siglip(config.model), best_device()), []
    samples = (
        replace(x, entry=replace(x.entry, captions=[images.captions[x.key]]))
        if isinstance(x, Sample)
        else x
        for x in stream_samples(images.source, images.captions, need_captions=False)
    )
    with Progress("score", len(images.captions), "images") as progress:
        for item in scorer.score(samples, lambda entry: list(filter(str.strip, entry.captions))):
            if isinstance(item, Problem):
                raise RaycapError(f"{item.where}: {item.cause}. Take it out of the results.")
            cosines.append(sum(item[1]))
            progress.advance()
    return fmean(cosines)
