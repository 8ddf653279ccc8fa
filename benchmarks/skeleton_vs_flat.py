"""Skeleton against flat over several seeds, and Pairs against SPICE, on the validation set.

Usage: python -m benchmarks.skeleton_vs_flat RUN [--seeds N]

RUN is a run of `raycap prepare`. The models are the rows `skeleton` and `flat` of attributes.yaml.
An interval is of each image's mean over the seeds.
"""

import argparse
from typing import Any

import numpy as np
import torch

from benchmarks.ingredients import Row, difference, read_table
from raycap.metrics.spice import compute_spice
from raycap.runs import RunFolder

METRICS = ("CIDEr", "Pairs", "SPICE", "attribute", "color", "size", "object", "relation")
_SPICE_SECONDS = 3600


def with_spice(row: Row) -> dict[str, Any]:
    if "SPICE" not in (result := row.result()):
        samples = (x for block in row.index.blocks("val") for x in block.read_parsed())
        references = [[parts.words() for parts in sample.parses] for sample in samples]
        found = compute_spice(result["captions"], references, _SPICE_SECONDS)
        row.file.write_json(result := result | {name: x.tolist() for name, x in found.items()})
    return result


def main(run: RunFolder, seeds: int) -> None:
    torch.set_num_threads(1)
    table = read_table("attributes")
    flat, skeleton = (
        [with_spice(Row(table, name, run, seed)) for seed in range(seeds)]
        for name in ("flat", "skeleton")
    )
    print("| | Flat | Skeleton | Difference |\n" + "| --- " * 4 + "|")
    for metric in METRICS:
        theirs, ours = (np.array([x[metric] for x in results]) for results in (flat, skeleton))
        means = (np.nanmean(scores, axis=1) for scores in (theirs, ours))
        cells = [f"{x.mean():.3f} ({x.min():.3f} to {x.max():.3f})" for x in means]
        print(f"| {metric} | {' | '.join(cells)} | {difference(ours.mean(0), theirs.mean(0))} |")
    pairs, spice = (np.array([x[name] for x in flat + skeleton]) for name in ("Pairs", "attribute"))
    known = ~np.isnan(spice)
    by_caption = np.corrcoef(pairs[known], spice[known])[0, 1]
    by_model = np.corrcoef(pairs.mean(1), np.nanmean(spice, axis=1))[0, 1]
    print(f"Pairs and attribute SPICE: r = {by_caption:.2f} by caption, {by_model:.2f} by model")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=RunFolder.existing)
    parser.add_argument("--seeds", type=int, default=3)
    main(**vars(parser.parse_args()))
