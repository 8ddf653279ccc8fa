"""Whether confidence tells good captions from bad, and falls on images unlike the training data.

    python -m benchmarks.confidence DATA/flickr8k SKETCHES RUN...

SKETCHES is a folder of drawings. Runs with the same encoder share its work.
"""

import json
from pathlib import Path

import numpy as np
import typer
from PIL import Image

from raycap.config import DataConfig
from raycap.data.readers import open_source
from raycap.data.readers.table import CaptionTable
from raycap.metrics.coco_eval import quality_by_confidence
from raycap.metrics.scorer import Scorer
from raycap.models.vision.encoder import ImageEncoder
from raycap.runs.loading import load_model

_BATCH, _RESAMPLES = 32, 2000


def noise(count: int) -> list[Image.Image]:
    """From single pixels to blotches."""
    rng, sides = np.random.default_rng(0), np.geomspace(224, 8, count).astype(int)
    grids = (rng.integers(256, size=(side, side, 3), dtype=np.uint8) for side in sides)
    return [Image.fromarray(grid).resize((224, 224)) for grid in grids]


def encode(encoder: ImageEncoder, images: list[bytes | Image.Image]) -> np.ndarray:
    batches = (images[start : start + _BATCH] for start in range(0, len(images), _BATCH))
    return np.concatenate([encoder.encode(list(map(encoder.transform, x))) for x in batches])


def ratio_interval(confidences: np.ndarray, ciders: np.ndarray) -> list[float]:
    """95%, of the top fifth's CIDEr over the bottom fifth's."""
    draws = np.random.default_rng(0).integers(len(ciders), size=(_RESAMPLES, len(ciders)))
    fifths = (quality_by_confidence(confidences[x], ciders[x])["fifths"] for x in draws)
    ratios = [one[0]["CIDEr"] / one[-1]["CIDEr"] for one in fifths]
    return list(np.quantile(ratios, [0.025, 0.975]).round(2))


def main(data: str, sketches: Path, runs: list[str], photos: int = 1000, strange: int = 50) -> None:
    table = open_source(data, DataConfig())
    assert isinstance(table, CaptionTable)
    records = [x for x in table.records.values() if x.entry.split == "test"][:photos]
    sets: dict[str, list[bytes | Image.Image]] = {
        "sketches": [file.read_bytes() for file in sorted(sketches.iterdir())[:strange]],
        "noise": [*noise(strange)],
    }
    if records:
        sets["photos"] = [record.image.read_bytes() for record in records if record.image]
    encoded: dict[str, dict[str, np.ndarray]] = {}
    for run in runs:
        encoder, model, tuned, calibration = load_model(run)
        if (key := encoder.identity()) not in encoded:
            encoded[key] = {name: encode(encoder, images) for name, images in sets.items()}
        result: dict[str, object] = {"run": run}
        for name, features in encoded[key].items():
            captions = model.generate_best(features, tuned)
            confidences = np.array(list(map(calibration.confidence, features, captions)))
            result[name] = {"mean": confidences.mean(), "max": confidences.max()}
            if name == "photos":
                index = Scorer.of_texts([record.entry.captions for record in records]).index
                _, ciders = index.score([caption.parts.words() for caption in captions])
                result["CIDEr"], result["ratio"] = (
                    ciders.mean(),
                    ratio_interval(confidences, ciders),
                )
                result["fifths"] = quality_by_confidence(confidences, ciders)["fifths"]
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    typer.run(main)
