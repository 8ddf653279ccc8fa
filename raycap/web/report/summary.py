"""What is known of a run, its tables, and the model card that is made of them.

Whatever the run has not reached yet, or has lost, is None or empty. The card is a Hugging Face
model card, which quotes no caption and gives no path.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from huggingface_hub import EvalResult, ModelCardData
from PIL import Image

from raycap import migrations
from raycap.config import Capabilities, Config, DecodeConfig, Section
from raycap.data.cache import DatasetIndex
from raycap.data.samples import SPLITS
from raycap.metrics.verdict import Finding, verdict
from raycap.models.base import CaptionModel
from raycap.progress import say
from raycap.storage import Location, fingerprint
from raycap.text.decompose import ParsedCaption
from raycap.training import TrainerState
from raycap.web.attention import Explanation
from raycap.web.dials import MeasuredDials
from raycap.web.report.pages import fill, name_of, without_secrets

Rows = dict[str, str]
_SEAL = "\n<!-- raycap writes this card again until you edit it: {} -->\n"
_HUB_ID = re.compile(r"(?!torchvision/)\w[\w.-]*/[\w.-]+")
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


@dataclass
class Example:
    """A test image."""

    place: int  # In the test set.
    is_explained: bool  # Whether it gets attention maps and examples of the dials.
    name: str = ""
    caption: str | None = None  # As it was scored.
    before: str | None = None  # The pretrained model's, before training.
    cider: float | None = None
    references: list[str] = field(default_factory=list)
    parsed: ParsedCaption | None = None
    image: Image.Image | None = None
    explanation: Explanation | None = None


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
    choice: dict[str, Any] | None = None  # Why raycap chose the recipe, if it did.
    start: dict[str, Any] = field(default_factory=dict)  # start.json
    index: DatasetIndex | None = None
    model: CaptionModel | None = None
    decoding: DecodeConfig | None = None  # The model's, as they are now.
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
        return self.decoding

    @property
    def scores_are_stale(self) -> bool:
        return bool(self.decoding and self.decoding != self.scored_decoding)

    @property
    def keeps_start(self) -> bool:
        return bool(self.start.get("kept"))

    @property
    def differs_from_before(self) -> bool:
        """Whether the scores hold another model's, from before training."""
        return "before" in (self.scores or {}) and not self.keeps_start

    def verdict(self) -> list[Finding]:
        return verdict(self.scores or {"start": self.start})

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
            if index.copies.images:
                counts["Pictures with copies"] = index.copies.pictures
                counts["Copies left out"] = index.copies.left_out
            rows = {label: f"{count:,}" for label, count in counts.items()}
        if share := self.config.audit.drop:  # Then `problems` also lists dropped captions.
            return rows | {"Training captions dropped": f"the worst {100 * share:g}%"}
        return rows | {"Problems in the data": f"{len(self.problems):,}"}

    def model_rows(self) -> Rows:
        encoder = self.config.encoder
        tuned = not self.keeps_start and any(x.tunes_encoder for x in self.config.training.phases)
        origin = "pretrained" if encoder.pretrained else "random"
        crop = f", cropped to {encoder.size}" if encoder.resize else ""
        rows = {
            "Encoder weights": f"{origin}, {'fine-tuned' if tuned else 'frozen'}",
            "Input": f"squashed to {encoder.resize or encoder.size} px{crop}",
        }
        rows |= self.model.describe().rows if self.model else {}
        if self.keeps_start:
            rows["Trained weights"] = "none by this run"
        return rows

    def decoding_rows(self, settings: DecodeConfig) -> Rows:
        """The numeric settings that this model reads."""
        read = settings.model_dump(include=set(self.capabilities.settings))
        return {name: f"{value:g}" for name, value in read.items() if type(value) in (int, float)}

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


def write_card(summary: RunSummary, model: Location) -> None:
    """Write `model/README.md`, unless somebody has edited it, to add a licence for instance."""
    if not summary.model:
        return
    target = model / "README.md"
    if target.exists():
        before = target.read_bytes().decode(errors="replace")
        if before != _sealed(before.rpartition("\n<!--")[0]):
            say(f"{target} was edited, so it stays as it is. Delete it to get a new one.")
            return
    target.write_bytes(_sealed(_card(summary)).encode())


def _sealed(card: str) -> str:
    return card + _SEAL.format(fingerprint(card))


def _card(summary: RunSummary) -> str:
    name, data = _plain(summary.name), _last_name(summary.data)
    base = summary.base_name
    on_hub = _HUB_ID.fullmatch(base) and not Location.of(base).exists()
    dataset_id = re.sub(r"[^\w.-]+", "-", data, flags=re.ASCII)
    results = [
        EvalResult("image-to-text", dataset_id, data, metric, round(value, 4), dataset_split="test")
        for metric, value, _ in summary.score_rows()
    ]
    metadata = ModelCardData(
        library_name="raycap",
        pipeline_tag="image-to-text",
        tags=["image-captioning"],
        base_model=base if on_hub and summary.config.encoder.pretrained else None,
        model_name=name,
        eval_results=results or None,
    )
    is_folder = not on_hub and not base.startswith("torchvision/")
    return fill(
        "card.md",
        run=summary,
        metadata=metadata.to_yaml(),
        name=name,
        data=data,
        encoder=_last_name(base) if is_folder else _plain(base),
    )


def _last_name(place: str) -> str:
    return _plain(without_secrets(place).rstrip("/").rpartition("/")[2])


def _plain(text: str) -> str:
    """Make text safe inside a Markdown code span, and in the metadata."""
    return re.sub(r"[^\w .,*{}/+=-]|-(?=--)", "_", text).strip() or "_"
