"""What to try next. Each suggestion follows from a fact of the run, and the weightiest is first."""

from collections.abc import Iterator

from raycap.data.cache import DatasetIndex
from raycap.metrics.verdict import MIN_TEST_IMAGES
from raycap.recipes import load_config
from raycap.runs.loading import best_phase
from raycap.text.word_counts import is_english
from raycap.web.report.charts import at_the_edge
from raycap.web.report.pages import name_of
from raycap.web.report.summary import RunSummary

_FEW_IMAGES = 1000  # With fewer, a pretrained model is far ahead of one that learns from scratch.
_LEAST_DISTINCT, _MOST_BROKEN = 0.3, 0.05  # Shares of the test captions.
_MOST_LEFT_OUT = 0.02  # Problems for each usable image.
_USEFUL_GAIN = 1.1  # Of the surest captions' CIDEr over that of all.


def next_steps(run: RunSummary) -> list[str]:
    """Sentences, with commands in backticks. None before there are scores."""
    if not run.scores:
        return []
    steps = [*_on_the_data(run), *_on_the_model(run), *_on_the_training(run), *_on_captioning(run)]
    return steps or ["Nothing in this run points to a setting to change. Add captioned images."]


def _on_the_data(run: RunSummary) -> Iterator[str]:
    assert run.scores
    if run.scores["images"] < MIN_TEST_IMAGES:
        yield (
            f"Caption more images. A run holds out a tenth for testing, so about "
            f"{10 * MIN_TEST_IMAGES} give a first score, and the model learns from the rest."
        )
    elif _fails_to_beat(run, "blind"):
        yield (
            "Check that the captions belong to their images, with `raycap audit DATA`. A model "
            "cannot beat a blind caption if they are mixed up, or all alike."
        )
    is_much = run.index and len(run.problems) > max(_MOST_LEFT_OUT * run.index.size(None), 1)
    if is_much and not run.config.audit.drop:  # Its dropped captions are listed as problems.
        yield f"Mend the {len(run.problems):,} problems in the data, which “What went in” lists."


def _fails_to_beat(run: RunSummary, baseline: str) -> bool:
    return any(finding.warns and finding.baseline == baseline for finding in run.verdict())


def _on_the_model(run: RunSummary) -> Iterator[str]:
    if run.choice:
        yield run.choice["alternative"]
    elif run.capabilities.pretrained or run.config.train.start_from:
        return
    elif run.index and _suits_a_pretrained_model(run.index):
        images = run.index.size("train")
        yield (
            f"Try `--recipe vlm`. This model had to learn to write from {images:,} images, while "
            "a pretrained one captions from the start and only has to learn your style."
        )
    elif run.config.encoder.name != load_config("best").encoder.name:
        yield (
            "Try `--recipe best`. Its image encoder was trained on text as well, and gives "
            "better captions of photos."
        )


def _suits_a_pretrained_model(data: DatasetIndex) -> bool:
    """The built-in ones write only English well."""
    return data.size("train") < _FEW_IMAGES and is_english(data.word_counts)


def _on_the_training(run: RunSummary) -> Iterator[str]:
    args = run.config.training
    if len(run.phases) < len(args.phases):
        return
    phase = args.phases[best_phase(args, list(run.phases.values()))]
    # With other settings, `default` might choose another recipe.
    recipe = f"--recipe {run.choice['recipe']} " if run.choice else ""
    setting = f"{recipe}--set train.phases.{args.train.phases.index(phase)}"
    # A rate that falls to 0 makes the last of several epochs the best, however many there are.
    ends_on_its_best = phase.cosine and phase.epochs > 1
    if run.keeps_start:
        yield (
            "To judge the trained weights by eye, caption a few images with `raycap caption "
            f"RUN/checkpoints/{phase.name} IMAGES`. They may have your style in spite of the score."
        )
        if run.start["trained"] < run.start["score"]:
            yield (
                "Training lowered the validation score, so try gentler steps: "
                f"`{setting}.learning_rate={phase.learning_rate / 4:g}`, under another `--name`."
            )
    elif _fails_to_beat(run, "before"):
        yield (
            "Train on more captioned images. With these, the model that the run started from "
            "scores at least as well, so use the trained one only if you prefer its style."
        )
    elif run.phases[phase.name].best_epoch == phase.epochs - 1 and not ends_on_its_best:
        yield (
            f"Train for longer. The last epoch of phase “{phase.name}” was its best, so try "
            f"`{setting}.epochs={2 * phase.epochs}`, under another `--name`."
        )


def _on_captioning(run: RunSummary) -> Iterator[str]:
    assert run.scores
    if run.scores["images"] < MIN_TEST_IMAGES or _fails_to_beat(run, "blind"):
        return
    captions, metric = run.scores["captions"], run.config.train.select_by
    if run.tuning and not run.config.tune.words:
        for name in at_the_edge(run.tuning, metric, run.capabilities.dials):
            yield (
                f"The best {name_of(name)}, {run.tuning['best'][name]:g}, is at the edge of the "
                f"values tried. Widen `tune.{name}` in the run's config.yaml, and run `raycap "
                "tune RUN`."
            )
    if captions["unique"] < _LEAST_DISTINCT:
        yield (
            f"Only {captions['unique']:.0%} of the test captions are distinct. If the images "
            "differ more than that, add training captions that tell them apart."
        )
    if (broken := captions.get("bad_endings") or 0) > _MOST_BROKEN:
        yield f"{broken:.0%} of the captions break off. Try a lower `--skeleton-gamma`."
    if confidence := run.scores.get("confidence"):
        half = next(row for row in confidence["kept"] if row["share"] >= 0.5)
        if half["CIDEr"] > _USEFUL_GAIN * run.scores["test"]["CIDEr"]:
            yield (
                f"Review the least confident captions first. `--min-confidence "
                f"{half['min_confidence']:.2f}` keeps the surer half, whose CIDEr is "
                f"{half['CIDEr']:.3f}."
            )
