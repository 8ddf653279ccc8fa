"""Turn strokes into anti-aliased pixels."""

import numpy as np
from PIL import Image, ImageChops, ImageDraw

from raycap.data.scenes.strokes import Sketch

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
