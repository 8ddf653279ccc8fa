"""What each ingredient adds on the validation set: every row changes one thing about another.

Usage: python -m benchmarks.ingredients RUN [ROW...]

RUN is a run of `raycap prepare`. Rows are in ingredients.yaml. They train on one thread, so start
one command a core. Finished work is kept under RUN/ingredients, and the table lists all of it.
"""

import argparse
import itertools
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any, cast

import numpy as np
import torch
import yaml
from filelock import FileLock

from raycap.config import Config, Phase
from raycap.data.cache.index import DatasetIndex, shard_stats
from raycap.metrics.bootstrap import bootstrap_scores, confidence_interval, mean_counts
from raycap.metrics.endings import ends_badly
from raycap.metrics.ngrams import NgramIndex
from raycap.models.skeleton_key.decoders import Decoder
from raycap.models.skeleton_key.generator import Generator
from raycap.models.skeleton_key.model import SkeletonKeyModel
from raycap.progress import say
from raycap.recipes import changed
from raycap.runs.folder import RunFolder
from raycap.storage import Location, fingerprint
from raycap.training import loop
from raycap.training.checkpoints import Checkpoints, TrainerState
from raycap.training.plan import TrainingPlan

ROWS: dict[str, Any] = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_text())


@dataclass(frozen=True)
class Sharing(TrainingPlan):
    """Phases are kept by their key, so rows that begin alike train that part once."""

    def checkpoints(self, phase: Phase) -> Checkpoints:
        return Checkpoints(self.folder / self.key(self.args.phases.index(phase)))


class Printer:
    def on_step_end(self, phase: Phase, state: TrainerState, values: dict[str, float]) -> None:
        pass

    def on_epoch_end(self, phase: Phase, state: TrainerState, speed: dict[str, float]) -> None:
        row = state.history[-1] | speed
        say(f"{phase.name} {state.epoch}: " + ", ".join(f"{k} {x:.3g}" for k, x in row.items()))


class Row:
    def __init__(self, name: str, run: RunFolder, index: DatasetIndex) -> None:
        self.name, self.parent = name, ROWS[name].get("from")
        index = _cut(index, name)
        self.members = [
            Sharing(_config(member, run).training, index, run.place / "ingredients")
            for member in ROWS[name].get("ensemble", [name])
        ]
        self.config, self.index = _config(name, run), index
        self.decoding = self.config.decode.updated(**ROWS[name].get("decode", {}))
        keys = [member.key(len(member.args.phases) - 1) for member in self.members]
        key = fingerprint(keys, self.decoding.for_key(), self.config.tune.for_key())
        self.file: Location = run.place / "ingredients" / f"{key}.json"

    def measure(self) -> None:
        """Train, and keep each image's CIDEr under the best pair of γ."""
        for member in self.members:
            for number in range(len(member.args.phases)):
                # Another command may be training the same phase.
                with FileLock(f"{member.folder.path}/{member.key(number)}.lock"):
                    cpu, phase = torch.device("cpu"), range(number, number + 1)
                    loop.train(member, phase, cpu, loop.read_locally, Printer())
        generator, tune = (
            Generator([_decoder(member) for member in self.members]),
            self.config.tune,
        )
        blocks = [block.read() for block in self.index.blocks("val")]
        features = [np.concatenate([rows.features for rows in blocks])] * len(self.members)
        references = NgramIndex(
            [[x.words() for x in row.parses] for rows in blocks for row in rows.parsed]
        )
        tried = []
        for skeleton_gamma in tune.skeleton_gamma:
            settings = self.decoding.updated(skeleton_gamma=skeleton_gamma)
            skeletons = list(generator.generate_skeletons(features, settings))
            for attribute_gamma in tune.attribute_gamma:
                settings = settings.updated(attribute_gamma=attribute_gamma)
                found = itertools.chain(
                    *(generator.add_attributes(some, settings) for some in skeletons)
                )
                captions = [best.parts.words() for best, *_ in found]
                ciders = references.score(captions)[1].tolist()
                say(f"{self.name}: γ {skeleton_gamma}, {attribute_gamma}: {fmean(ciders):.3f}")
                traits = [
                    fmean(map(len, captions)),
                    fmean(ends_badly(" ".join(x)) for x in captions),
                ]
                tried.append({"ciders": ciders, "traits": traits})
        self.file.write_json(max(tried, key=lambda result: sum(result["ciders"])))


def _decoder(plan: TrainingPlan) -> Decoder:
    return cast(SkeletonKeyModel, plan.best_model()).decoder


def _cut(index: DatasetIndex, name: str) -> DatasetIndex:
    """To the first training shards, if the row or one that it comes from says so."""
    if "shards" not in (row := ROWS[name]):
        return _cut(index, row["from"]) if "from" in row else index
    training = list(dict.fromkeys(block.files for block in index.blocks("train")))
    kept = [files for files in index.shards if files not in training[row["shards"] :]]
    tallies = [shard_stats(files, index.rule, index.group) for files in kept]
    parts = ("skeleton", "attributes")
    words = {part: dict(sum((getattr(x, part) for x in tallies), Counter())) for part in parts}
    key, counts = fingerprint(index.key, row["shards"]), [x.blocks for x in tallies]
    return replace(index, key=key, shards=kept, counts=counts, word_counts=words)


def _config(name: str, run: RunFolder) -> Config:
    parent = ROWS[name].get("from")
    before = _config(parent, run) if parent else run.load_config()
    config = changed(before, ROWS[name].get("set", {}), name)
    phases = [phase.model_dump() for phase in config.train.phases] + ROWS[name].get("phases", [])
    return changed(config, {"train.phases": phases}, name)


def _print_table(rows: dict[str, Row]) -> None:
    print(
        "| Row | Against | CIDEr | Difference | Words | Bad endings |", "|" + " --- |" * 6, sep="\n"
    )
    results = {name: row.file.read_json() for name, row in rows.items() if row.file.exists()}
    for name, result in results.items():
        ciders, parent, difference = np.array(result["ciders"]), rows[name].parent, ""
        if parent in results:
            gains = ciders - results[parent]["ciders"]
            low, high = confidence_interval(bootstrap_scores({"gain": mean_counts(gains)})["gain"])
            difference = f"{gains.mean():+.3f} [{low:+.3f}, {high:+.3f}]{' *' * (low * high > 0)}"
        words, endings = result["traits"]
        cells = [name, parent or "", f"{ciders.mean():.3f}", difference, f"{words:.1f}"]
        print("|", " | ".join([*cells, f"{endings:.1%}"]), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("rows", nargs="*", metavar="ROW", help="by default, all")
    asked = parser.parse_args()
    if unknown := set(asked.rows) - ROWS.keys():
        parser.error(f"there is no row {unknown.pop()}. Choose among {', '.join(ROWS)}.")
    torch.set_num_threads(1)
    run = RunFolder.existing(asked.run)
    index = DatasetIndex.load(run.cache, run.read(run.record)["dataset"])
    rows = {name: Row(name, run, index) for name in ROWS}
    for row in (rows[name] for name in asked.rows or ROWS):
        if not row.file.exists():
            row.measure()
    _print_table(rows)


if __name__ == "__main__":
    main()
