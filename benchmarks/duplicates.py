"""How well the audit tells copies of images from other images. It needs no model.

    python benchmarks/duplicates.py FOLDER

The folder's images take turns at two splits, so any pair among them is an alarm to look at. A third
split has copies of the first 200, at half the size and JPEG quality 50.
"""

import io
import tempfile
from pathlib import Path

import typer
from PIL import Image

from raycap.data.duplicates import DuplicateFinder
from raycap.data.images import has_image_extension

COPIES = 200


def degraded(file: Path) -> bytes:
    with Image.open(file) as image:
        smaller = image.convert("RGB").resize((image.width // 2, image.height // 2))
    smaller.save(copy := io.BytesIO(), "JPEG", quality=50)
    return copy.getvalue()


def main(folder: Path) -> None:
    files = sorted(file for file in folder.rglob("*") if has_image_extension(file.name))
    copied = files[:COPIES]
    splits = [("train", "val")[n % 2] for n in range(len(files))] + ["test"] * len(copied)
    with tempfile.TemporaryFile() as spool:
        finder = DuplicateFinder(spool)
        for file in files:
            finder.add(file.read_bytes())
        for file in copied:
            finder.add(degraded(file))
        twins = finder.twins(splits)
    found = sum(twins.get(len(files) + number) == number for number in range(len(copied)))
    originals = (sorted(number % len(files) for number in pair) for pair in twins.items())
    alarms = {(files[one].name, files[other].name) for one, other in originals if one != other}
    print(
        f"{found} of {len(copied)} copies found. Pairs among {len(files):,} images: {alarms or 0}"
    )


if __name__ == "__main__":
    typer.run(main)
