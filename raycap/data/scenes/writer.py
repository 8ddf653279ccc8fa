"""Compose scenes and write them as a folder of images with captions."""

import json
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from random import Random
from typing import Any

from PIL import Image

from raycap.data.scenes import folder
from raycap.data.scenes.captions import Subject, describe
from raycap.data.scenes.cast import Pair, check_held_out, choose_cast
from raycap.data.scenes.kinds import CATALOGUE, Catalogue
from raycap.data.scenes.layout import arrange
from raycap.data.scenes.paragraphs import narrate
from raycap.data.scenes.pen import blank_page, draw
from raycap.data.scenes.quickdraw import read_catalogues
from raycap.errors import RaycapError

_SPLITS = ("train",) * 8 + ("val", "test")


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
        folder.claim(out)
        with (out / folder.UNFINISHED).open("w", encoding="utf-8", newline="\n") as lines:
            for index in range(count):
                image, record = _scene(seed, index, pairs, catalogues, black)
                image.save(out / record["file_name"], compress_level=3)
                lines.write(json.dumps(record) + "\n")
                if advance:
                    advance(1)
        (out / folder.UNFINISHED).replace(out / folder.CAPTIONS)
    except OSError as error:
        raise RaycapError(
            f"Cannot write scenes to {out}: {error}. Choose a writable folder with free space."
        ) from error


def _scene(
    seed: int, index: int, held_out: Collection[Pair], catalogues: dict[str, Catalogue], black: bool
) -> tuple[Image.Image, dict[str, Any]]:
    rng = Random(f"{seed}/{index}")
    split = _SPLITS[index % len(_SPLITS)]
    page = blank_page()
    subjects = []
    cast = choose_cast(rng, held_out, split == "test", catalogues[split])
    for group in arrange(cast, catalogues[split], rng):
        colour = None if black else group.colour
        boxes = [draw(page, sketch, colour) for sketch in group.sketches]
        subjects.append(Subject(group.kind, group.habits, colour, group.size, boxes))
    return page, {
        "file_name": folder.image_name(index),
        "captions": describe(subjects, rng),
        "paragraphs": narrate(subjects, rng),
        "tags": sorted(subject.kind for subject in subjects),
        "split": split,
        "generated": True,
        "objects": [
            {"kind": s.kind, "colour": s.colour or "black", "size": s.size, "box": box}
            for s in subjects
            for box in s.boxes
        ],
    }
