"""`raycap compare`: runs side by side, each against the first, with paired bootstrap intervals."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from raycap.errors import RaycapError
from raycap.metrics.bootstrap import RESAMPLES, bootstrap_scores, confidence_interval
from raycap.progress import say
from raycap.runs import SECTIONS, RunFolder, read_counts


@dataclass(frozen=True)
class _ScoredRun:
    run: RunFolder
    scores: dict[str, Any]
    images: list[str]
    samples: dict[str, np.ndarray]


def compare(places: list[str]) -> dict[str, Any]:
    if len(places) < 2:
        raise RaycapError("compare needs two runs or more. The first is the baseline.")
    baseline, *others = runs = [_load(RunFolder.existing(place)) for place in places]
    for other in others:
        _check_comparable(baseline, other)
    sections = {
        section: {
            name: [_cell(section, name, run, baseline) for run in runs]
            for name in dict.fromkeys(name for run in runs for name in run.scores[section])
        }
        for section in SECTIONS
    }
    uses = Counter(run.run.place.name for run in runs)
    names = [run.run.place.name for run in runs] if max(uses.values()) == 1 else places
    return {"runs": names, "images": len(baseline.images), "resamples": RESAMPLES} | sections


def _load(run: RunFolder) -> _ScoredRun:
    if not (run.scores.exists() and run.image_scores.exists()):
        raise RaycapError(f"{run.place}: has no scores yet. Run `raycap evaluate {run.place}`.")
    scores, (images, counts) = run.read(run.scores), read_counts(run)
    for tool, cause in scores["missing"].items():
        say(f"Warning: {run.place} was scored without {tool}. {cause}")
    # Two runs may hold the same images in other shards, and so in another order.
    order = np.argsort(images)
    samples = bootstrap_scores({name: rows[order] for name, rows in counts.items()})
    return _ScoredRun(run, scores, sorted(images), samples)


def _check_comparable(baseline: _ScoredRun, other: _ScoredRun) -> None:
    if other.images != baseline.images:
        raise RaycapError(
            f"{other.run.place}: its test images or their captions are not those of "
            f"{baseline.run.place}, so the scores cannot be paired. Compare runs on the same data."
        )
    if other.scores["tokenizer"] != baseline.scores["tokenizer"]:
        raise RaycapError(
            f"{other.run.place}: was scored on {other.scores['tokenizer']} tokens, and "
            f"{baseline.run.place} on {baseline.scores['tokenizer']}. "
            "Run `raycap evaluate` on both, on one machine."
        )


def _cell(section: str, name: str, run: _ScoredRun, baseline: _ScoredRun) -> dict[str, Any] | None:
    if (value := run.scores[section].get(name)) is None:
        return None
    samples = run.samples[f"{section}.{name}"]
    cell = {"value": value, "interval": confidence_interval(samples)}
    if run is not baseline and (before := baseline.scores[section].get(name)) is not None:
        changes = samples - baseline.samples[f"{section}.{name}"]
        cell |= {"difference": value - before, "difference_interval": confidence_interval(changes)}
    return cell
