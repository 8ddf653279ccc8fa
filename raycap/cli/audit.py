"""`raycap audit`: a dataset's captions by how badly they fit, and its images in two splits.

Images are streamed. What is held is the captions, as in `inspect`.
"""

import tempfile
from collections import Counter
from collections.abc import Iterator
from typing import Annotated

from typer import Option

from raycap.cli.options import Data, DataOptions, SkipDamaged
from raycap.cli.output import plain, print_json
from raycap.config import AuditConfig, DataConfig
from raycap.data.duplicates import DuplicateFinder
from raycap.data.findings import Audit, AuditedImage, Finding
from raycap.data.readers import open_source
from raycap.data.readers.streaming import stream_samples, whole_shards
from raycap.data.samples import BadSample, Entry, Problem, Record, Sample, warn_problems
from raycap.data.shards import ShardSet
from raycap.data.splits import assign_splits
from raycap.errors import RaycapError
from raycap.progress import Progress, say
from raycap.text.boilerplate import canonical, judge

POOR_FIT = "fits its image badly"
# In a large dataset, people write the same short caption for several images by chance.
_FEWEST_REPEATS, _SHARE_OF_REPEATS = 5, 0.001
_MOST_PRINTED = 30


def audit(
    data: Data,
    options: DataOptions,
    skip_damaged: SkipDamaged = False,
    as_json: Annotated[bool, Option("--json", help="Print every caption, as JSON Lines.")] = False,
    out: Annotated[
        str | None, Option(help="Also write a page with the images.", metavar="FILE.html")
    ] = None,
) -> None:
    """List a dataset's captions, the most suspect first.

    The score is the cosine between a caption and its image under SigLIP 2, a download of 1.5 GB.
    File names and boilerplate score 0.1 less. Texts that are on many images are noted, and so are
    images that are in two splits. `raycap run --set audit.drop=0.05` trains without the worst 5%.
    """
    from raycap.web.report.pages import audit_page, check_page_file

    config = options.config(skip_damaged=skip_damaged)
    page = check_page_file(out) if out else None
    found = audit_dataset(data, config.data, config.audit)
    if page:  # First, as a reader such as `head` may close the output.
        page.write_bytes(audit_page(found).encode())
        say(f"The page is {page}")
    if as_json:
        for finding in found.findings:
            print_json(finding.as_json())
    else:
        _print_audit(found)


def audit_dataset(data: str, reading: DataConfig, config: AuditConfig) -> Audit:
    from raycap.models.devices import best_device
    from raycap.models.vision.siglip import SiglipScorer, download_siglip

    opened = open_source(data, reading)
    source: ShardSet | list[Record]
    if isinstance(opened, ShardSet):
        opened = whole_shards(opened, reading.skip_damaged)
        source = opened
        total = sum(shard.samples or 0 for shard in opened.shards) or None
    else:
        source = list(opened.records.values())
        total = len(source)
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
            images.append(AuditedImage(sample.key, sample.entry))
            findings += _judged(images[-1], cosines, scorer.poor_cosine)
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
    """An image that lacks the field `data.group` cannot get a split, so it becomes a problem."""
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
        if cosine < poor:
            reasons.append(POOR_FIT)
        yield Finding(image, text, score, reasons)


def _note_repeats(findings: list[Finding], images: int) -> dict[str, int]:
    """Note the texts of many images. Their score stays: "a cat" may fit a hundred sketches."""
    texts = [canonical(finding.caption) for finding in findings]
    uses = set(zip(texts, (finding.image for finding in findings), strict=True))
    counts = Counter(text for text, _ in uses)
    many = max(_FEWEST_REPEATS, _SHARE_OF_REPEATS * images)
    for finding, text in zip(findings, texts, strict=True):
        if counts[text] >= many:
            finding.reasons.append(f"the same text is on {counts[text]:,} images")
    return {text: count for text, count in sorted(counts.items()) if count >= many}


def _print_audit(audit: Audit) -> None:
    counts = f"{len(audit.findings):,} captions of {audit.images:,} images"
    print(f"{counts}, of which {audit.flagged:,} have a reason for doubt\n\n score")
    for finding in audit.findings[:_MOST_PRINTED]:
        name = finding.image.entry.file_name
        print(f"{finding.score:6.3f}  {plain(name)}: {plain(finding.caption[:200])}")
        if finding.reasons:
            print(f"{'':8}  {plain('; '.join(finding.reasons))}")
    if len(audit.findings) > _MOST_PRINTED:
        print(f"and {len(audit.findings) - _MOST_PRINTED:,} more, which --json lists")
    print(f"\nNear-duplicate pairs across splits: {len(audit.duplicates):,}")
    for pair in audit.duplicates[:_MOST_PRINTED]:
        print("  " + " and ".join(f"{plain(x.entry.file_name)} in {x.entry.split}" for x in pair))
