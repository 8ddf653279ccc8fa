"""How well raycap tells copies of images from other images. It needs no model.

    python benchmarks/duplicates.py FOLDER

It adds smaller or recompressed copies of the folder's first 200 images, and counts those that are
found. Any other group is printed, to be looked at.
"""

import io
import time
from pathlib import Path

import typer
from PIL import Image

from raycap.data.duplicates import DuplicateFinder, thumbnail
from raycap.data.images import has_image_extension

COPIES = 200
# Each kind of copy: its scale, format and quality.
KINDS = {
    "JPEG 20": (1, "JPEG", 20),
    "half size, JPEG 50": (0.5, "JPEG", 50),
    "0.3 size, JPEG 75": (0.3, "JPEG", 75),
    "2.3 times the size, JPEG 85": (2.3, "JPEG", 85),
    "0.8 size, WebP 60": (0.8, "WEBP", 60),
}


def copy_of(file: Path, scale: float, kind: str, quality: int) -> bytes:
    with Image.open(file) as image:
        size = round(image.width * scale), round(image.height * scale)
        image.convert("RGB").resize(size).save(copy := io.BytesIO(), kind, quality=quality)
    return copy.getvalue()


def main(folder: Path) -> None:
    files = sorted(file for file in folder.rglob("*") if has_image_extension(file.name))
    start = time.process_time()
    originals = {file: thumbnail(file.read_bytes()) for file in files}
    print(f"A thumbnail takes {1000 * (time.process_time() - start) / len(files):.2f} CPU ms.")
    for name, kind in KINDS.items():
        finder = DuplicateFinder[Path]()
        for file, small in originals.items():
            finder.add(file, small)
        for file in files[:COPIES]:
            finder.add(file, thumbnail(copy_of(file, *kind)))
        groups = finder.groups()
        found = sum(len(group) - len(set(group)) for group in groups)
        others = [sorted({file.name for file in group}) for group in groups if len(set(group)) > 1]
        print(f"{name}: {found} of {len(files[:COPIES])} found among {len(files):,}.", *others)


if __name__ == "__main__":
    typer.run(main)
