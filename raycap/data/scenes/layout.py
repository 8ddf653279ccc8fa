"""Give each kind in a scene a size, a count and a spot on the page."""

from dataclasses import dataclass, replace
from itertools import permutations
from random import Random

import numpy as np

from raycap.data.scenes.kinds import Catalogue, Kind, Pair, Place
from raycap.data.scenes.pen import SIDE
from raycap.data.scenes.strokes import Sketch, extent, freehand

# The longer side in pixels. The ranges are far apart so that the size word is never in doubt.
_LENGTHS = {"small": (60, 68), "big": (106, 116)}
# Where a group's top may be, as a share of the height that the group leaves free.
_BANDS = {
    Place.SKY: (0.0, 0.3),
    Place.GROUND: (0.8, 1.0),
    Place.SURFACE: (0.5, 0.9),
    Place.WATER: (0.75, 1.0),
}
_DEPTHS = {Place.SKY: 0, Place.GROUND: 1, Place.SURFACE: 1, Place.WATER: 2}
_MARGIN = 7
_GAP = 9  # Wider than the pen, so that no two boxes touch.
_TRIES = 60


@dataclass(frozen=True)
class Group:
    """All the objects of one kind in a scene. They share a colour and a size."""

    kind: str
    spec: Kind
    colour: str
    size: str
    sketches: list[Sketch]


@dataclass(frozen=True)
class _Spot:
    x: float
    y: float
    width: float
    height: float
    depth: int


def arrange(objects: list[Pair], catalogue: Catalogue, rng: Random) -> list[Group]:
    """Return the groups with their sketches in page pixels, none overlapping another."""
    groups = [_sketch_group(colour, name, catalogue[name], rng) for colour, name in objects]
    while True:
        rows = [_row(group, rng) for group in groups]
        if spots := _find_spots(rows, rng):
            return [
                replace(row, sketches=[[s.moved(at.x, at.y) for s in one] for one in row.sketches])
                for row, at in zip(rows, spots, strict=True)
            ]
        # This ends: at worst three single small objects remain, and those always fit.
        crowded = rng.randrange(len(groups))
        if fewer := groups[crowded].sketches[:-1]:
            groups[crowded] = replace(groups[crowded], sketches=fewer)
        else:
            groups[crowded] = replace(groups[crowded], size="small")


def _sketch_group(colour: str, name: str, kind: Kind, rng: Random) -> Group:
    size = rng.choice(list(_LENGTHS))
    counts = (1, 1, 2) if size == "big" else (1, 1, 2, 2, 3, 3)
    count = min(rng.choice(counts), kind.max_count)
    sketches = [freehand(kind.outline(rng), kind.tilt, rng) for _ in range(count)]
    return Group(name, kind, colour, size, sketches)


def _row(group: Group, rng: Random) -> Group:
    """Scale a group's sketches and set them side by side, starting from the origin."""
    lengths = [rng.uniform(*_LENGTHS[group.size]) for _ in group.sketches]
    sizes = np.array([extent(s) * n for s, n in zip(group.sketches, lengths, strict=True)])
    stagger = 3 if group.spec.place is Place.GROUND else 18
    tops = np.array([-height - rng.uniform(0, stagger) for height in sizes[:, 1]])
    lefts = np.cumsum([0, *(sizes[:-1, 0] + _GAP)])
    placed = zip(group.sketches, lefts, tops - tops.min(), lengths, strict=True)
    return replace(group, sketches=[[s.moved(x, y, n) for s in one] for one, x, y, n in placed])


def _find_spots(rows: list[Group], rng: Random) -> list[_Spot] | None:
    sizes = [np.max([extent(sketch) for sketch in row.sketches], axis=0).tolist() for row in rows]
    places = [row.spec.place for row in rows]
    for _ in range(_TRIES):
        spots = [_spot(w, h, place, rng) for (w, h), place in zip(sizes, places, strict=True)]
        if not any(_collide(a, b) for a, b in permutations(spots, 2)):
            return spots
    return None


def _spot(width: float, height: float, place: Place, rng: Random) -> _Spot:
    room = SIDE - 2 * _MARGIN
    x = _MARGIN + rng.random() * (room - width)
    y = _MARGIN + rng.uniform(*_BANDS[place]) * (room - height)
    return _Spot(x, y, width, height, _DEPTHS[place])


def _collide(a: _Spot, b: _Spot) -> bool:
    """Whether the two overlap, or the one that belongs higher reaches below the other's middle."""
    across = a.x < b.x + b.width + _GAP and b.x < a.x + a.width + _GAP
    down = a.y < b.y + b.height + _GAP and b.y < a.y + a.height + _GAP
    return (across and down) or (a.depth < b.depth and a.y + a.height > b.y + b.height / 2)
