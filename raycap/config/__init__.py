"""Every setting of a run, as one typed tree. `make docs` copies the docstrings into the manual."""

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from raycap.config.arguments import TrainingArguments
from raycap.config.audit import AuditConfig
from raycap.config.capabilities import Capabilities, Dial
from raycap.config.data import DataConfig, TextConfig
from raycap.config.decoding import DecodeConfig, EvaluateConfig, Grid, Prompt, TuneConfig
from raycap.config.model import (
    DEFAULT_FAMILY,
    AnyModelConfig,
    EncoderConfig,
    ModelConfig,
    WordCounts,
)
from raycap.config.running import ResourceConfig, TrackingConfig
from raycap.config.search import SearchConfig
from raycap.config.section import (
    Checked,
    Count,
    Ignored,
    Positive,
    Section,
    Share,
    ignored_if,
)
from raycap.config.training import Phase, TrainConfig


class Config(Section):
    seed: Annotated[int, Field(ge=0)] = 0
    """Initial weights, order and dropout. Splits do not depend on it."""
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
        """By their dotted names. What depends on the data or the cluster is not known here."""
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
            | ignored_if(not self.search.space, "search.space is empty", *search)
            | ignored_if(not self.audit.drop, "audit.drop is 0", "audit.model")
            | ignored_if(not self.data.drafts, "data.drafts is not set", *drafts)
            | ignored_if(not self.tune.words, "tune.words is not set", "tune.words_within")
            | ignored_if(not self.evaluate.java, "evaluate.java is false", "evaluate.time_limit")
        )
        for number, phase in enumerate(self.train.phases):
            own = phase.ignored_settings() | self.model.ignored_in_phase(phase)
            if phase not in self.training.phases:
                own = dict.fromkeys(Phase.model_fields, f"a {kind} skips this phase")
            found |= {f"train.phases.{number}.{name}": why for name, why in own.items()}
        return found | self.model.ignored_settings()

    @model_validator(mode="after")
    def _check_phases(self) -> Self:
        phases = self.train.phases
        if len({phase.name for phase in phases}) < len(phases):
            raise ValueError("train.phases: each phase needs a name of its own.")
        self.model.check_phases(self.train)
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
