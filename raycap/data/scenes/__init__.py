"""Generated sketch scenes with captions and boxes: training data that needs no download.

This module lays each scene out, and writes the folder. A scene depends only on the seed and its
number.
"""

import json
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from itertools import permutations
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
from PIL import Image

from raycap.data.scenes.captions import Subject, make_captions, make_paragraphs
from raycap.data.scenes.kinds import (
    CATALOGUE,
    KINDS,
    Catalogue,
    Kind,
    Pair,
    Place,
    check_held_out,
    choose_objects,
)
from raycap.data.scenes.quickdraw import read_catalogues
from raycap.data.scenes.strokes import COLOURS, SIDE, Sketch, draw, extent, freehand
from raycap.errors import RaycapError
from raycap.text.lexicon import plural

_SPLITS = ("train",) * 8 + ("val", "test")
IMAGES, CAPTIONS, UNFINISHED = "images", "captions.jsonl", ".captions.jsonl.partial"
# Marks a folder as generated. A user's own dataset could have the same file names.
_MARKER = ".raycap-scenes"
_IMAGE_NAME = re.compile(r"[0-9]{6,}\.png")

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


def write_scenes(
    out: Path,
    count: int,
    seed: int,
    held_out: Collection[tuple[str, str]] = (),
    advance: Callable[[int], None] | None = None,
    black: bool = False,
    drawings: Path | None = None,
    kinds: Sequence[str] = (),
) -> None:
    """Write `count` scenes to `out`, replacing any earlier scenes there.

    Each test scene has one of the `held_out` (colour, kind) pairs; no other scene has any.
    `advance(1)` is called after each scene. `drawings` is a Quick, Draw! file, and `kinds` are
    the categories to take from it.
    """
    if count < 1:
        raise RaycapError(f"Cannot write {count} scenes to {out}. Give a count of 1 or more.")
    pairs = {(colour, kind) for colour, kind in held_out}
    check_held_out(pairs)
    if kinds and not drawings:
        raise RaycapError("--kinds chooses among the categories of --drawings. Name that file.")
    catalogues = read_catalogues(drawings, kinds) if drawings else dict.fromkeys(_SPLITS, CATALOGUE)
    try:
        _prepare_folder(out)
        with (out / UNFINISHED).open("w", encoding="utf-8", newline="\n") as lines:
            for index in range(count):
                image, record = _scene(seed, index, pairs, catalogues, black)
                image.save(out / record["file_name"], compress_level=3)
                lines.write(json.dumps(record) + "\n")
                if advance:
                    advance(1)
        (out / UNFINISHED).replace(out / CAPTIONS)
    except OSError as error:
        raise RaycapError(
            f"Cannot write scenes to {out}: {error}. Choose a writable folder with free space."
        ) from error


def _scene(
    seed: int, index: int, held_out: Collection[Pair], catalogues: dict[str, Catalogue], black: bool
) -> tuple[Image.Image, dict[str, Any]]:
    rng = Random(f"{seed}/{index}")
    split = _SPLITS[index % len(_SPLITS)]
    page = Image.new("RGB", (SIDE, SIDE), "white")
    subjects = []
    objects = choose_objects(rng, held_out, split == "test", catalogues[split])
    for group in _arrange(objects, catalogues[split], rng):
        colour = None if black else group.colour
        boxes = [draw(page, sketch, colour) for sketch in group.sketches]
        subjects.append(Subject(group.kind, group.spec, colour, group.size, boxes))
    return page, {
        "file_name": f"{IMAGES}/{index:06d}.png",
        "captions": make_captions(subjects, rng),
        "paragraphs": make_paragraphs(subjects, rng),
        "tags": sorted(subject.kind for subject in subjects),
        "split": split,
        "generated": True,
        "objects": [
            {"kind": s.kind, "colour": s.colour or "black", "size": s.size, "box": box}
            for s in subjects
            for box in s.boxes
        ],
    }


def _prepare_folder(out: Path) -> None:
    """Mark `out` as a scenes folder and empty it. Never delete a file that was not generated."""
    if out.exists() and not out.is_dir():
        raise RaycapError(f"{out} is a file, not a folder. Choose a new or empty folder.")
    out.mkdir(parents=True, exist_ok=True)
    marked = (out / _MARKER).is_file()
    for path in sorted([*out.iterdir(), *(out / IMAGES).glob("*")]):
        if not (marked and _is_output(path, out)):
            raise RaycapError(
                f"{out} holds {path.relative_to(out)}, which is not known to be generated. "
                "Choose a new or empty folder, or move your files out of this one."
            )
    (out / _MARKER).write_text("Generated by `raycap scenes`, which may replace this folder.\n")
    # Captions go first, so that an interrupted run never looks complete.
    for file in (out / CAPTIONS, out / UNFINISHED, *(out / IMAGES).glob("*.png")):
        file.unlink(missing_ok=True)
    (out / IMAGES).mkdir(exist_ok=True)


def _is_output(path: Path, out: Path) -> bool:
    if path.is_symlink():
        return False
    if path == out / IMAGES:
        return path.is_dir()
    if path.parent == out:
        return path.is_file() and path.name in (_MARKER, CAPTIONS, UNFINISHED)
    return path.is_file() and _IMAGE_NAME.fullmatch(path.name) is not None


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


def _arrange(objects: list[Pair], catalogue: Catalogue, rng: Random) -> list[Group]:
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
