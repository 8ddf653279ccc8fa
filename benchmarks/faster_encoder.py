"""What a faster encoder costs a model that has only seen the features of its plain one.

    python -m benchmarks.faster_encoder DATA/flickr8k runs/paper --size 196

MODEL is a run, or a pretrained vision-language model. The photos are validation photos.
"""

import json
import time

import numpy as np
import torch
import typer

from raycap.config import DataConfig
from raycap.data.readers import open_source
from raycap.data.readers.table import CaptionTable
from raycap.metrics.coco_eval import bootstrap_scores, confidence_interval, mean_counts
from raycap.metrics.scorer import Scorer
from raycap.runs.loading import load_model

_BATCH = 32


def main(data: str, model: str, size: int | None = None, photos: int = 1000) -> None:
    table = open_source(data, DataConfig())
    assert isinstance(table, CaptionTable)
    records = [x for x in table.records.values() if x.entry.split == "val"][:photos]
    files = [record.image.read_bytes() for record in records if record.image]
    index = Scorer.of_texts([record.entry.captions for record in records]).index
    own, decoder, tuned, _ = load_model(model)
    plain = None
    for settings in ({"int8": False}, {"int8": True, "size": size or own.config.size}):
        config = own.config.model_copy(update=settings)
        encoder = own.from_config(config, decoder.config).to_inference(own.blank.device)
        start = time.perf_counter()
        batches = (files[n : n + _BATCH] for n in range(0, len(files), _BATCH))
        features = np.concatenate([encoder.encode([*map(encoder.transform, x)]) for x in batches])
        rate = len(files) / (time.perf_counter() - start)
        _, ciders = index.score([x.parts.words() for x in decoder.generate_best(features, tuned)])
        plain = ciders if plain is None else plain
        change = confidence_interval(bootstrap_scores({"x": mean_counts(ciders - plain)})["x"])
        result = {"threads": torch.get_num_threads(), "images/s": rate, "CIDEr": ciders.mean()}
        print(json.dumps(settings | result | {"change": change}), flush=True)


if __name__ == "__main__":
    typer.run(main)
