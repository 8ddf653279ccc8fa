"""Facts as rows of text, which the report and the model card share."""

import json
from typing import Any

from raycap.config import Config, DecodeConfig, Phase, Section
from raycap.data.samples import SPLITS
from raycap.web.report.names import name_of
from raycap.web.report.summary import RunSummary

Rows = dict[str, str]
_SPLIT_NAMES = ("Training images", "Validation images", "Test images")
_OPTIONAL = ("candidates", "no_repeat", "top_p", "temperature")  # Shown where they are in use.
_TRAITS = {
    ("captions", "mean_length"): ("Words in a caption", ".1f"),
    ("captions", "unique"): ("Distinct captions", ".1%"),
    ("captions", "seen_in_training"): ("Copies of a training caption", ".1%"),
    ("captions", "bad_endings"): ("Captions that break off", ".1%"),
    ("tags", "named"): ("Tagged objects that are named", ".1%"),
    ("tags", "invented"): ("Named objects that are not tagged", ".1%"),
    ("tags", "named_per_caption"): ("Objects named in a caption", ".2f"),
}


def kind_of(facts: RunSummary) -> str:
    decoder = "skeleton-attribute" if facts.has_attributes else "flat"
    return f"{decoder} {'paragraph ' * facts.writes_paragraphs}captioner"


def traits(scores: dict[str, Any]) -> Rows:
    return {
        label: format(value, form)
        for (section, name), (label, form) in _TRAITS.items()
        if (value := scores.get(section, {}).get(name)) is not None
    }


def data_rows(facts: RunSummary) -> Rows:
    rows = {}
    if index := facts.index:
        sizes = zip(_SPLIT_NAMES, map(index.size, SPLITS), strict=True)
        words = index.all_words()
        counts = dict(sizes) | {"Training words": words.total(), "Distinct words": len(words)}
        rows = {label: f"{count:,}" for label, count in counts.items()}
    return rows | {"Problems in the data": f"{len(facts.problems):,}"}


def model_rows(facts: RunSummary) -> Rows:
    encoder, model = facts.config.encoder, facts.model
    tuned = any(phase.tunes_encoder for phase in facts.config.phases)
    origin = "pretrained" if encoder.pretrained else "random"
    crop = f", cropped to {encoder.size}" if encoder.resize else ""
    rows = {
        "Encoder weights": f"{origin}, {'fine-tuned' if tuned else 'frozen'}",
        "Input": f"squashed to {encoder.resize or encoder.size} px{crop}",
    }
    if not model:
        return rows
    kind = f"{'post' if model.post_word else 'pre'}-word, " * facts.has_attributes
    rows["Attention"] = f"{kind}{model.locations} locations" if facts.attends else "none"
    if (config := facts.config.model).sequence == "transformer":
        rows["Sequence model"] = f"transformer, {config.layers} layers of {config.heads} heads"
    rows["Decoder weights"] = f"{model.weights:,}"
    labels = {"skeleton": "Skeleton" if facts.has_attributes else "Word", "attributes": "Attribute"}
    return rows | {f"{labels[part]} vocabulary": f"{n:,}" for part, n in model.vocabularies.items()}


def decoding_rows(facts: RunSummary, settings: DecodeConfig) -> Rows:
    """Those that this kind of model reads."""
    prefixes = ["skeleton"] + ["attribute"] * facts.has_attributes
    prefixes += ["stop_threshold", "sentences"] * facts.writes_paragraphs
    prefixes += [name for name in settings.for_key() if name in _OPTIONAL]
    return {name: f"{value:g}" for name, value in settings if name.startswith(tuple(prefixes))}


def score_rows(facts: RunSummary) -> list[tuple[str, float, tuple[float, float] | None]]:
    """Each test score's name, value and 95% interval."""
    scores = facts.scores["test"] if facts.scores else {}
    return [
        (name_of(name), value, facts.intervals.get(f"test.{name}"))
        for name, value in scores.items()
        if value is not None
    ]


def setting_groups(config: Config) -> dict[str, list[tuple[str, str, bool]]]:
    """By section: each setting's name, its value, and whether that is not the default."""
    # A tracker's address may hold a password or a token, in any form.
    shown = {name: part for name, part in config if name != "tracking"}
    groups = {"general": [("seed", str(config.seed), config.seed != Config().seed)]}
    for name, section in shown.items():
        if isinstance(section, Section):
            groups[name] = _settings(section, getattr(Config(), name))
    for number, phase in enumerate(config.train.phases):
        groups[f"train.phases.{number}"] = _settings(phase, Phase())
    return groups


def _settings(section: Section, default: Section) -> list[tuple[str, str, bool]]:
    return [
        (name, _as_typed(value), value != getattr(default, name))
        for name, value in section.model_dump(exclude={"phases", "space"}).items()
    ]


def _as_typed(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value).replace('"', "")
