"""Drawings as polylines: how they are made, bent, and turned into anti-aliased pixels."""

from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise
from math import ceil, dist, radians, tau
from random import Random
from typing import Literal

import numpy as np
from PIL import Image, ImageChops, ImageDraw

Fill = Literal["wash", "ink", "paper"] | None

_STEP = 7  # Greatest gap between points, of 100: a line needs inner points to wobble.

Box = tuple[int, int, int, int]

SIDE = 256

# Line and fill colours. The fill keeps the colour visible when a resize thins the lines.
_PALETTE = {
    "red": ("#cf1322", "#f7665f"),
    "orange": ("#ec6c00", "#ffab4d"),
    "yellow": ("#d1b000", "#fff04d"),
    "green": ("#188a35", "#7fd984"),
    "blue": ("#1559d1", "#7db8ff"),
    "purple": ("#7d26b8", "#c791ee"),
    "black": ("#111111", "#6e6e6e"),
}
COLOURS = tuple(_PALETTE)

_ZOOM = 3  # Pillow does not anti-alias lines, so draw large and shrink.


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


def draw(page: Image.Image, sketch: Sketch, colour: str | None) -> Box:
    """Draw a sketch, given in pixels, on an empty part of the page. Return the box of its ink.

    Without a colour it is black lines, with no fill.
    """
    points = np.vstack([stroke.points for stroke in sketch])
    width = 2.0 + np.ptp(points, axis=0).max() / 60
    x, y = (int(v) for v in np.floor(points.min(axis=0) - width))
    w, h = (int(v) for v in np.ceil(points.max(axis=0) + width) - (x, y))
    tile = Image.new("RGB", (w * _ZOOM, h * _ZOOM), "white")
    zoomed = [stroke.moved(-x * _ZOOM, -y * _ZOOM, _ZOOM) for stroke in sketch]
    _trace(ImageDraw.Draw(tile), zoomed, colour, round(width * _ZOOM))
    tile = tile.reduce(_ZOOM)
    ink = ImageChops.invert(tile).getbbox()
    assert ink is not None
    box = (x + ink[0], y + ink[1], x + ink[2], y + ink[3])
    page.paste(tile.crop(ink), box)
    return box


def _trace(pen: ImageDraw.ImageDraw, sketch: Sketch, colour: str | None, width: int) -> None:
    ink, wash = _PALETTE[colour] if colour else ("black", "white")
    fills = {"ink": ink, "wash": wash, "paper": "white"}
    radius = (width - 1) / 2
    for stroke in sketch:
        points = stroke.points.round().tolist()
        if stroke.fill:
            pen.polygon(points, fill=fills[stroke.fill])
        pen.line(points, fill=ink, width=width)
        # Round joints and ends; Pillow's own joints are slower and leave the ends square.
        for x, y in points:
            pen.ellipse((x - radius, y - radius, x + radius, y + radius), fill=ink)
