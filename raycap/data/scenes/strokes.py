"""Polylines, the one representation of a drawing, and ways to make and bend them."""

from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise
from math import ceil, dist, radians, tau
from random import Random
from typing import Literal

import numpy as np

Fill = Literal["wash", "ink", "paper"] | None

_STEP = 7  # Greatest gap between points, of 100: a line needs inner points to wobble.


@dataclass(frozen=True)
class Stroke:
    """One movement of the pen. A filled stroke hides the strokes before it."""

    points: np.ndarray  # (n, 2), y downwards
    fill: Fill = None

    def moved(self, x: float, y: float, scale: float = 1.0) -> "Stroke":
        return replace(self, points=self.points * scale + (x, y))

    def turned(self, degrees: float) -> "Stroke":
        cos, sin = np.cos(radians(degrees)), np.sin(radians(degrees))
        return replace(self, points=self.points @ np.array([[cos, sin], [-sin, cos]]))

    def mirrored(self) -> "Stroke":
        return replace(self, points=self.points * (-1, 1))


Sketch = list[Stroke]


@cache
def path(text: str, fill: Fill = None) -> Stroke:
    """A smooth curve through "x,y x,y ...", with a corner at each point that ends in "!"."""
    words = text.split()
    knots = np.array([word.rstrip("!").split(",") for word in words], dtype=float)
    corners = [i for i, word in enumerate(words[1:-1], 1) if word.endswith("!")]
    runs = [_spline(knots[a : b + 1]) for a, b in pairwise([0, *corners, len(words) - 1])]
    return Stroke(np.vstack([*runs, knots[-1:]]), fill)


def _spline(knots: np.ndarray) -> np.ndarray:
    """Cubic Hermite samples through the knots, without the last knot."""
    slopes = np.gradient(knots, axis=0)
    pieces = []
    for (p, m), (q, n) in pairwise(zip(knots, slopes, strict=True)):
        t = np.linspace(0, 1, max(2, ceil(dist(p, q) / _STEP)), endpoint=False)[:, None]
        pieces.append(p + t * m + t**2 * (3 * (q - p) - 2 * m - n) + t**3 * (2 * (p - q) + m + n))
    return np.vstack(pieces)


def oval(x: float, y: float, rx: float, ry: float, fill: Fill = "wash") -> Stroke:
    angles = np.linspace(0, tau, 10 + round((rx + ry) / 3))
    return Stroke(np.column_stack([x + rx * np.cos(angles), y + ry * np.sin(angles)]), fill)


def dot(x: float, y: float) -> Stroke:
    return Stroke(np.array([[x, y - 0.7], [x, y + 0.7]]))


def block(x0: int, y0: int, x1: int, y1: int, fill: Fill = "wash") -> Stroke:
    return path(f"{x0},{y0} {x1},{y0}! {x1},{y1}! {x0},{y1}! {x0},{y0}", fill)


def puff(x: float, y: float, rx: float, ry: float, lobes: int, depth: float) -> Stroke:
    """An oval with a scalloped edge."""
    angles = np.linspace(0, tau, 7 * lobes + 1)
    reach = 1 - depth + depth * np.abs(np.sin(angles * lobes / 2)) ** 0.7
    points = np.column_stack([rx * np.sin(angles), ry * np.cos(angles)]) * reach[:, None]
    return Stroke(points, "wash").moved(x, y)


def extent(sketch: Sketch) -> np.ndarray:
    """Width and height of a sketch whose top left corner is the origin."""
    return np.vstack([stroke.points for stroke in sketch]).max(axis=0)


def freehand(sketch: Sketch, tilt: float, rng: Random) -> Sketch:
    """Bend, stretch, tilt and perhaps mirror a sketch, and scale its longer side to [0, 1]."""
    points = np.vstack([stroke.points for stroke in sketch])
    # The wobble depends on position alone, so strokes that met still meet.
    for wavelength, height in ((90, 1.8), (32, 0.6)):
        phase = (rng.uniform(0, tau), rng.uniform(0, tau))
        points = points + height * np.sin(points[:, ::-1] * tau / wavelength + phase)
    points = points * (rng.choice((-1, 1)) * rng.uniform(0.9, 1.1), 1)
    points = Stroke(points).turned(rng.uniform(-tilt, tilt)).points
    points = (points - points.min(axis=0)) / np.ptp(points, axis=0).max()
    parts = np.split(points, np.cumsum([len(stroke.points) for stroke in sketch])[:-1])
    return [Stroke(part, stroke.fill) for part, stroke in zip(parts, sketch, strict=True)]
