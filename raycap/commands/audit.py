"""`raycap audit`: a dataset's captions by how badly they fit, and its images in two splits.

Images are streamed. What is held is the captions, as in `inspect`.
"""

import tempfile
from collections import Counter
from collections.abc import Iterator

from raycap.config import AuditConfig, DataConfig
from raycap.data.duplicates import DuplicateFinder
from raycap.data.findings import Audit, AuditedImage, Finding
from raycap.data.samples import BadSample, Entry, Problem, Record, Sample, warn_problems
from raycap.data.shards import ShardSet
from raycap.data.sources import open_source
from raycap.data.sources.streaming import stream_samples, whole_shards
from raycap.data.splits import assign_splits
from raycap.errors import RaycapError
from raycap.models.devices import best_device
from raycap.models.vision.siglip import SiglipScorer, download_siglip
from raycap.progress import Progress
from raycap.text.boilerplate import canonical, judge

POOR_FIT = "fits its image badly"
# In a large dataset, people write the same short caption for several images by chance.
_FEWEST_REPEATS, _SHARE_OF_REPEATS = 5, 0.001


def audit(data: str, reading: DataConfig, config: AuditConfig) -> Audit:
    opened = open_source(data, reading)
    source: ShardSet | list[Record]
    if isinstance(opened, ShardSet):
        source = opened = whole_shards(opened, reading.skip_damaged)
        total = sum(x.samples or 0 for x in opened.shards) or None
    else:
        source, total = list(opened.records.values()), len(opened.records)
    scorer = SiglipScorer(download_siglip(config.model), best_device())
    problems = list(opened.problems)
    images: list[AuditedImage] = []
    findings: list[Finding] = []
    with tempfile.TemporaryFile() as spool, Progress("audit", total, "images") as progress:
        finder = DuplicateFinder(spool)
        for item in scorer.score(_grouped(stream_samples(source), reading.group), _texts):
            if isinstance(item, Problem):
                problems.append(item)
                continue
            sample, cosines = item
            finder.add(sample.image)
            images.append(image := AuditedImage(sample.key, sample.entry))
            findings += _judged(image, cosines, scorer.poor_cosine)
            progress.advance()
        warn_problems(problems, opened.warnings)
        if not images:
            raise RaycapError(f"{data}: holds no usable sample.")
        assign_splits([image.entry for image in images], reading)
        twins = finder.twins([image.entry.split for image in images])
    repeats = _note_repeats(findings, len(images))
    pairs = {images[one]: images[other] for one, other in twins.items()}
    for finding in findings:
        if twin := pairs.get(finding.image):
            name, split = twin.entry.file_name, twin.entry.split
            finding.reasons.append(f"its image is a near-duplicate of {name} in {split}")
    findings.sort(key=lambda finding: finding.score)
    once = sorted({(min(pair), max(pair)) for pair in twins.items()})
    duplicates = [(images[one], images[other]) for one, other in once]
    return Audit(data, config.model, source, len(images), findings, repeats, duplicates)


def _texts(entry: Entry) -> list[str]:
    return entry.captions + entry.paragraphs


def _grouped(items: Iterator[Sample | Problem], group: str | None) -> Iterator[Sample | Problem]:
    """An image without data.group's field has no split."""
    for item in items:
        if isinstance(item, Sample):
            try:
                item.entry.split_hash(group)
            except BadSample as error:
                item = Problem(item.key, str(error))
        yield item


def _judged(image: AuditedImage, cosines: list[float], poor: float) -> Iterator[Finding]:
    for text, cosine in zip(_texts(image.entry), cosines, strict=True):
        score, reasons = judge(text, image.entry.file_name, cosine)
        yield Finding(image, text, score, reasons + [POOR_FIT] * (cosine < poor))


def _note_repeats(findings: list[Finding], images: int) -> dict[str, int]:
    """It leaves the score alone: "a cat" may be right for each of a hundred sketches."""
    texts = [canonical(finding.caption) for finding in findings]
    uses = set(zip(texts, (finding.image for finding in findings), strict=True))
    counts = Counter(text for text, _ in uses)
    many = max(_FEWEST_REPEATS, _SHARE_OF_REPEATS * images)
    for finding, text in zip(findings, texts, strict=True):
        if counts[text] >= many:
            finding.reasons.append(f"the same text is on {counts[text]:,} images")
    return {text: count for text, count in sorted(counts.items()) if count >= many}
