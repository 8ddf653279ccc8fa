"""Compose scenes and write them as a folder of images with captions."""

import json
from collections.abc import Callable, Collection
from pathlib import Path
from random import Random
from typing import Any

from PIL import Image

from raycap.data.scenes import folder
from raycap.data.scenes.captions import Subject, describe
from raycap.data.scenes.cast import Pair, check_held_out, choose_cast
from raycap.data.scenes.layout import arrange
from raycap.data.scenes.pen import blank_page, draw
from raycap.errors import RaycapError

_SPLITS = ("train",) * 8 + ("val", "test")


def write_scenes(
    out: Path,
    count: int,
    seed: int,
    held_out: Collection[tuple[str, str]] = (),
    advance: Callable[[int], None] | None = None,
) -> None:
    """Write `count` scenes to `out`, replacing any earlier scenes there.

    Each test scene has one of the `held_out` (colour, kind) pairs; no other scene has any.
    `advance(1)` is called after each scene.
    """
    if count < 1:
        raise RaycapError(f"Cannot write {count} scenes to {out}. Give a count of 1 or more.")
    pairs = {(colour, kind) for colour, kind in held_out}
    check_held_out(pairs)
    try:
        folder.claim(out)
        with (out / folder.UNFINISHED).open("w", encoding="utf-8", newline="\n") as lines:
            for index in range(count):
                image, record = _scene(seed, index, pairs)
                image.save(out / record["file_name"], compress_level=3)
                lines.write(json.dumps(record) + "\n")
                if advance:
                    advance(1)
        (out / folder.UNFINISHED).replace(out / folder.CAPTIONS)
    except OSError as error:
        raise RaycapError(
            f"Cannot write scenes to {out}: {error}. Choose a writable folder with free space."
        ) from error


def _scene(seed: int, index: int, held_out: Collection[Pair]) -> tuple[Image.Image, dict[str, Any]]:
    rng = Random(f"{seed}/{index}")
    split = _SPLITS[index % len(_SPLITS)]
    page = blank_page()
    subjects = []
    for group in arrange(choose_cast(rng, held_out, test=split == "test"), rng):
        boxes = [draw(page, sketch, group.colour) for sketch in group.sketches]
        subjects.append(Subject(group.kind, group.colour, group.size, boxes))
    return page, {
        "file_name": folder.image_name(index),
        "captions": describe(subjects, rng),
        "split": split,
        "generated": True,
        "objects": [
            {"kind": s.kind, "colour": s.colour, "size": s.size, "box": box}
            for s in subjects
            for box in s.boxes
        ],
    }
