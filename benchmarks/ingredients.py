"""What each ingredient adds on the validation set: every row changes one thing about another.

Usage: python -m benchmarks.ingredients RUN [ROW...] [--table NAME]

RUN is a run of `raycap prepare`. A table's rows are in NAME.yaml. They train on one thread, so
start one command a core.
Finished work is kept under RUN/ingredients, and the table lists all of it.
"""

import argparse
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, cast

import numpy as np
import torch
import yaml
from filelock import FileLock

from raycap.config import Config, Phase
from raycap.data.cache.files import CachedSample
from raycap.data.cache.index import DatasetIndex
from raycap.metrics.coco_eval import bootstrap_scores, confidence_interval, mean_counts
from raycap.metrics.scorer import ValidationScorer
from raycap.models.skeleton_key.decoder import Decoder
from raycap.models.skeleton_key.generator import Generator
from raycap.models.skeleton_key.model import SkeletonKeyModel
from raycap.progress import say
from raycap.recipes import changed
from raycap.runs.folder import RunFolder
from raycap.stages.prepare.words import words_file
from raycap.storage import Location, fingerprint
from raycap.text.tokens import ends_badly, normalise
from raycap.training import loop
from raycap.training.checkpoints import Checkpoints, TrainerState
from raycap.training.feed import read_locally
from raycap.training.plan import TrainingPlan

Table = dict[str, Any]


def read_table(name: str) -> Table:
    return dict(yaml.safe_load(Path(__file__).with_name(f"{name}.yaml").read_text()))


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
    def __init__(self, table: Table, name: str, run: RunFolder, seed: int = 0) -> None:
        self.name, self.parent = name, table[name].get("from")
        whole = DatasetIndex.load(run.cache, run.dataset_key())
        index, words = _cut(table, whole, name), words_file(whole, run.cache)
        self.members = [
            Sharing(
                _config(table, member, run, seed).training,
                index,
                run.place / "ingredients",
                word_vectors=words if words.exists() else None,
            )
            for member in table[name].get("ensemble", [name])
        ]
        self.config, self.index = _config(table, name, run, seed), index
        self.decoding = self.config.decode.updated(**table[name].get("decode", {}))
        self.tune_by = table[name].get("tune_by", self.config.train.select_by)
        keys = [member.key(len(member.args.phases) - 1) for member in self.members]
        key = fingerprint(keys, self.decoding.for_key(), self.config.tune.for_key(), self.tune_by)
        self.file: Location = run.place / "ingredients" / f"{key}.json"

    def result(self) -> dict[str, Any]:
        """At the best pair of γ: the validation captions, and each one's scores."""
        if not self.file.exists():
            self._train()
            self.file.write_json(self._tune())
        return dict(self.file.read_json())

    def caption(self, split: str) -> tuple[list[CachedSample], list[str]]:
        """With the γ that `result` chose."""
        skeleton, attribute = self.result()["gammas"]
        settings = self.decoding.updated(skeleton_gamma=skeleton, attribute_gamma=attribute)
        generator, samples, features = self._inputs(split)
        return samples, [best.text for best, *_ in generator.generate(features, settings)]

    def _inputs(self, split: str) -> tuple[Generator, list[CachedSample], list[np.ndarray]]:
        blocks = [block.read() for block in self.index.blocks(split)]
        features = [np.concatenate([rows.features for rows in blocks])] * len(self.members)
        samples = [sample for rows in blocks for sample in rows.parsed]
        return Generator(list(map(_decoder, self.members))), samples, features

    def _train(self) -> None:
        for member in self.members:
            for number in range(len(member.args.phases)):
                # Another command may be training the same phase.
                with FileLock(f"{member.folder.path}/{member.key(number)}.lock"):
                    cpu, phase = torch.device("cpu"), range(number, number + 1)
                    loop.train(member, phase, cpu, read_locally, Printer())

    def _tune(self) -> dict[str, Any]:
        generator, samples, features = self._inputs("val")
        scorer, tune, tried = ValidationScorer([x.parses for x in samples]), self.config.tune, []
        has_attributes = self.config.model.capabilities.attributes
        for skeleton_gamma in tune.skeleton_gamma:
            settings = self.decoding.updated(skeleton_gamma=skeleton_gamma)
            skeletons = list(generator.skeleton_pass(features, settings))
            for attribute_gamma in tune.attribute_gamma if has_attributes else [0]:
                settings = settings.updated(attribute_gamma=attribute_gamma)
                found = (x for some in skeletons for x in generator.attribute_pass(some, settings))
                captions = [normalise(best.text) for best, *_ in found]
                merit = scorer.score(captions)[self.tune_by]
                say(f"{self.name}: γ {skeleton_gamma}, {attribute_gamma}: {merit:.3f}")
                tried.append((merit, [skeleton_gamma, attribute_gamma], captions))
        _, gammas, captions = max(tried)
        return {
            "gammas": gammas,
            "captions": captions,
            "CIDEr": scorer.index.score(captions)[1].tolist(),
            "Pairs": scorer.pairs.score(captions, scorer.true_pairs).tolist(),
        }


def _decoder(plan: TrainingPlan) -> Decoder:
    return cast(SkeletonKeyModel, plan.best_model()).decoder


def _cut(table: Table, index: DatasetIndex, name: str) -> DatasetIndex:
    """To the first training shards, if the row or one that it comes from says so."""
    if "shards" not in (row := table[name]):
        return _cut(table, index, row["from"]) if "from" in row else index
    training = list(dict.fromkeys(block.files for block in index.blocks("train")))
    kept = {
        files: letters
        for files, letters in zip(index.shards, index.all_letters(), strict=True)
        if files not in training[row["shards"] :]
    }
    key = fingerprint(index.key, row["shards"])
    return DatasetIndex.of(key, list(kept), index.encoder, index.shape, list(kept.values()))


def _config(table: Table, name: str, run: RunFolder, seed: int) -> Config:
    parent = table[name].get("from")
    before = _config(table, parent, run, seed) if parent else run.load_config()
    config = changed(before, table[name].get("set", {}), name)
    phases = [phase.model_dump() for phase in config.train.phases] + table[name].get("phases", [])
    return changed(config, {"train.phases": phases, "seed": seed}, name)


def difference(ours: np.ndarray, theirs: np.ndarray) -> str:
    """Of the means over images, with its interval. An image that has no score is left out."""
    counts = mean_counts(ours - theirs)
    low, high = confidence_interval(bootstrap_scores({"gain": counts})["gain"])
    return f"{np.nanmean(ours - theirs):+.3f} [{low:+.3f}, {high:+.3f}]{' *' * (low * high > 0)}"


def _print_table(rows: dict[str, Row]) -> None:
    print("| Row | Against | CIDEr | Difference | Pairs | Difference | Words | Bad endings |")
    print("| --- " * 8 + "|")
    results = {name: row.result() for name, row in rows.items() if row.file.exists()}
    for name, result in results.items():
        parent, captions = rows[name].parent, result["captions"]
        cells = [name, parent or ""]
        for metric in ("CIDEr", "Pairs"):
            scores = np.array(result[metric])
            gain = difference(scores, results[parent][metric]) if parent in results else ""
            cells += [f"{scores.mean():.3f}", gain]
        endings = fmean(ends_badly(" ".join(words)) for words in captions)
        print("|", " | ".join([*cells, f"{fmean(map(len, captions)):.1f}", f"{endings:.1%}"]), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=RunFolder.existing)
    parser.add_argument("rows", nargs="*", metavar="ROW", help="by default, all")
    tables = "ingredients", "attributes", "cosines"
    parser.add_argument("--table", choices=tables, default="ingredients")
    asked = parser.parse_args()
    table = read_table(asked.table)
    if unknown := set(asked.rows) - table.keys():
        parser.error(f"there is no row {unknown.pop()}. Choose among {', '.join(table)}.")
    torch.set_num_threads(1)
    rows = {name: Row(table, name, asked.run) for name in table}
    for name in asked.rows or table:
        rows[name].result()
    _print_table(rows)


if __name__ == "__main__":
    main()
