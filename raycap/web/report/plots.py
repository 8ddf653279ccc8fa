"""The report's charts, and what they suggest doing next."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from raycap.config import DecodeConfig, Phase
from raycap.training import TrainerState
from raycap.web.report.charts import Chart, Point, round_numbers
from raycap.web.report.summary import RunSummary
from raycap.web.report.tables import name_of

_BARS_A_TICK = 5


@dataclass(frozen=True)
class PhasePlots:
    name: str
    summary: str
    charts: list[Chart]


def cider_histogram(ciders: np.ndarray) -> Chart:
    ticks = round_numbers(0, float(ciders.max()))
    counts, edges = np.histogram(ciders, (len(ticks) - 1) * _BARS_A_TICK, (0, ticks[-1]))
    bars = list(zip(((edges[:-1] + edges[1:]) / 2).tolist(), counts.tolist(), strict=True))
    return Chart("Test images by their own CIDEr", "CIDEr", bars=bars)


def quality_kept(kept: list[dict[str, float]]) -> Chart:
    surest = [(round(100 * row["share"], 1), row["CIDEr"]) for row in kept]
    lines = {"the most confident": surest, "any": [(surest[0][0], surest[-1][1]), surest[-1]]}
    return Chart("CIDEr by the share of captions kept", "% kept", lines, x_ticks=range(20, 101, 20))


def training_plots(summary: RunSummary) -> list[PhasePlots]:
    plots, model, phases = [], summary.config.model, summary.config.training.phases
    for number, phase in enumerate(phases, 1):
        if state := summary.phases.get(phase.name):
            text = _describe_phase(phase, model.trained_parts(phase), state)
            charts = _curves(state, model.partial_scores(phases[:number]))
            plots.append(PhasePlots(phase.name, text, charts))
    return plots


def _describe_phase(phase: Phase, parts: list[str], state: TrainerState) -> str:
    epochs, best = len(state.history), (state.best_epoch or 0) + 1
    how = " on rewarded samples" * phase.is_self_critical
    text = f"Trains the {' and the '.join(parts)}{how}. Epoch {best} of {epochs} was the best"
    if not state.finished:
        return f"{text} so far; the phase has not finished."
    if best == phase.epochs > 1:
        return f"{text}, and the last allowed: more epochs may help."
    return f"{text}; it then stopped early." if epochs < phase.epochs else f"{text}."


def _curves(state: TrainerState, partial: str | None) -> list[Chart]:
    def by_epoch(name: str) -> list[Point]:
        rows = enumerate(state.history, 1)
        return [(epoch, row[name]) for epoch, row in rows if math.isfinite(row[name])]

    def chart(title: str, names: list[str], star: Point | None = None) -> Chart:
        lines = {name_of(name): by_epoch(name) for name in names}
        return Chart(title, "epoch", lines, star=star, whole_x=True)

    # Validation comes first, so that it has the same look in every chart.
    terms = [name for name in state.history[0] if name.endswith("_loss")]
    terms.sort(key=lambda name: name != "validation_loss")
    metric, scope = state.metric, f", {partial}" if partial else ""
    best = by_epoch(metric)[state.best_epoch or 0]
    others = [name for name in ("Bleu_4", "Bleu_1", "ROUGE_L") if name != metric]
    rewarded = "reward" in state.history[0]
    return [
        chart(f"Validation {name_of(metric)}{scope}", [metric], best),
        chart("Mean reward of a sample", ["reward"])
        if rewarded
        else chart("Loss for each token", terms),
        chart(f"Other validation scores{scope}", others),
        *([chart("Share of captions that break off", ["bad_endings"])] if rewarded else []),
    ]


def tuned_settings(search: dict[str, Any]) -> list[str]:
    return [name for name in DecodeConfig.model_fields if name in search["best"]]


def search_plots(search: dict[str, Any], metric: str) -> list[Chart]:
    """For each setting that was varied: every trial, and a line through the best at each value."""
    charts, best = [], search["best"]
    for name in tuned_settings(search):
        dots = [(row[name], row[metric]) for row in search["all"]]
        if len(tops := dict(sorted(dots))) > 1:
            title, star = f"{name_of(metric)} by {name_of(name)}", (best[name], best[metric])
            line = {"best": list(tops.items())}
            charts.append(Chart(title, name_of(name), line, dots, star=star, x_ticks=list(tops)))
    dots = [(row["words"], row[metric]) for row in search["all"]]
    title, star = f"{name_of(metric)} by caption length", (best["words"], best[metric])
    return [*charts, Chart(title, "mean words", dots=dots, star=star)]


def at_the_edge(search: dict[str, Any], metric: str, dials: Collection[str]) -> list[str]:
    """The dials whose first or last value beat all others, so that more may be had."""
    found = []
    for name in (name for name in tuned_settings(search) if name in dials):
        value, trials = search["best"][name], search["all"]
        others = [row for row in trials if row[name] != value]
        one_sided = len({row[name] > value for row in others}) == 1
        if one_sided and max(row[metric] for row in others) < search["best"][metric]:
            found.append(name)
    return found
