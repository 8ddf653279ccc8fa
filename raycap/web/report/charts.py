"""The report's SVG charts: their geometry, their data, and a sentence on how to read each.

A template draws them, and the page's CSS colours them.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from raycap.config import DecodeConfig, Phase
from raycap.training import TrainerState
from raycap.web.report.glossary import MEANINGS
from raycap.web.report.pages import name_of
from raycap.web.report.summary import RunSummary

Point = tuple[float, float]
_MOST_TICKS = 6
_LEAST_SPAN = 1e-4
_BARS_A_TICK = 5
_BEAM = "The beam is how many unfinished {} the search keeps. A wider one is slower."
_SETTINGS = {
    "skeleton_beam": _BEAM.format("captions"),
    "attribute_beam": _BEAM.format("lists of attributes"),
    "skeleton_gamma": "This γ is a bonus for each main word. A higher one names more things.",
    "attribute_gamma": "This γ is a bonus for each describing word. A higher one adds detail.",
    "stop_threshold": "A paragraph ends once the model is this sure that it is done.",
}


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: list[float]
    start: float  # Where `low` and `high` are drawn.
    end: float

    def __call__(self, value: float) -> float:
        share = (value - self.low) / (self.high - self.low)
        return round(self.start + share * (self.end - self.start), 1)


@dataclass(frozen=True)
class Chart:
    title: str
    x_label: str
    meaning: str  # A sentence or two on how to read it.
    lines: dict[str, list[Point]] = field(default_factory=dict)
    dots: list[Point] = field(default_factory=list)
    bars: list[Point] = field(default_factory=list)  # Their centres, evenly spaced from zero.
    star: Point | None = None
    x_ticks: Sequence[float] = ()  # By default, round numbers.
    whole_x: bool = False

    width, height = 360, 216

    @cached_property
    def x(self) -> Axis:
        values = [x for x, _ in self._points]
        low, high = min(values), max(values)
        margin = self.bar_width / 2 or (high - low) * 0.04 or 0.5
        low, high = low - margin, high + margin
        ticks = list(self.x_ticks)
        if not 0 < len(ticks) <= _MOST_TICKS + 2:
            rounded = _round_numbers(low, high, least_step=self.whole_x)
            ticks = [tick for tick in rounded if low - 1e-9 <= tick <= high + 1e-9]
        return Axis(low, high, ticks, 46, self.width - 10)

    @cached_property
    def y(self) -> Axis:
        values = [y for _, y in self._points]
        if self.bars:
            values.append(0)
        ticks = _round_numbers(min(values), max(values), least_step=bool(self.bars))
        return Axis(ticks[0], ticks[-1], ticks, self.height - 38, 12)

    @property
    def bar_width(self) -> float:
        return 2 * self.bars[0][0] if self.bars else 0

    @property
    def _points(self) -> list[Point]:
        return [*self.dots, *self.bars, *(point for line in self.lines.values() for point in line)]


def _round_numbers(low: float, high: float, least_step: float = 0) -> list[float]:
    """A few multiples of 1, 2 or 5 times a power of ten, which enclose `low` and `high`."""
    if high - low < _LEAST_SPAN:  # A single point, or the BLEU of a model that has learnt nothing.
        high = low + max(abs(low) / 10, 0.1)
    rough = max((high - low) / (_MOST_TICKS - 1), least_step)
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    steps = range(math.floor(low / step), math.ceil(high / step) + 1)
    return [round(number * step, 12) for number in steps]


def cider_histogram(ciders: np.ndarray) -> Chart:
    ticks = _round_numbers(0, float(ciders.max()))
    counts, edges = np.histogram(ciders, (len(ticks) - 1) * _BARS_A_TICK, (0, ticks[-1]))
    bars = list(zip(((edges[:-1] + edges[1:]) / 2).tolist(), counts.tolist(), strict=True))
    meaning = (
        "Each bar counts the images whose caption got that score. A caption near 0 shares hardly "
        "a telling word with its references."
    )
    return Chart("Test images by their own CIDEr", "CIDEr", meaning, bars=bars)


def quality_kept(kept: list[dict[str, float]]) -> Chart:
    surest = [(round(100 * row["share"], 1), row["CIDEr"]) for row in kept]
    lines = {"the most confident": surest, "any": [(surest[0][0], surest[-1][1]), surest[-1]]}
    meaning = (
        "The further the solid line is above the dashed one, the better confidence picks out the "
        "good captions."
    )
    title = "CIDEr by the share of captions kept"
    return Chart(title, "% kept", meaning, lines, x_ticks=range(20, 101, 20))


def training_plots(summary: RunSummary) -> Iterator[tuple[str, str, list[Chart]]]:
    """For each phase that has begun: its name, a sentence on how it went, and its curves."""
    model, phases = summary.config.model, summary.config.training.phases
    for number, phase in enumerate(phases, 1):
        if state := summary.phases.get(phase.name):
            text = _describe_phase(phase, model.trained_parts(phase), state)
            partial = model.partial_scores(phases[:number])
            yield phase.name, text, _curves(state, partial, summary.start.get("score"))


def _describe_phase(phase: Phase, parts: list[str], state: TrainerState) -> str:
    epochs, best = len(state.history), (state.best_epoch or 0) + 1
    how = " on rewarded samples" if phase.is_self_critical else ""
    text = f"Trains the {' and the '.join(parts)}{how}. Epoch {best} of {epochs} was the best"
    if not state.finished:
        return f"{text} so far; the phase has not finished."
    return f"{text}; it then stopped early." if epochs < phase.epochs else f"{text}."


def _curves(state: TrainerState, partial: str | None, before: float | None) -> list[Chart]:
    def by_epoch(name: str) -> list[Point]:
        rows = enumerate(state.history, 1)
        return [(epoch, row[name]) for epoch, row in rows if math.isfinite(row[name])]

    def chart(title: str, names: list[str], meaning: str) -> Chart:
        lines = {name_of(name): by_epoch(name) for name in names}
        return Chart(title, "epoch", meaning, lines, whole_x=True)

    metric, scope = state.metric, f", {partial}" if partial else ""
    meaning = f"This score picks the epoch. {MEANINGS[name_of(metric)]}"
    selected = chart(f"Validation {name_of(metric)}{scope}", [metric], meaning)
    selected = replace(selected, star=by_epoch(metric)[state.best_epoch or 0])
    if before is not None and not partial:
        selected.lines["before training"] = [(0, before), (len(state.history), before)]
    names = [name for name in ("Bleu_4", "Bleu_1", "ROUGE_L") if name != metric]
    meaning = "These also measure the words shared with the references, and should rise too."
    others = chart(f"Other validation scores{scope}", names, meaning)
    if "reward" in state.history[0]:
        meaning = "In this phase the model learns from its own captions, by the score they earn."
        charts = [selected, chart("Mean reward of a sample", ["reward"], meaning), others]
        if all("bad_endings" in row for row in state.history):  # Only English has them.
            meaning = "A model can game its reward by ending on “with a”, so this should stay low."
            charts.append(chart("Share of captions that break off", ["bad_endings"], meaning))
        return charts
    losses = [name for name in state.history[0] if name.endswith("_loss")]
    # Validation comes first, so that it has the same look in every chart.
    losses.sort(key=lambda name: name != "validation_loss")
    meaning = (
        "The loss is how surprised the model is by the next word of a reference, so lower is "
        "better. The validation loss is of all parts of the model together. If it rises while the "
        "training loss falls, the model is memorising."
    )
    return [selected, chart("Loss for each token", losses, meaning), others]


def tuned_settings(search: dict[str, Any]) -> list[str]:
    return [name for name in DecodeConfig.model_fields if name in search["best"]]


def search_plots(search: dict[str, Any], metric: str) -> list[Chart]:
    """For each setting that was varied: every trial, and a line through the best at each value."""
    best = search["best"]

    def chart(name: str, about: str, x_label: str, meaning: str) -> Chart:
        dots = [(row[name], row[metric]) for row in search["all"]]
        star = best[name], best[metric]
        return Chart(f"{name_of(metric)} by {about}", x_label, meaning, dots=dots, star=star)

    charts = []
    for name in tuned_settings(search):
        trials = chart(name, name_of(name), name_of(name), _SETTINGS.get(name, ""))
        tops = dict(sorted(trials.dots))  # The last at each value is the highest.
        if len(tops) > 1:
            charts.append(replace(trials, lines={"best": list(tops.items())}, x_ticks=list(tops)))
    meaning = "This shows what longer or shorter captions would cost in score."
    return [*charts, chart("words", "caption length", "mean words", meaning)]


def at_the_edge(search: dict[str, Any], metric: str, dials: Collection[str]) -> list[str]:
    """The dials whose first or last value beat all others, so that more may be had."""
    best, found = search["best"], []
    for name in tuned_settings(search):
        others = [row for row in search["all"] if row[name] != best[name]]
        one_sided = len({row[name] > best[name] for row in others}) == 1
        if name in dials and one_sided and max(row[metric] for row in others) < best[metric]:
            found.append(name)
    return found
