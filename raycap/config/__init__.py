"""Every setting of a run, as one typed tree. `make docs` copies the docstrings into the manual."""

import re
from dataclasses import dataclass, replace
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from raycap.config.data import AuditConfig, DataConfig, TextConfig
from raycap.config.decoding import DecodeConfig, EvaluateConfig, Grid, Prompt, TuneConfig
from raycap.config.model import (
    DEFAULT_FAMILY,
    AnyModelConfig,
    Capabilities,
    Dial,
    EncoderConfig,
    ModelConfig,
    WordCounts,
)
from raycap.config.search import SearchConfig
from raycap.config.section import Checked, Count, Ignored, Positive, Section, Share, ignored_if
from raycap.config.training import Phase, TrainConfig


class ResourceConfig(Section):
    """How the work is spread. These may change when a run resumes; null picks by the cluster."""

    workers: Count | None = None
    """Training workers. Null: as many as make a step faster, up to one per GPU, or 4 without
    GPUs."""
    min_workers: Count = 1
    """Fewest workers to train with while nodes are missing"""
    restarts: Annotated[int, Field(ge=0)] = 10
    """Maximum restarts after a training worker dies"""
    wait_seconds: Positive = 1800.0
    """How long a stage waits for nodes before the run fails"""
    parsers: Count | None = None
    """Processes that parse captions. Null: one per CPU, up to 8 for the chunker."""
    encoders: Count | None = None
    """Processes that encode images. Null: one per GPU, or else one per CPU."""
    gpu: bool | None = None
    """True requires GPUs, and false avoids them. Null: use them if there are any."""
    checkpoint_seconds: Annotated[float, Field(ge=0)] = 60.0
    """Seconds between checkpoints within an epoch"""


class TrackingConfig(Section):
    """Where curves and trials go besides TensorBoard. These may change when a run resumes."""

    mlflow: str | None = None
    """MLflow tracking URI to send training curves and trials to"""
    wandb: str | None = None
    """Weights & Biases project to send them to"""

    @model_validator(mode="after")
    def _holds_no_secret(self) -> Self:
        if re.search(r"(^https?://|//[^/]*:)[^/]*@|[?&]\w*(password|token)=", self.mlflow or ""):
            raise ValueError(
                "mlflow: a password here would be stored with the run. "
                "Put it in MLFLOW_TRACKING_PASSWORD."
            )
        return self


@dataclass(frozen=True)
class TrainingArguments:
    """The sections of the config that decide a model's weights."""

    seed: int
    text: TextConfig
    model: ModelConfig
    train: TrainConfig
    decode: DecodeConfig  # Validation decodes with it, and so picks the epoch.

    @property
    def phases(self) -> list[Phase]:
        """The phases of `train.phases` that have epochs and apply to this model."""
        return self.model.select_phases([phase for phase in self.train.phases if phase.epochs])

    def of_phase(self, phase: Phase) -> Self:
        changes = self.model.scaffold(self.text, self.train) if phase.is_scaffold else {}
        return replace(self, **changes)

    def for_key(self) -> dict[str, Any]:
        """The settings for a fingerprint, without the phases and the paths of files."""
        return {
            "seed": self.seed,
            "text": self.text.for_key(exclude={"parser_model"}),
            "model": self.model.for_key(),
            "train": self.train.for_key(exclude={"phases", "start_from"}),
            "decode": self.decode.for_key(),
        }


class Config(Section):
    seed: Annotated[int, Field(ge=0)] = 0
    """Seeds the initial weights, the order of images and dropout, but not the splits"""
    data: DataConfig = DataConfig()
    audit: AuditConfig = AuditConfig()
    text: TextConfig = TextConfig()
    encoder: EncoderConfig = EncoderConfig()
    model: AnyModelConfig = Field(default_factory=dict, validate_default=True)
    train: TrainConfig = TrainConfig()
    search: SearchConfig = SearchConfig()
    decode: DecodeConfig = DecodeConfig()
    tune: TuneConfig = TuneConfig()
    evaluate: EvaluateConfig = EvaluateConfig()
    resources: ResourceConfig = ResourceConfig()
    tracking: TrackingConfig = TrackingConfig()

    @property
    def training(self) -> TrainingArguments:
        return TrainingArguments(self.seed, self.text, self.model, self.train, self.decode)

    def trial_settings(self) -> list[dict[str, Any]]:
        """What each trial of the hyperparameter search changes, by dotted name."""
        return self.search.draws(self.seed, self.model) if self.search.space else []

    def ignored_settings(self) -> Ignored:
        """The settings without effect, by dotted name, whatever the data and the cluster."""
        encoder, kind = self.encoder, self.model.capabilities.kind
        unread = DecodeConfig.model_fields.keys() - self.model.capabilities.settings - {"plain"}
        tuned = unread & TuneConfig.model_fields.keys()
        names = [f"decode.{x}" for x in unread] + [f"tune.{x}" for x in tuned]
        pooling = "encoder.grid", "encoder.stage"
        search = "search.trials", "search.grace", "search.reduction"
        drafts = "data.drafts_keep", "data.drafts_images"
        found = (
            dict.fromkeys(names, f"a {kind} has no such decoding setting")
            | ignored_if(encoder.output == "classifier", "class scores have no grid", *pooling)
            | ignored_if(encoder.output == "embedding", "an embedding has no grid", "encoder.grid")
            | ignored_if(not self.search.space, "search.space is empty", *search)
            | ignored_if(not self.audit.drop, "audit.drop is 0", "audit.model")
            | ignored_if(not self.data.drafts, "data.drafts is not set", *drafts)
            | ignored_if(not self.tune.words, "tune.words is not set", "tune.words_within")
            | ignored_if(not self.evaluate.java, "evaluate.java is false", "evaluate.time_limit")
        )
        for number, phase in enumerate(self.train.phases):
            if phase in self.training.phases:
                in_phase = phase.ignored_settings() | self.model.ignored_in_phase(phase)
            elif not phase.epochs:
                in_phase = dict.fromkeys(Phase.model_fields.keys() - {"epochs"}, "`epochs` is 0")
            else:
                in_phase = dict.fromkeys(Phase.model_fields, f"a {kind} skips this phase")
            found |= {f"train.phases.{number}.{name}": why for name, why in in_phase.items()}
        return found | self.model.ignored_settings()

    @model_validator(mode="after")
    def _check_phases(self) -> Self:
        phases = self.train.phases
        if len({phase.name for phase in phases}) < len(phases):
            raise ValueError("train.phases: each phase needs a name of its own.")
        self.model.check_phases(self.train)
        if all(phase.is_scaffold for phase in self.training.phases):
            raise ValueError("train.phases: every phase that would train the model has 0 epochs.")
        if phases[-1].is_scaffold or phases != sorted(phases, key=lambda p: not p.is_scaffold):
            raise ValueError("train.phases: the scaffold's phases must come first.")
        for n, phase in enumerate(phases):
            if phase.tunes_encoder and phase.features != "live":
                raise ValueError(f"train.phases.{n}: training the encoder needs `features: live`.")
        return self

    @model_validator(mode="after")
    def _check_searches(self) -> Self:
        if self.decode.top_p:
            raise ValueError(
                "decode.top_p: a run is tuned and scored by beam search. "
                "Sample when you caption, with --top-p."
            )
        for name in self.decode.constraints:
            raise ValueError(
                f"decode.{name}: a run is tuned and scored without constraints. "
                f"Give it when you caption, with --{name.replace('_', '-')}."
            )
        if self.search.space and any(phase.tunes_encoder for phase in self.train.phases):
            raise ValueError(
                "search.space: trials cannot fine-tune the encoder, as each would need features "
                "of its own. Fine-tune in another run, and name that in train.start_from."
            )
        return self
