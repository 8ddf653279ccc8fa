"""The kinds of object: how each is drawn, where it belongs, and which ones share a scene."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from enum import Enum, auto
from random import Random

from raycap.data.scenes import shapes
from raycap.data.scenes.pen import COLOURS
from raycap.data.scenes.strokes import Sketch
from raycap.errors import RaycapError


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
    max_count: int = 3  # in one scene


Catalogue = dict[str, Kind]
Pair = tuple[str, str]  # colour, kind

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
    "sun": Kind(shapes.sun, Place.SKY, "shining", tilt=14, max_count=1),
    "tree": Kind(shapes.tree, Place.GROUND, "growing"),
}
KINDS = tuple(CATALOGUE)
_SEA = {Place.SURFACE, Place.WATER}


def choose_objects(
    rng: Random, held_out: Collection[Pair], test: bool, catalogue: Catalogue
) -> list[Pair]:
    """One to three different kinds, each with a colour. Only a test scene has held-out pairs."""
    objects = [rng.choice(sorted(held_out))] if test and held_out else []
    wanted = rng.choices((1, 2, 3), weights=(2, 5, 3))[0]
    while len(objects) < wanted:
        taken = [kind for _, kind in objects]
        weights = [_weight(kind, taken, catalogue) for kind in catalogue]
        if not any(weights):
            break
        kind = rng.choices(list(catalogue), weights)[0]
        objects.append((rng.choice([c for c in COLOURS if (c, kind) not in held_out]), kind))
    return objects


def _weight(kind: str, taken: list[str], catalogue: Catalogue) -> float:
    place = catalogue[kind].place
    used = {catalogue[other].place for other in taken}
    if kind in taken or (Place.GROUND in used | {place} and _SEA & (used | {place})):
        return 0
    # Prefer an empty part of the page. Sea kinds are eligible less often, so they weigh more.
    return (1 if place in used else 3) * (1.4 if place in _SEA else 1)


def check_held_out(held_out: Collection[Pair]) -> None:
    """Refuse unknown pairs, and sets that would take a whole colour or kind out of training."""
    for colour, kind in sorted(held_out):
        if colour not in COLOURS or kind not in KINDS:
            raise RaycapError(
                f"Cannot hold out '{colour} {kind}': it is never drawn. "
                f"Give a colour ({', '.join(COLOURS)}) and then a kind ({', '.join(KINDS)})."
            )
    left = {word for c in COLOURS for k in KINDS if (c, k) not in held_out for word in (c, k)}
    for word in (*COLOURS, *KINDS):
        if word not in left:
            raise RaycapError(
                f"Every pair with '{word}' is held out, so training would never see it. "
                "Leave at least one of them in."
            )
