"""The tables of Sketchy Scene Captioning with the small recipes, beside a caption that is blind.

Usage: python -m benchmarks.sketch_tables DATA [--models NAME...] [--group FIELD] [--storage DIR]
DATA is a folder with one JSON Lines table. Attention is measured where its rows have boxes.
"""

import argparse
from pathlib import Path
from typing import Any

import raycap
from benchmarks.attention_in_boxes import shares_in_boxes
from raycap.data.cache.files import CachedSample
from raycap.data.cache.index import DatasetIndex
from raycap.metrics.coco_eval import compute_metrics, tag_counts
from raycap.runs.folder import RunFolder

SENTENCE, PARAGRAPH = "sketch-sentence-small", "sketch-paragraph-small"
MODELS: dict[str, tuple[str, dict[str, object]]] = {
    "FC_NAT": (SENTENCE, {"model.attention": None, "encoder.output": "classifier"}),
    "CV_NAT": (SENTENCE, {"model.attention": None}),
    "CV_ATT": (SENTENCE, {}),
    "H-LSTM": (PARAGRAPH, {}),
    "H-LSTM-skeleton": (PARAGRAPH, {"model.decoder": "skeleton"}),
    "best": ("sketch-best", {}),
    "best-paragraph": ("sketch-best", {"model.level": "paragraph"}),
}
SCORES = ("Bleu_1", "Bleu_2", "Bleu_3", "Bleu_4", "METEOR", "ROUGE_L", "CIDEr")


def rows_of(run: RunFolder, split: str) -> list[CachedSample]:
    index = DatasetIndex.load(run.cache, run.dataset_key())
    return [row for block in index.blocks(split) for row in block.read_parsed()]


def blind(run: RunFolder, caption: str) -> dict[str, Any]:
    """The scores of the run's blind caption, with METEOR and the tags, which a run leaves out."""
    print(f"The blind caption: {caption}")
    train, test = rows_of(run, "train"), rows_of(run, "test")
    captions = [caption] * len(test)
    measures = compute_metrics(captions, [row.entry.captions for row in test], ("PTB", "METEOR"))
    known = {tag for row in train for tag in row.entry.tags}
    for name, counts in tag_counts(captions, [row.entry.tags for row in test], known).items():
        measures.add(name, counts)
    return {section: measures.section(section) for section in ("test", "tags")}


def attention_in_boxes(run: RunFolder, data: Path) -> str:
    first = next(iter(shares_in_boxes(run, data).values()), None)
    return "-" if first is None else "{0:.0%} (chance {2:.0%})".format(*first.mean(0))


def table_row(name: str, scores: dict[str, Any], gain: str, attention: str) -> str:
    shown = [scores["test"].get(score) for score in SCORES]
    cells = ["-" if value is None else f"{value:.3f}" for value in shown]
    tags = [scores["tags"].get(share) for share in ("named", "invented")]
    cells += [gain, *("-" if share is None else f"{share:.0%}" for share in tags), attention]
    return f"| {name} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--group", help="a field whose images share a split")
    parser.add_argument("--storage", type=Path, default=Path("runs"))
    options, lines = parser.parse_args(), []
    levels: set[str] = set()
    for name in options.models:
        recipe, settings = MODELS[name]
        result = raycap.run(
            options.data,
            recipe=recipe,
            storage=options.storage,
            name=f"{options.data.name}-{name}",
            settings=settings | {"data.group": options.group},
        )
        run = RunFolder.existing(result.path)
        if (level := run.load_config().model.level) not in levels:
            levels.add(level)
            scores = blind(run, result.scores["blind"]["caption"])
            lines.append(table_row(f"Blind {level}", scores, "-", "-"))
        gain = "[{:+.2f}, {:+.2f}]".format(*result.scores["comparisons"]["blind"]["interval"])
        lines.append(table_row(name, result.scores, gain, attention_in_boxes(run, options.data)))
    head = ["Model", *SCORES, "CIDEr over blind", "Named", "Invented", "Attention in box"]
    print("\n".join([f"| {' | '.join(head)} |", "| --- " * len(head) + "|", *lines]))


if __name__ == "__main__":
    main()
