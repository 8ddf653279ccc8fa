"""Two rows of attributes.yaml on the test set, with every score of Skeleton Key's tables.

Usage: python -m benchmarks.skeleton_vs_flat RUN [FIRST SECOND] [--seeds N]

RUN is a run of `raycap prepare`. Each model's γ is tuned on the validation set. A cell is the mean
over the seeds, with their range. An interval is of that mean, over images.
"""

import argparse

import numpy as np
import torch

from benchmarks.ingredients import Row, read_table
from raycap.metrics.coco_eval import (
    Counts,
    bootstrap_scores,
    compute_metrics,
    confidence_interval,
    mean_counts,
    scores_of,
)
from raycap.metrics.scorer import ValidationScorer
from raycap.runs import RunFolder
from raycap.text.tokens import normalise


def counts_on_test(row: Row) -> Counts:
    file = row.file.parent / f"test-{row.file.name}"
    if not file.exists():
        samples, captions = row.caption("test")
        counts = compute_metrics(captions, [x.entry.captions for x in samples]).counts
        scorer, words = ValidationScorer([x.parses for x in samples]), [*map(normalise, captions)]
        counts["test.Pairs"] = mean_counts(scorer.pairs.score(words, scorer.true_pairs))
        training = (x for block in row.index.blocks("train") for x in block.read_parsed())
        seen = {tuple(parts.words()) for sample in training for parts in sample.parses}
        is_seen = np.array([tuple(own) in seen for own in words])
        counts["captions.seen_in_training"] = mean_counts(is_seen)
        file.write_json({name: rows.tolist() for name, rows in counts.items()})
    return {name: np.array(rows) for name, rows in file.read_json().items()}


def _scores(counts: Counts) -> dict[str, np.ndarray]:
    return {k: x for name, rows in counts.items() for k, x in scores_of(name, rows.sum(0)).items()}


def _print_table(names: list[str], models: list[list[Counts]]) -> None:
    scores = [list(map(_scores, seeds)) for seeds in models]
    resampled = [list(map(bootstrap_scores, seeds)) for seeds in models]
    print(f"| | {' | '.join(names)} | Difference |\n" + "| --- " * 4 + "|")
    for name in scores[0][0]:
        first, second = (np.array([x[name] for x in seeds]) for seeds in scores)
        theirs, ours = (np.mean([x[name] for x in seeds], axis=0) for seeds in resampled)
        low, high = confidence_interval(ours - theirs)
        cells = [f"{x.mean():.3f} ({x.min():.3f} to {x.max():.3f})" for x in (first, second)]
        gain = f"{second.mean() - first.mean():+.3f} [{low:+.3f}, {high:+.3f}]"
        print(f"| {name} | {' | '.join(cells)} | {gain}{' *' * (low * high > 0)} |")


def _print_agreement(models: list[Counts]) -> None:
    pairs, spice = (np.array([x[k] for x in models]) for k in ("test.Pairs", "spice.attribute"))
    known = spice[..., 1] > 0
    by_caption = np.corrcoef(pairs[known, 0], spice[known, 0])[0, 1]
    by_model = np.corrcoef(*(x[..., 0].sum(1) / x[..., 1].sum(1) for x in (pairs, spice)))[0, 1]
    print(f"Pairs and attribute SPICE: r = {by_caption:.2f} by caption, {by_model:.2f} by model")


def main(run: RunFolder, rows: list[str], seeds: int) -> None:
    torch.set_num_threads(1)
    table = read_table("attributes")
    models = [[counts_on_test(Row(table, x, run, seed)) for seed in range(seeds)] for x in rows]
    _print_table(rows, models)
    _print_agreement([counts for own in models for counts in own])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=RunFolder.existing)
    parser.add_argument("rows", nargs="*", default=["flat", "skeleton"])
    parser.add_argument("--seeds", type=int, default=3)
    main(**vars(parser.parse_args()))
