"""What is known of a run, and the tables of it that the report and the model card share.

Whatever the run has not reached yet, or has lost, is None or empty.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from raycap import migrations
from raycap.config import Capabilities, Config, DecodeConfig, Section
from raycap.data.cache import DatasetIndex
from raycap.data.samples import SPLITS
from raycap.models.outputs import ModelDescription
from raycap.text.decompose import ParsedCaption
from raycap.training import TrainerState
from raycap.web.attention import Explanation
from raycap.web.dials import MeasuredDials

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


@dataclass
class Example:
    """A test image."""

    name: str
    caption: str | None = None  # As it was scored.
    before: str | None = None  # The pretrained model's, before training.
    cider: float | None = None
    references: list[str] = field(default_factory=list)
    parsed: ParsedCaption | None = None
    image: Image.Image | None = None
    explanation: Explanation | None = None


@dataclass(frozen=True)
class ModelSummary:
    description: ModelDescription
    has_attention: bool
    decoding: DecodeConfig


class SettingRow(NamedTuple):
    name: str
    value: str
    changed: bool  # From the default.
    note: str  # How it came by its value, unless that is from `config.yaml`.


@dataclass
class RunSummary:
    name: str
    data: str
    config: Config
    index: DatasetIndex | None = None
    model: ModelSummary | None = None
    phases: dict[str, TrainerState] = field(default_factory=dict)
    trials: dict[str, Any] | None = None  # search/results.json
    tuning: dict[str, Any] | None = None  # tune/results.json
    searched: list[str] = field(default_factory=list)  # The settings that the search chose.
    tuned: list[str] = field(default_factory=list)  # Those that were scored as tuning chose them.
    dials: MeasuredDials | None = None
    scores: dict[str, Any] | None = None  # scores.json
    intervals: dict[str, tuple[float, float]] = field(default_factory=dict)
    ciders: np.ndarray | None = None  # Of each test image.
    problems: list[dict[str, str]] = field(default_factory=list)
    stages: dict[str, dict[str, float]] = field(default_factory=dict)
    agreement: dict[str, Any] | None = None
    gallery: dict[str, list[Example]] = field(default_factory=dict)
    gaps: list[str] = field(default_factory=list)  # What is missing, each with its fix.

    @property
    def capabilities(self) -> Capabilities:
        return self.config.model.capabilities

    @property
    def base_name(self) -> str:
        return self.config.model.base_name(self.config.encoder)

    @property
    def writes_paragraphs(self) -> bool:
        return self.config.model.level == "paragraph"

    @property
    def scored_decoding(self) -> DecodeConfig | None:
        """The settings behind the scores, which a later `raycap tune` does not change."""
        if self.scores:
            return DecodeConfig.checked(migrations.scored_decoding(self.scores), "scores.json")
        return self.model.decoding if self.model else None

    @property
    def scores_are_stale(self) -> bool:
        return bool(self.model and self.model.decoding != self.scored_decoding)

    def score_rows(self) -> list[tuple[str, float, tuple[float, float] | None]]:
        """Each test score's name, value and 95% interval."""
        scores = self.scores["test"] if self.scores else {}
        return [
            (name_of(name), value, self.intervals.get(f"test.{name}"))
            for name, value in scores.items()
            if value is not None
        ]

    def caption_rows(self) -> Rows:
        return {
            label: format(value, form)
            for (section, name), (label, form) in _TRAITS.items()
            if self.scores and (value := self.scores.get(section, {}).get(name)) is not None
        }

    def data_rows(self) -> Rows:
        rows = {}
        if index := self.index:
            sizes = zip(_SPLIT_NAMES, map(index.size, SPLITS), strict=True)
            words = index.all_words()
            counts = dict(sizes) | {"Training words": words.total(), "Distinct words": len(words)}
            rows = {label: f"{count:,}" for label, count in counts.items()}
        problems = self.problems
        if share := self.config.audit.drop:
            rows["Training captions dropped"] = f"the worst {100 * share:g}%"
            # The first entry sums up those that follow it.
            problems = [one for one in problems[1:] if not one["cause"].startswith("dropped (")]
        return rows | {"Problems in the data": f"{len(problems):,}"}

    def model_rows(self) -> Rows:
        encoder = self.config.encoder
        tuned = any(phase.tunes_encoder for phase in self.config.training.phases)
        origin = "pretrained" if encoder.pretrained else "random"
        crop = f", cropped to {encoder.size}" if encoder.resize else ""
        rows = {
            "Encoder weights": f"{origin}, {'fine-tuned' if tuned else 'frozen'}",
            "Input": f"squashed to {encoder.resize or encoder.size} px{crop}",
        }
        return rows | (self.model.description.rows if self.model else {})

    def decoding_rows(self, settings: DecodeConfig) -> Rows:
        """The settings that this model reads. Optional ones show only where they are in use."""
        read = self.capabilities.settings
        numbers = settings.for_key(exclude={"prompt"})
        return {name: f"{value:g}" for name, value in numbers.items() if name in read}

    def setting_groups(self) -> dict[str, list[SettingRow]]:
        """By section: the settings that the model was trained with, and that it captions with."""
        config = self.config
        sections = dict(config) | {"decode": self.scored_decoding or config.decode}
        del sections["tracking"]  # A tracker's address may hold a password or a token, in any form.
        sections |= {f"train.phases.{n}": phase for n, phase in enumerate(config.train.phases)}
        seed = SettingRow("seed", str(config.seed), config.seed != Config().seed, note="")
        return {"general": [seed]} | {
            name: list(self._setting_rows(name, section))
            for name, section in sections.items()
            if isinstance(section, Section)
        }

    def _setting_rows(self, prefix: str, section: Section) -> Iterator[SettingRow]:
        defaults = type(section)()
        for name, value in section.model_dump(exclude={"phases", "space"}).items():
            dotted = f"{prefix}.{name}"
            default = self.config.model.other_defaults.get(dotted, getattr(defaults, name))
            notes = []
            if prefix == "decode":
                if name in self.tuned:
                    notes.append("tuned")
                if (given := getattr(self.config.decode, name)) != value:
                    notes.append(f"was {_as_typed(given)}")
            elif dotted in self.searched:
                notes.append("searched")
            yield SettingRow(name, _as_typed(value), value != default, ", ".join(notes))


def _as_typed(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value).replace('"', "")
