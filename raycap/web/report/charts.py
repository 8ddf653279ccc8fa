"""The geometry of a small SVG chart. The template draws it; the page's CSS colours it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

Point = tuple[float, float]
_MOST_TICKS = 6
_LEAST_SPAN = 1e-4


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
            rounded = round_numbers(low, high, least_step=self.whole_x)
            ticks = [tick for tick in rounded if low - 1e-9 <= tick <= high + 1e-9]
        return Axis(low, high, ticks, 46, self.width - 10)

    @cached_property
    def y(self) -> Axis:
        values = [y for _, y in self._points] + [0] * bool(self.bars)
        ticks = round_numbers(min(values), max(values), least_step=bool(self.bars))
        return Axis(ticks[0], ticks[-1], ticks, self.height - 38, 12)

    @property
    def bar_width(self) -> float:
        return 2 * self.bars[0][0] if self.bars else 0

    @property
    def _points(self) -> list[Point]:
        return [*self.dots, *self.bars, *(point for line in self.lines.values() for point in line)]


def round_numbers(low: float, high: float, least_step: float = 0) -> list[float]:
    """A few multiples of 1, 2 or 5 times a power of ten, which enclose `low` and `high`."""
    if high - low < _LEAST_SPAN:  # A single point, or the BLEU of a model that has learnt nothing.
        high = low + max(abs(low) / 10, 0.1)
    rough = max((high - low) / (_MOST_TICKS - 1), least_step)
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    steps = range(math.floor(low / step), math.ceil(high / step) + 1)
    return [round(number * step, 12) for number in steps]
