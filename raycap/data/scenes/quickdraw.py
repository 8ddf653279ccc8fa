"""People's drawings from a Quick, Draw! strokes file, as the kinds of object for scenes."""

import gzip
import json
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import cycle
from operator import methodcaller
from pathlib import Path

import numpy as np

from raycap.data.samples import SPLITS
from raycap.data.scenes.kinds import CATALOGUE, Catalogue, Kind, Place
from raycap.data.scenes.strokes import Sketch, Stroke
from raycap.errors import RaycapError
from raycap.storage import stable_hash

_OUR_NAMES = {"sailboat": "boat", "hot air balloon": "balloon"}
# Of every five drawings, val and test get one each. A tenth would leave them too few.
_SPLIT_CYCLE = (*SPLITS, "train", "train")
_MAX_DRAWINGS = 5000  # Of a kind. Google's files hold over 100,000.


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
    pick = methodcaller(
        "choice", [drawings[key] for key, its_split in assigned if its_split == split]
    )
    return replace(CATALOGUE[name], outline=pick) if name in CATALOGUE else Kind(pick, Place.GROUND)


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
