"""How much of each kind of attention falls on the object that a word names.

Usage: python -m benchmarks.attention_in_boxes RUN SCENES [SPLIT]
RUN was trained on SCENES, a folder from `raycap scenes`, whose rows have boxes.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from raycap.models.base import CaptionModel
from raycap.models.folder import ModelFolder
from raycap.models.outputs import Hypothesis
from raycap.runs import RunFolder
from raycap.text.lexicon import plural


def shares_in_boxes(run: RunFolder, data: Path, split: str = "test") -> dict[str, np.ndarray]:
    """By kind of map, a row for each word that names an object that is there.

    Its columns are the map's share inside the boxes, whether its peak is, and their area.
    """
    folder, index, rows = ModelFolder(run.model), run.load_index(), defaultdict(list)
    assert index, "The run's cache is gone."
    model = folder.load_model()
    for block in (x.read() for x in index.blocks(split) if model.has_attention):
        captions = model.generate_best(block.features, folder.decoding())
        for row, features, caption in zip(block.parsed, block.features, captions, strict=True):
            objects = row.entry.fields.get("objects", [])
            for word, kind, alpha in _maps(model, features, caption):
                if boxes := [o["box"] for o in objects if word in (o["kind"], plural(o["kind"]))]:
                    cover = _cover(boxes, data / row.entry.file_name, round(len(alpha) ** 0.5))
                    rows[kind].append((alpha @ cover, cover[alpha.argmax()] > 0.5, cover.mean()))
    return {kind: np.array(values) for kind, values in rows.items()}


def _maps(
    model: CaptionModel, features: np.ndarray, caption: Hypothesis
) -> Iterator[tuple[str, str, np.ndarray]]:
    if model.config.level == "paragraph":  # Its steps are sentences.
        maps = [{"attention": alpha} for alpha in caption.attention]
    else:
        maps = [step.maps for step in model.attention_steps(features[None], caption)]
    for word, by_kind in zip(caption.parts.skeleton, maps, strict=True):
        yield from ((word, kind, alpha) for kind, alpha in by_kind.items())


def _cover(boxes: list[list[int]], image: Path, side: int) -> np.ndarray:
    """The share of each grid cell that lies inside the boxes."""
    with Image.open(image) as opened:
        mask = Image.new("F", opened.size)
    for x0, y0, x1, y1 in boxes:
        mask.paste(1.0, (x0, y0, x1, y1))
    return np.asarray(mask.resize((side, side), Image.Resampling.BOX)).flatten()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=RunFolder.existing)
    parser.add_argument("data", type=Path)
    parser.add_argument("split", nargs="?", default="test")
    print("| Map | Words | Inside the boxes | Peak inside | By chance |\n" + "| --- " * 5 + "|")
    for name, found in shares_in_boxes(**vars(parser.parse_args())).items():
        print(f"| {name} | {len(found)} | {' | '.join(f'{x:.0%}' for x in found.mean(0))} |")
