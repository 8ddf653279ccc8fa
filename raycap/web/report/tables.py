"""A run's summary as rows of text, which the report and the model card share."""

import json
from typing import Any, NamedTuple

from raycap.config import Config, DecodeConfig, Phase, Section
from raycap.data.samples import SPLITS
from raycap.web.dials.stored import tuned_names
from raycap.web.report.summary import RunSummary

Rows = dict[str, str]
_NAMES = {f"Bleu_{order}": f"BLEU-{order}" for order in range(1, 5)}
_NAMES |= {"ROUGE_L": "ROUGE-L", "validation_loss": "validation"}
_SPLIT_NAMES = ("Training images", "Validation images", "Test images")
_TRAITS = {
    ("captions", "mean_length"): ("Words in a caption", ".1f"),
    ("captions", "unique"): ("Distinct captions", ".1%"),
    ("captions", "seen_in_training"): ("Copies of a training caption", ".1%"),
    ("captions", "bad_endings"): ("Captions that break off", ".1%"),
    ("tags", "named"): ("Tagged objects that are named", ".1%"),
    ("tags", "invented"): ("Named objects that are not tagged", ".1%"),
    ("tags", "named_per_caption"): ("Objects named in a caption", ".2f"),
}


def name_of(stored: str) -> str:
    """A stored name as a reader would say it."""
    if stored in _NAMES:
        return _NAMES[stored]
    if stored.endswith("_loss"):
        return f"train: {stored.removesuffix('_loss')}"
    return stored.replace("_gamma", " γ").replace("_", " ")


def traits(scores: dict[str, Any]) -> Rows:
    return {
        label: format(value, form)
        for (section, name), (label, form) in _TRAITS.items()
        if (value := scores.get(section, {}).get(name)) is not None
    }


def data_rows(summary: RunSummary) -> Rows:
    rows = {}
    if index := summary.index:
        sizes = zip(_SPLIT_NAMES, map(index.size, SPLITS), strict=True)
        words = index.all_words()
        counts = dict(sizes) | {"Training words": words.total(), "Distinct words": len(words)}
        rows = {label: f"{count:,}" for label, count in counts.items()}
    problems = summary.problems
    if share := summary.config.audit.drop:
        rows["Training captions dropped"] = f"the worst {100 * share:g}%"
        # The first entry sums up those that follow it.
        problems = [one for one in problems[1:] if not one["cause"].startswith("dropped (")]
    return rows | {"Problems in the data": f"{len(problems):,}"}


def model_rows(summary: RunSummary) -> Rows:
    encoder, model = summary.config.encoder, summary.model
    tuned = any(phase.tunes_encoder for phase in summary.config.training.phases)
    origin = "pretrained" if encoder.pretrained else "random"
    crop = f", cropped to {encoder.size}" if encoder.resize else ""
    rows = {
        "Encoder weights": f"{origin}, {'fine-tuned' if tuned else 'frozen'}",
        "Input": f"squashed to {encoder.resize or encoder.size} px{crop}",
    }
    return rows | (model.description.rows if model else {})


def decoding_rows(summary: RunSummary, settings: DecodeConfig) -> Rows:
    """Those that this model reads. The optional ones are shown only where they are in use."""
    read = summary.capabilities.settings
    numbers = settings.for_key(exclude={"prompt"})
    return {name: f"{value:g}" for name, value in numbers.items() if name in read}


def score_rows(summary: RunSummary) -> list[tuple[str, float, tuple[float, float] | None]]:
    """Each test score's name, value and 95% interval."""
    scores = summary.scores["test"] if summary.scores else {}
    return [
        (name_of(name), value, summary.intervals.get(f"test.{name}"))
        for name, value in scores.items()
        if value is not None
    ]


class SettingRow(NamedTuple):
    name: str
    value: str
    changed: bool  # From the default.
    note: str = ""  # How it came by its value, unless that is from `config.yaml`.


def setting_groups(summary: RunSummary) -> dict[str, list[SettingRow]]:
    """By section: the settings that the model was trained with, and that it captions with."""
    config, notes = summary.config, _setting_notes(summary)
    config = config.model_copy(update={"decode": summary.scored_decoding or config.decode})
    # A tracker's address may hold a password or a token, in any form.
    shown = {name: part for name, part in config if name != "tracking"}
    groups = {"general": [SettingRow("seed", str(config.seed), config.seed != Config().seed)]}
    for name, section in shown.items():
        if isinstance(section, Section):
            groups[name] = _settings(section, type(section)())
    for number, phase in enumerate(config.train.phases):
        groups[f"train.phases.{number}"] = _settings(phase, Phase())
    return {
        section: [row._replace(note=notes.get(f"{section}.{row.name}", "")) for row in rows]
        for section, rows in groups.items()
    }


def _setting_notes(summary: RunSummary) -> dict[str, str]:
    searched = (summary.trials or {}).get("best", {}).get("settings", {})
    notes = dict.fromkeys(searched, "searched")
    used = summary.scored_decoding or summary.config.decode
    tuned = tuned_names(summary.tuning, used)
    for name, given in summary.config.decode:
        was = [] if getattr(used, name) == given else [f"was {_as_typed(given)}"]
        notes[f"decode.{name}"] = ", ".join(["tuned"] * (name in tuned) + was)
    return notes


def _settings(section: Section, default: Section) -> list[SettingRow]:
    return [
        SettingRow(name, _as_typed(value), value != getattr(default, name))
        for name, value in section.model_dump(exclude={"phases", "space"}).items()
    ]


def _as_typed(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value).replace('"', "")
