"""`raycap score`: any system's COCO results against any caption file."""

from pathlib import PurePosixPath

from raycap.data.images import has_image_extension
from raycap.data.samples import Entry, Problem, Sample, warn_problems
from raycap.data.shards import read_shard
from raycap.data.sources import CaptionTable, open_captions
from raycap.errors import RaycapError
from raycap.metrics.coco_eval import JAVA_TOOLS, METRICS, compute_metrics
from raycap.metrics.scorer import ONE_IMAGE_WARNING
from raycap.progress import say
from raycap.storage import Location


def score(
    results: str, references: str, metrics: list[str], time_limit: float | None, paragraphs: bool
) -> dict[str, float | None]:
    """Compute `metrics`, or all that can run. The PTB tokenizer is used if Java is installed."""
    wanted = _parse_metrics(metrics) or list(METRICS)
    captions = _read_results(Location.of(results))
    candidates, entries = _match_references(captions, results, references)
    groups = [(e.paragraphs if paragraphs else []) or e.captions or e.paragraphs for e in entries]
    if len(candidates) == 1 and "CIDEr" in wanted:
        say(f"Warning: {ONE_IMAGE_WARNING}")
    tools = [tool for tool in JAVA_TOOLS if tool in ("PTB", *wanted)]
    scored = compute_metrics(candidates, groups, tools, time_limit, without_a=False)
    for tool, cause in scored.missing.items():
        if metrics and tool in wanted:
            raise RaycapError(f"{cause} Or leave {tool} out of --metrics.")
        say(f"Warning: scored without {tool}. {cause}")
    say(f"score: {len(candidates):,} images, on {scored.tokenizer} tokens")
    return {name: value for name, value in scored.section("test").items() if name in wanted}


def _parse_metrics(metrics: list[str]) -> list[str]:
    names = {name.lower(): [name] for name in METRICS}
    names |= {"bleu": list(METRICS[:4]), "rouge": ["ROUGE_L"]}
    chosen = []
    for name in ",".join(metrics).replace(",", " ").split():
        if (key := name.lower().replace("-", "_")) not in names:
            raise RaycapError(f"--metrics: no metric '{name}'. Choose from {', '.join(METRICS)}.")
        chosen += names[key]
    return chosen


def _read_results(file: Location) -> dict[str, str]:
    rows = file.read_json()
    expected = 'COCO results are a list of {"image_id": …, "caption": "…"}.'
    if not isinstance(rows, list) or not rows:
        raise RaycapError(f"{file}: holds no results. {expected}")
    results: dict[str, str] = {}
    for index, row in enumerate(rows):
        has_id = isinstance(row, dict) and "image_id" in row
        if not (has_id and isinstance(row.get("caption"), str)):
            raise RaycapError(f"{file}: entry {index} lacks an image_id or a caption. {expected}")
        if (image := str(row["image_id"])) in results:
            raise RaycapError(f"{file}: image {image} has two captions. Keep one for each image.")
        results[image] = row["caption"]
    return results


def _match_references(
    results: dict[str, str], results_file: str, references: str
) -> tuple[list[str], list[Entry]]:
    """Results may name an image by its id, its file name, or that name without its folders."""
    by_id: dict[str, list[Entry]] = {}
    by_name: dict[str, list[Entry]] = {}
    for entry in _reference_entries(references):
        by_id.setdefault(str(entry.image_id), []).append(entry)
        for name in {entry.file_name, PurePosixPath(entry.file_name).name}:
            by_name.setdefault(name, []).append(entry)

    def named(image: str) -> list[Entry]:
        # References may give only the id 1 for the file 1.jpg.
        stem = PurePosixPath(image).stem if has_image_extension(image) else image
        return by_id.get(image) or by_name.get(image) or by_name.get(stem, [])

    matches = {image: named(image) for image in results}
    if unknown := [image for image, entries in matches.items() if not entries]:
        raise RaycapError(
            f"{results_file}: {len(unknown):,} of its {len(results):,} images, such as "
            f"{unknown[0]}, have no caption in {references}. Check that the two belong together."
        )
    if ambiguous := [image for image, entries in matches.items() if len(entries) > 1]:
        raise RaycapError(
            f"{references}: several images match {ambiguous[0]}. Give each an id of its own."
        )
    return list(results.values()), [entries[0] for entries in matches.values()]


def _reference_entries(references: str) -> list[Entry]:
    source = open_captions(references)
    if isinstance(source, CaptionTable):
        warn_problems(source.problems, source.warnings)
        return [record.entry for record in source.records.values()]
    read = (item for shard in source.shards for item in read_shard(shard))
    items = [item.entry if isinstance(item, Sample) else item for item in read]
    warn_problems([item for item in items if isinstance(item, Problem)], source.warnings)
    return [item for item in items if isinstance(item, Entry)]
