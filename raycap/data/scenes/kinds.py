"""The kinds of object: how each is drawn, where it belongs, and which ones share a scene.

They are drawn by code, or taken from people's drawings in a Quick, Draw! strokes file.
An outline is about 100 units across, with y downwards, and lists its strokes from back to front.
"""

import gzip
import json
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from pathlib import Path
from random import Random

import numpy as np

from raycap.data.samples import SPLITS
from raycap.data.scenes.strokes import COLOURS, Sketch, Stroke, block, dot, oval, path, puff
from raycap.errors import RaycapError
from raycap.storage import stable_hash

_OUR_NAMES = {"sailboat": "boat", "hot air balloon": "balloon"}
# Of every five drawings, val and test get one each. A tenth would leave them too few.
_SPLIT_CYCLE = (*SPLITS, "train", "train")
_MAX_DRAWINGS = 5000  # Of a kind. Google's files hold over 100,000.


def _house(rng: Random) -> Sketch:
    chimney = [block(68, 8, 80, 38)] if rng.random() < 0.7 else []
    roof = rng.choice(["0,46 50,2! 100,46! 0,46", "0,46 22,16! 78,16! 100,46! 0,46"])
    door = rng.choice(["24,98 24,64! 42,64! 42,98", "24,98 24,72! 27,64 33,61 39,64 42,72! 42,98"])
    window = rng.choice([block(56, 60, 77, 80, "paper"), oval(66, 69, 11, 11, "paper")])
    return [*chimney, block(12, 46, 88, 98), path(roof, "ink"), path(door, "ink"), window]


def _tree(rng: Random) -> Sketch:
    trunk = path("37,100 43,84 43,55! 57,55! 57,84 63,100! 37,100", "ink")
    if rng.random() < 0.3:
        fir = "50,0 72,28! 61,28! 82,54! 68,54! 91,80! 9,80! 32,54! 18,54! 39,28! 28,28! 50,0"
        return [trunk, path(fir, "wash")]
    crown = puff(50, 36, rng.uniform(38, 45), 36, rng.randint(7, 10), 0.16)
    return [trunk, crown, path("50,70 50,52! 37,38"), path("50,52 63,33")]


def _car(rng: Random) -> Sketch:
    cabin = rng.choice(
        ["16,32 27,8 48,1 67,9 78,32", "16,32 27,4! 63,4! 78,32", "4,34 9,3! 62,3! 78,32"]
    )
    body = path("0,56 1,39 10,30! 78,30! 95,36 100,56! 0,56", "wash")
    wheels = [
        part for x in (24, 76) for part in (oval(x, 58, 11, 11, "ink"), oval(x, 58, 7, 7, "paper"))
    ]
    return [path(cabin, "paper"), path("46,4 46,30"), body, dot(89, 42), *wheels]


def _cat(rng: Random) -> Sketch:
    tail = rng.choice(["60,94 82,90 88,72 84,56 93,46", "60,94 84,92 95,78 90,62 80,62"])
    body = path("28,46 17,70 20,98! 60,98! 63,70 52,46", "wash")
    head = path(
        "18,22 17,0! 33,11! 47,11! 63,0! 62,22! 64,36 55,49 40,53 25,49 16,36 18,22", "wash"
    )
    face = [dot(30, 26), dot(50, 26), path("31,39 35,42 40,36! 45,42 49,39")]
    whiskers = [path(p) for p in ("19,35 2,31", "20,42 4,47", "61,35 78,31", "60,42 76,47")]
    return [path(tail), body, path("33,76 34,98"), path("47,76 46,98"), head, *face, *whiskers]


def _dog(rng: Random) -> Sketch:
    tail = rng.choice(["14,44 4,34 3,18", "14,44 6,32 13,20"])
    body = "60,26 54,38! 22,38! 12,44 10,58! 10,84! 24,84! 27,66! 55,66! 57,84! 71,84! 76,36"
    head = path("56,16 64,5 76,4 84,14! 100,18! 98,31 86,38 68,38 58,30 56,16", "wash")
    ear = path("64,5 54,9 48,27 55,33 63,24 64,5", "ink")
    patch = [oval(35, 48, 6, 4, "ink")] if rng.random() < 0.5 else []
    face = [dot(75, 17), oval(99, 19, 2.5, 2.5, "ink")]
    return [path(tail), path(body, "wash"), *patch, head, ear, *face]


def _flower(rng: Random) -> Sketch:
    leaves = [
        path("50,92 57,76 78,69! 70,86 50,92", "wash"),
        path("50,94 42,79 23,74! 31,90 50,94", "wash"),
    ]
    stem = [path("50,50 49,76 50,100"), *leaves[: rng.randint(1, 2)]]
    count = rng.randint(5, 7)
    petal = oval(0, -20, 60 / count, 13)
    petals = [petal.turned(360 * i / count).moved(50, 31) for i in range(count)]
    return [*stem, *petals, oval(50, 31, 9, 9, "paper")]


def _mushroom(rng: Random) -> Sketch:
    stalk = path("38,50 35,72 33,88! 50,93 67,88! 65,72 62,50", "paper")
    cap = path("2,52 9,24 28,6 50,0 72,6 91,24 98,52! 50,57 2,52", "wash")
    spots = [
        oval(x + rng.uniform(-3, 3), y + rng.uniform(-3, 3), 8, 7, "paper")
        for x, y in ((25, 36), (50, 20), (74, 37))
    ]
    return [stalk, cap, *spots]


def _boat(rng: Random) -> Sketch:
    hull = rng.choice(
        ["2,72 98,72! 80,94! 20,94! 2,72", "2,70 98,70! 90,85 76,94! 24,94! 10,85 2,70"]
    )
    sail = rng.choice(["48,6 88,60! 48,60", "48,6 74,28 86,60! 48,60"])
    jib = [path("38,22 38,60! 10,60! 38,22", "paper")] if rng.random() < 0.75 else []
    flag = path("48,-6 33,0! 48,6", "ink")
    return [path(sail, "wash"), *jib, flag, path("48,-6 48,72"), path(hull, "wash")]


def _fish(rng: Random) -> Sketch:
    tail = rng.choice(["28,35 0,14! 8,35! 0,56! 28,35", "28,35 3,14! 0,35 3,56! 28,35"])
    fins = [path("42,16 44,0! 58,2 70,12", "ink"), path("50,56 48,68! 64,58", "ink")]
    body = path("22,35 40,15 64,9 86,18 100,36! 86,53 64,60 40,54 22,35", "wash")
    stripes = [path("69,13 64,35 69,57"), path("50,24 46,35 50,46")][: rng.randint(1, 2)]
    return [path(tail, "wash"), *fins, body, *stripes, dot(82, 31)]


def _sun(rng: Random) -> Sketch:
    count = rng.randint(9, 12)
    ray = rng.choice([path("0,-37 0,-50"), path("-4,-35 0,-50! 4,-35! -4,-35", "ink")])
    face = [dot(-10, -7), dot(10, -7), path("-12,7 -6,13 6,13 12,7")] if rng.random() < 0.8 else []
    return [*(ray.turned(360 * i / count) for i in range(count)), oval(0, 0, 28, 28), *face]


def _cloud(rng: Random) -> Sketch:
    if rng.random() < 0.4:
        return [puff(50, 32, 50, rng.uniform(29, 34), rng.randint(7, 9), 0.2)]
    left = "16,60 4,55 0,43 6,32 19,29! 22,13 35,2 51,3 62,17!"
    return [path(f"{left} 74,14 83,21 84,32! 96,37 99,50 92,58 84,60! 16,60", "wash")]


def _bird(rng: Random) -> Sketch:
    body = "0,30 24,42 56,36! 62,22 74,17 85,24 86,40 76,60 54,70 30,65 14,54! 0,48! 8,42! 0,30"
    wing = rng.choice(
        [
            "56,48 50,20 24,0! 24,14 29,21! 23,24! 29,39 40,52",
            "58,46 53,20 40,-2! 30,14 29,34 38,51",
        ]
    )
    beak = path("85,26 101,33! 86,38", "ink")
    legs = [path("46,69 41,80"), path("58,69 54,80")]
    return [*legs, beak, path(body, "wash"), path(wing, "wash"), dot(74, 31)]


def _butterfly(rng: Random) -> Sketch:
    upper = rng.choice(
        ["2,40 16,14 38,4 49,16 43,38 24,49 2,48", "2,40 20,14 49,4! 46,34 26,48 2,48"]
    )
    half = [
        path("2,48 26,48 39,63 33,80 15,77 2,56", "wash"),
        path(upper, "wash"),
        oval(29, 28, 6, 6, "paper"),
        path("0,26 4,10 11,0"),
    ]
    return [*half, *(stroke.mirrored() for stroke in half), oval(0, 48, 3, 25, "ink")]


def _balloon(rng: Random) -> Sketch:
    string = rng.choice(["0,68 -5,79 4,89 -2,100", "0,68 2,80 10,88 8,100"])
    skin = path("0,63 -18,52 -28,30 -20,8 0,0 20,8 28,30 18,52 0,63", "wash")
    return [path(string), path("0,62 5,70! -5,70! 0,62", "ink"), skin, path("-16,28 -13,17 -5,12")]


def _kite(rng: Random) -> Sketch:
    bow = path("-6,-6 6,6! 6,-6! -6,6! -6,-6", "ink")
    bows = [bow.turned(60).moved(-9, 86), bow.turned(10).moved(-32, 91)][: rng.randint(1, 2)]
    frame = path("0,0 29,26! 0,70! -29,26! 0,0", "wash")
    panes = [path("0,0 29,26! 0,26! 0,0", "paper"), path("0,70 -29,26! 0,26! 0,70", "paper")]
    parts = [path("0,70 -9,86 -24,92 -44,87"), *bows, frame, *panes[: rng.randint(1, 2)]]
    return [part.turned(18) for part in (*parts, path("-29,26 0,26! 0,70"))]


def _airplane(rng: Random) -> Sketch:
    body = path("0,8 11,8! 23,25! 76,25! 92,30 100,41 92,49 76,51! 28,51! 9,43 0,8", "wash")
    wings = [path("44,25 35,2! 46,2! 66,25", "wash"), path("43,45 29,74! 42,74! 67,45", "wash")]
    windows = [dot(x, 35) for x in range(rng.choice((32, 44)), 72, 12)]
    return [wings[0], body, wings[1], *windows, path("82,28 82,38! 98,38")]


@dataclass(frozen=True)
class Place:
    phrase: str
    band: tuple[float, float]  # Where a group's top may be, as a share of the height left free.
    depth: int  # A group of less depth is drawn higher up.


SKY = Place("in the sky", (0.0, 0.3), depth=0)
GROUND = Place("on the ground", (0.8, 1.0), depth=1)
SURFACE = Place("on the water", (0.5, 0.9), depth=1)
WATER = Place("in the water", (0.75, 1.0), depth=2)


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
    "airplane": Kind(_airplane, SKY, "flying", tilt=14),
    "balloon": Kind(_balloon, SKY, "floating", tilt=14),
    "bird": Kind(_bird, SKY, "flying", tilt=12),
    "boat": Kind(_boat, SURFACE, "sailing", tilt=7),
    "butterfly": Kind(_butterfly, SKY, "flying", tilt=22),
    "car": Kind(_car, GROUND, "parked"),
    "cat": Kind(_cat, GROUND, "sitting"),
    "cloud": Kind(_cloud, SKY, "floating"),
    "dog": Kind(_dog, GROUND, "standing"),
    "fish": Kind(_fish, WATER, "swimming", tilt=14),
    "flower": Kind(_flower, GROUND, "growing", tilt=8),
    "house": Kind(_house, GROUND, tilt=2),
    "kite": Kind(_kite, SKY, "flying", tilt=10),
    "mushroom": Kind(_mushroom, GROUND, "growing", tilt=8),
    "sun": Kind(_sun, SKY, "shining", tilt=14, max_count=1),
    "tree": Kind(_tree, GROUND, "growing"),
}
KINDS = tuple(CATALOGUE)
_SEA = {SURFACE, WATER}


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
    if kind in taken or (GROUND in used | {place} and _SEA & (used | {place})):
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


def read_catalogues(file: Path, kinds: Sequence[str] = ()) -> dict[str, Catalogue]:
    """A catalogue for each split, with no drawing in two of them.

    Without `kinds`: those that raycap also draws, or if there are none, the file's first 16.
    """
    wanted = [_name(kind) for kind in kinds]
    found = _read(file, wanted or list(CATALOGUE))
    if not (found or wanted):
        categories = dict.fromkeys(name for name, _, _ in _rows(file))
        found = _read(file, list(categories)[: len(CATALOGUE)])
    for name in wanted or found:
        if (count := len(found.get(name, ()))) < len(SPLITS):
            raise RaycapError(
                f"{file}: has {count} usable drawings of '{name}', and each of the three splits "
                "needs one of its own. Choose other --kinds."
            )
    if not found:
        raise RaycapError(f"{file}: holds no usable drawing.")
    return {
        split: {name: _kind(name, found[name], split) for name in sorted(found)} for split in SPLITS
    }


def _kind(name: str, drawings: dict[int, Sketch], split: str) -> Kind:
    assigned = zip(sorted(drawings), cycle(_SPLIT_CYCLE))
    sketches = [drawings[key] for key, its_split in assigned if its_split == split]

    def pick(rng: Random) -> Sketch:
        return rng.choice(sketches)

    return replace(CATALOGUE[name], outline=pick) if name in CATALOGUE else Kind(pick, GROUND)


def _read(file: Path, names: list[str]) -> dict[str, dict[int, Sketch]]:
    """Each category's drawings, keyed by a hash of their strokes so that duplicates count once."""
    found: dict[str, dict[int, Sketch]] = {}
    for name, strokes, place in _rows(file):
        is_wanted = name in names and len(found.get(name, ())) < _MAX_DRAWINGS
        if is_wanted and (sketch := _sketch(strokes, place)):
            found.setdefault(name, {})[stable_hash(json.dumps(strokes))] = sketch
    return found


def _rows(file: Path) -> Iterator[tuple[str, list, str]]:
    """The category, strokes and place of each drawing that the game recognised."""
    for number, line in enumerate(_lines(file), 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
            name = _name(row["word"] if "word" in row else row["category"])
            strokes = row["drawing"] if "drawing" in row else row["strokes"]
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise RaycapError(
                f"{file}:{number}: not a Quick, Draw! drawing. Each line needs a JSON object with "
                "`word` and `drawing`, or `category` and `strokes`."
            ) from error
        if row.get("recognized", True):
            yield name, strokes, f"{file}:{number}"


def _lines(file: Path) -> Iterator[bytes]:
    try:
        with file.open("rb") as raw:
            yield from gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
    except (OSError, EOFError, zlib.error) as error:
        raise RaycapError(f"{file}: cannot be read: {error}") from error


def _sketch(strokes: list, place: str) -> Sketch | None:
    """Scaled to the 100 units of raycap's own shapes. None for a mere dot."""
    try:
        lines = [np.column_stack([stroke[0], stroke[1]]).astype(float) for stroke in strokes]
    except (ValueError, TypeError, LookupError) as error:
        raise RaycapError(f"{place}: a stroke is not a list of xs and a list of ys.") from error
    lines = [line for line in lines if line.shape[1:] == (2,) and len(line)]
    size = np.ptp(np.vstack(lines), axis=0).max() if lines else 0
    return [Stroke(line * 100 / size) for line in lines] if 0 < size < np.inf else None


def _name(category: str) -> str:
    name = " ".join(category.lower().split()).removeprefix("the ")
    return _OUR_NAMES.get(name, name)
