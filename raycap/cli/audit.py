"""`raycap audit`: a dataset's captions by how badly they fit, and its images that are copies.

Images are streamed. What is held is the captions, as in `inspect`.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Annotated

from typer import Option

from raycap.cli.options import Data, DataOptions, SkipDamaged
from raycap.cli.output import plain, print_json
from raycap.config import AuditConfig, DataConfig
from raycap.data.duplicates import DuplicateFinder, thumbnail
from raycap.data.findings import Audit, AuditedImage, Finding, stated_split
from raycap.data.readers import open_references
from raycap.data.readers.streaming import stream_samples, whole_shards
from raycap.data.readers.table import CaptionTable
from raycap.data.samples import BadSample, Entry, Problem, Record, Sample, warn_problems
from raycap.data.shards import ShardSet
from raycap.data.splits import assign_splits, count_groups
from raycap.delivery.suspects import SuspectsTable
from raycap.delivery.tables import sheet_of
from raycap.errors import RaycapError
from raycap.progress import Progress, say
from raycap.storage import Location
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
        list[str] | None,
        Option(
            help="Also write a page with the images (.html), or a table in which to correct and "
            "reject captions (.csv). Repeatable.",
            metavar="FILE",
        ),
    ] = None,
) -> None:
    """List a dataset's captions, the most suspect first.

    The score is the cosine between a caption and its image under SigLIP 2, a download of 1.5 GB.
    File names and boilerplate score 0.1 less. Texts that are on many images are noted, and so are
    copies of an image. `raycap run --set audit.drop=0.05` trains without the worst 5%.
    """
    from raycap.web.report.pages import audit_page, check_page_file

    config = options.config(skip_damaged=skip_damaged)
    tables = [Location.of(name) for name in out or () if sheet_of(Location.of(name))]
    pages = [check_page_file(name) for name in out or () if Location.of(name) not in tables]
    opened = open_references(data, config.data)
    reviews = [SuspectsTable(file, opened, config.data.group) for file in tables]
    found = audit_dataset(data, opened, config.data, config.audit)
    for page in pages:  # The files come first, as a reader such as `head` may close the output.
        page.write_bytes(audit_page(found).encode())
        say(f"The page is {page}")
    for review in reviews:
        review.write(found.findings)
    if as_json:
        for finding in found.findings:
            print_json(finding.as_json())
    else:
        _print_audit(found)


def audit_dataset(
    data: str, opened: ShardSet | CaptionTable, reading: DataConfig, config: AuditConfig
) -> Audit:
    from raycap.models.devices import best_device
    from raycap.models.vision.siglip import SiglipScorer, download_siglip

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
    finder = DuplicateFinder[AuditedImage]()
    with Progress("audit", total, "images") as progress:
        for item in scorer.score(_grouped(stream_samples(source), reading.group), _texts):
            if isinstance(item, Problem):
                problems.append(item)
                continue
            sample, cosines = item
            images.append(AuditedImage(sample.key, sample.entry))
            finder.add(images[-1], thumbnail(sample.image))
            findings += _judged(images[-1], cosines, scorer.poor_cosine)
            progress.advance()
    warn_problems(problems, opened.warnings)
    if not images:
        raise RaycapError(f"{data}: holds no usable sample.")
    groups = finder.groups()
    entries = [[image.entry for image in group] for group in groups]
    assign_splits([image.entry for image in images], reading, entries)
    repeats, pairs = _note_repeats(findings, len(images)), _note_copies(findings, groups)
    findings.sort(key=lambda finding: finding.score)
    copies = count_groups(entries)
    return Audit(data, config.model, source, len(images), findings, repeats, pairs, copies)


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


def _note_copies(
    findings: list[Finding], groups: list[list[AuditedImage]]
) -> list[tuple[AuditedImage, AuditedImage]]:
    """Pair each copy with its picture's first image, and note the pairs that span two splits."""
    within: list[tuple[AuditedImage, AuditedImage]] = []
    across: list[tuple[AuditedImage, AuditedImage]] = []
    for first, *others in groups:
        for other in others:
            pairs = within if other.entry.split == first.entry.split else across
            pairs.append((first, other))
    twins = dict(across) | {other: first for first, other in across}
    for finding in findings:
        if twin := twins.get(finding.image):
            finding.reasons.append(f"its image is a near-duplicate of {_placed(twin)}")
    return across + within


def _placed(image: AuditedImage) -> str:
    return f"{image.entry.file_name} in {stated_split(image.entry)}"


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
    print(f"\n{audit.copies}" if audit.duplicates else "\nNo image is a copy of another.")
    for pair in audit.duplicates[:_MOST_PRINTED]:
        print("  " + " and ".join(plain(_placed(x)) for x in pair))
