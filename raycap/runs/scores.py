"""`scores.json`, and beside it each image's counts, from which `compare` resamples."""

import numpy as np

from raycap.data.samples import Entry
from raycap.metrics.coco_eval import Counts
from raycap.migrations import read_stored, write_stored
from raycap.runs.folder import RunFolder
from raycap.storage import fingerprint

SECTIONS = ("test", "spice", "without_a", "captions", "tags")


def write_counts(run: RunFolder, entries: list[Entry], counts: Counts) -> None:
    images = [
        {"image_id": entry.image_id, "references": _references(entry)}
        | {name: rows[number].tolist() for name, rows in counts.items()}
        for number, entry in enumerate(entries)
    ]
    write_stored(run.image_scores, {"images": images}, indent=None)


def image_name(entry: Entry) -> str:
    """A test image's name, as `read_counts` gives it."""
    return f"{entry.image_id} {_references(entry)}"


def _references(entry: Entry) -> str:
    return fingerprint(sorted(entry.captions))


def read_counts(run: RunFolder) -> tuple[list[str], Counts]:
    """A name for each image with its references, and the counts."""
    images = read_stored(run.image_scores)["images"]
    names = [f"{image.pop('image_id')} {image.pop('references')}" for image in images]
    return names, {name: np.array([image[name] for image in images]) for name in images[0]}
