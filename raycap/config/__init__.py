"""Every setting of a run, as one typed tree. `make docs` copies the docstrings into the manual."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from raycap.config.data import DataConfig, TextConfig
from raycap.config.decoding import DecodeConfig, EvaluateConfig, TuneConfig
from raycap.config.model import EncoderConfig, ModelConfig
from raycap.config.running import ResourceConfig, TrackingConfig
from raycap.config.search import SearchConfig
from raycap.config.section import ADDED, Count, Positive, Section
from raycap.config.training import Phase, TrainConfig

__all__ = [
    "Config",
    "Count",
    "DataConfig",
    "DecodeConfig",
    "EncoderConfig",
    "EvaluateConfig",
    "ModelConfig",
    "Phase",
    "Positive",
    "ResourceConfig",
    "Section",
    "TextConfig",
    "TrackingConfig",
    "TuneConfig",
]


class Config(Section):
    seed: Annotated[int, Field(ge=0)] = 0
    """Initial weights, order and dropout. Splits do not depend on it."""
    data: DataConfig = DataConfig()
    text: TextConfig = TextConfig()
    encoder: EncoderConfig = EncoderConfig()
    model: ModelConfig = ModelConfig()
    train: TrainConfig = TrainConfig()
    search: Annotated[SearchConfig, ADDED] = SearchConfig()
    decode: DecodeConfig = DecodeConfig()
    tune: TuneConfig = TuneConfig()
    evaluate: EvaluateConfig = EvaluateConfig()
    resources: ResourceConfig = ResourceConfig()
    tracking: TrackingConfig = TrackingConfig()

    @property
    def phases(self) -> list[Phase]:
        """Those that run. A flat model has no attributes, so one list serves it and its rival."""
        flat = self.model.decoder == "flat"
        return [p for p in self.train.phases if not (flat and p.trains_attributes_alone)]

    @model_validator(mode="after")
    def _phases_fit_the_model(self) -> Self:
        phases = self.train.phases
        kept = [phase for phase in phases if not phase.is_scaffold]
        if len({phase.name for phase in phases}) < len(phases):
            raise ValueError("train.phases: each phase needs a name of its own.")
        if not kept or "skeleton" not in kept[0].trains:
            raise ValueError(
                "train.phases: the first phase, after any scaffold, must train the skeleton."
            )
        if phases[-len(kept) :] != kept:
            raise ValueError("train.phases: the scaffold's phases must come first.")
        if self.model.decoder == "skeleton" and "attributes" not in phases[-1].trains:
            raise ValueError(
                "train.phases: the last phase must train the attributes, which depend on the rest."
            )
        if self.model.attention is None and any(phase.post_word for phase in self.phases):
            raise ValueError("train.phases: post_word refines attention, which is set to null.")
        if self.model.sequence != "lstm" and any(phase.post_word for phase in self.phases):
            raise ValueError("train.phases: post_word (Eq. 6) needs `model.sequence: lstm`.")
        return self

    @model_validator(mode="after")
    def _samples_are_worth_scoring(self) -> Self:
        described = {"attributes"} if self.model.decoder == "skeleton" else set()
        trained: set[str] = set()
        for phase in self.phases:
            needed = {"scaffold"} if phase.is_scaffold else {"skeleton"} | described
            if phase.is_self_critical and not (needed <= trained or self.train.start_from):
                raise ValueError(
                    f"train.phases: '{phase.name}' is self_critical, which refines a model that "
                    f"already writes. Train the {' and '.join(sorted(needed - trained))} in an "
                    "earlier phase, or set train.start_from."
                )
            trained.update(phase.trains)
        return self

    @model_validator(mode="after")
    def _the_searches_can_run(self) -> Self:
        if self.decode.top_p:
            raise ValueError(
                "decode.top_p: a run is tuned and scored by beam search. "
                "Sample when you caption, with --top-p."
            )
        if self.search.space and any(phase.tunes_encoder for phase in self.phases):
            raise ValueError(
                "search.space: trials cannot fine-tune the encoder, as each would need features "
                "of its own. Fine-tune in another run, and name that in train.start_from."
            )
        return self
