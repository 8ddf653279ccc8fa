"""The kinds of object: how each is drawn, where it belongs and what it can be said to do."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from random import Random

from raycap.data.scenes import shapes
from raycap.data.scenes.strokes import Sketch


class Place(Enum):
    SKY = auto()
    GROUND = auto()
    SURFACE = auto()
    WATER = auto()


@dataclass(frozen=True)
class Kind:
    outline: Callable[[Random], Sketch]
    place: Place
    verb: str | None = None
    tilt: float = 4  # degrees either way
    most: int = 3  # in one scene


Catalogue = dict[str, Kind]

CATALOGUE = {
    "airplane": Kind(shapes.airplane, Place.SKY, "flying", tilt=14),
    "balloon": Kind(shapes.balloon, Place.SKY, "floating", tilt=14),
    "bird": Kind(shapes.bird, Place.SKY, "flying", tilt=12),
    "boat": Kind(shapes.boat, Place.SURFACE, "sailing", tilt=7),
    "butterfly": Kind(shapes.butterfly, Place.SKY, "flying", tilt=22),
    "car": Kind(shapes.car, Place.GROUND, "parked"),
    "cat": Kind(shapes.cat, Place.GROUND, "sitting"),
    "cloud": Kind(shapes.cloud, Place.SKY, "floating"),
    "dog": Kind(shapes.dog, Place.GROUND, "standing"),
    "fish": Kind(shapes.fish, Place.WATER, "swimming", tilt=14),
    "flower": Kind(shapes.flower, Place.GROUND, "growing", tilt=8),
    "house": Kind(shapes.house, Place.GROUND, tilt=2),
    "kite": Kind(shapes.kite, Place.SKY, "flying", tilt=10),
    "mushroom": Kind(shapes.mushroom, Place.GROUND, "growing", tilt=8),
    "sun": Kind(shapes.sun, Place.SKY, "shining", tilt=14, most=1),
    "tree": Kind(shapes.tree, Place.GROUND, "growing"),
}
KINDS = tuple(CATALOGUE)
