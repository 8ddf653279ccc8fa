"""`raycap compare`: runs side by side, each against the first, with paired bootstrap intervals."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Annotated, Any

import numpy as np
from typer import Argument, Option

from raycap.cli.options import Json
from raycap.cli.output import plain, print_json
from raycap.data.cache import with_readers
from raycap.errors import RaycapError
from raycap.metrics.coco_eval import (
    RESAMPLES,
    Counts,
    MetricResults,
    bootstrap_scores,
    compute_metrics,
    confidence_interval,
)
from raycap.progress import say
from raycap.runs import SECTIONS, RunFolder, image_name, read_counts

_TITLES = {
    "test": "Scores",
    "spice": "SPICE by part",
    "without_a": 'Without "a"',
    "captions": "Captions",
    "tags": "Tagged objects",
}
# An image's share of these depends on the other images: CIDEr weighs n-grams by their rarity.
_OF_THE_WHOLE_SET = {"test.CIDEr", "without_a.CIDEr", "captions.unique"}
_Image = tuple[str, int]  # Its id and references, and how many before it have the same.


@dataclass
class _ScoredRun:
    folder: RunFolder
    scores: dict[str, Any]
    rows: dict[_Image, int]  # In the stored counts, and in captions-test.json.
    counts: Counts
    samples: dict[str, np.ndarray] = field(default_factory=dict)  # Of the bootstrap.


def compare(
    runs: Annotated[list[str], Argument(help="Scored runs, the baseline first.")],
    markdown: Annotated[bool, Option("--markdown", help="Print Markdown tables.")] = False,
    as_json: Json = False,
) -> None:
    """Compare the test scores of several runs.

    Each difference from the first run has a 95% paired bootstrap interval. Runs whose test sets
    differ are compared on the images that all of them have.
    """
    comparison = _compare(runs)
    if as_json:
        print_json(comparison, indent=1)
    else:
        _print_tables(comparison, markdown)


def _compare(places: list[str]) -> dict[str, Any]:
    if len(places) < 2:
        raise RaycapError("compare needs two runs or more. The first is the baseline.")
    runs = [_load(RunFolder.existing(place)) for place in places]
    # Sorted, since two runs may hold the same images in other shards, and so in another order.
    shared = sorted(_shared_images(runs))
    for run in runs:
        chosen = [run.rows[image] for image in shared]
        run.counts = {name: rows[chosen] for name, rows in run.counts.items()}
    sizes = [len(run.rows) for run in runs]
    if max(sizes) > len(shared):
        say(
            f"Note: the test sets differ ({', '.join(f'{size:,}' for size in sizes)} images), so "
            f"the runs are compared on the {len(shared):,} that all have, with the same captions."
        )
        references = _find_references(runs, shared)
        for run in runs:
            _rescore(run, shared, references)
    for run in runs:
        run.samples = bootstrap_scores(run.counts)
    sections = {
        section: {
            name: [_cell(section, name, run, runs[0]) for run in runs]
            for name in dict.fromkeys(name for run in runs for name in run.scores[section])
        }
        for section in SECTIONS
    }
    names = [run.folder.place.name for run in runs]
    if len(set(names)) < len(names):
        names = places
    counts = {"images": len(shared), "test_images": sizes, "resamples": RESAMPLES}
    return {"runs": names} | counts | sections


def _load(run: RunFolder) -> _ScoredRun:
    if not (run.scores.exists() and run.image_scores.exists()):
        raise RaycapError(f"{run.place}: has no scores yet. Run `raycap evaluate {run.place}`.")
    scores = run.read(run.scores)
    names, counts = read_counts(run)
    for tool, cause in scores["missing"].items():
        say(f"Warning: {run.place} was scored without {tool}. {cause}")
    rows = {}
    seen = Counter[str]()
    for row, name in enumerate(names):
        rows[name, seen[name]] = row
        seen[name] += 1
    return _ScoredRun(run, scores, rows, counts)


def _shared_images(runs: list[_ScoredRun]) -> set[_Image]:
    baseline, *others = runs
    shared = set(baseline.rows)
    for other in others:
        shared &= other.rows.keys()
        # One image gives neither CIDEr nor an interval.
        if len(shared) < min(2, max(len(baseline.rows), len(other.rows))):
            raise RaycapError(
                f"{other.folder.place}: shares {len(shared)} of its test images, with the same "
                "captions, with the runs before it, so the scores cannot be paired. "
                "Compare runs on the same data."
            )
        if other.scores["tokenizer"] != baseline.scores["tokenizer"]:
            raise RaycapError(
                f"{other.folder.place}: was scored on {other.scores['tokenizer']} tokens, and "
                f"{baseline.folder.place} on {baseline.scores['tokenizer']}. "
                "Run `raycap evaluate` on both, on one machine."
            )
    return shared


def _find_references(runs: list[_ScoredRun], images: list[_Image]) -> list[list[str]] | None:
    """The images' reference captions, from any run's cache. Scores hold only a fingerprint."""
    has_captions = all(one.folder.test_captions.exists() for one in runs)
    for index in filter(None, (one.folder.load_index() for one in runs if has_captions)):
        blocks = with_readers(index.blocks("test"))
        entries = (row.entry for block, reader in blocks for row in block.read_parsed(reader))
        known = {image_name(entry): entry.captions for entry in entries}
        if all(name in known for name, _ in images):
            return [known[name] for name, _ in images]
    say(
        "Warning: CIDEr and the share of unique captions are left out. Scoring them on those "
        "images needs each run's captions-test.json and one run's cache, which `raycap run` makes."
    )
    return None


def _rescore(run: _ScoredRun, images: list[_Image], references: list[list[str]] | None) -> None:
    """Give the run the scores of `images` alone, which its counts are already of."""
    counts = {name: rows for name, rows in run.counts.items() if name not in _OF_THE_WHOLE_SET}
    if references:
        written = run.folder.test_captions.read_json()
        captions = [written[run.rows[image]]["caption"] for image in images]
        java_tools = ["PTB"] if run.scores["tokenizer"] == "PTB" else []
        again = compute_metrics(captions, references, java_tools)
        if again.missing:
            cause = again.missing["PTB"]
            say(f"Warning: {run.folder.place}: its CIDEr is on raycap's tokens. {cause}")
        counts |= {name: again.counts[name] for name in _OF_THE_WHOLE_SET}
    results = MetricResults()
    for name in run.counts:
        if name in counts:
            results.add(name, counts[name])
    run.scores |= {section: results.section(section) for section in SECTIONS}
    run.counts = results.counts


def _cell(section: str, name: str, run: _ScoredRun, baseline: _ScoredRun) -> dict[str, Any] | None:
    """One score of one run with its interval, and its difference from the baseline's."""
    value = run.scores[section].get(name)
    if value is None:
        return None
    samples = run.samples[f"{section}.{name}"]
    cell = {"value": value, "interval": confidence_interval(samples)}
    before = baseline.scores[section].get(name)
    if run is not baseline and before is not None:
        changes = samples - baseline.samples[f"{section}.{name}"]
        cell |= {"difference": value - before, "difference_interval": confidence_interval(changes)}
    return cell


def _print_tables(found: dict[str, Any], markdown: bool) -> None:
    baseline, *others = map(plain, found["runs"])
    for section, title in _TITLES.items():
        head = [title, baseline, *(cell for name in others for cell in (name, "difference"))]
        rows = [[name, *_cells(name, cells)] for name, cells in found[section].items()]
        if rows:
            print(*_table_lines([head, *rows], markdown), sep="\n", end="\n\n")
    shared = " that the runs share" if max(found["test_images"]) > found["images"] else ""
    print(
        f"Differences are from {baseline}, with 95% intervals from {found['resamples']:,} paired "
        f"resamples of the {found['images']:,} test images{shared}. "
        "A star marks those that leave out zero."
    )


def _cells(name: str, cells: list[dict[str, Any] | None]) -> list[str]:
    digits = 2 if name == "mean_length" else 3
    shown = []
    for cell in cells:
        shown += [f"{cell['value']:.{digits}f}" if cell else "-", _difference(cell, digits)]
    del shown[1]  # The baseline's, from itself.
    return shown


def _difference(cell: dict[str, Any] | None, digits: int) -> str:
    if not cell or "difference" not in cell:
        return "-"
    # Rounding errors lose their sign, while -0.000 still shows why an interval has a star.
    values = [round(x, 9) + 0.0 for x in (cell["difference"], *cell["difference_interval"])]
    change, start, end = (f"{x:+.{digits}f}" for x in values)
    star = " *" if values[1] > 0 or values[2] < 0 else ""
    return f"{change} [{start}, {end}]{star}"


def _table_lines(table: list[list[str]], markdown: bool) -> list[str]:
    if markdown:
        table = [table[0], ["---"] * len(table[0]), *table[1:]]
        return ["| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in table]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
