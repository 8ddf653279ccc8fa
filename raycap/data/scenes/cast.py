"""Choose the kinds in a scene and their colours, honouring held-out pairs."""

from collections.abc import Collection
from random import Random

from raycap.data.scenes.kinds import KINDS, Catalogue, Place
from raycap.data.scenes.pen import COLOURS
from raycap.errors import RaycapError

Pair = tuple[str, str]  # colour, kind

_SEA = {Place.SURFACE, Place.WATER}


def choose_cast(
    rng: Random, held_out: Collection[Pair], test: bool, catalogue: Catalogue
) -> list[Pair]:
    """One to three different kinds, each with a colour. Only a test scene has held-out pairs."""
    cast = [rng.choice(sorted(held_out))] if test and held_out else []
    wanted = rng.choices((1, 2, 3), weights=(2, 5, 3))[0]
    while len(cast) < wanted:
        taken = [kind for _, kind in cast]
        weights = [_weight(kind, taken, catalogue) for kind in catalogue]
        if not any(weights):
            break
        kind = rng.choices(list(catalogue), weights)[0]
        cast.append((rng.choice([c for c in COLOURS if (c, kind) not in held_out]), kind))
    return cast


def _weight(kind: str, taken: list[str], catalogue: Catalogue) -> float:
    place = catalogue[kind].place
    used = {catalogue[other].place for other in taken}
    if kind in taken or (Place.GROUND in used | {place} and _SEA & (used | {place})):
        return 0
    # An empty part of the page has more room. Sea things get fewer chances, so they weigh more.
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
