"""Settings for the image encoder and for every family of models, and what a model can do."""

import pkgutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import entry_points
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, SerializeAsAny, model_validator

from raycap.config.data import TextConfig
from raycap.config.decoding import DecodeConfig, Grid, TuneConfig
from raycap.config.section import Count, Ignored, Section
from raycap.config.training import Phase, TrainConfig
from raycap.migrations import WHEN_ABSENT

DEFAULT_FAMILY = "skeleton_key"
ENTRY_POINT_GROUP = "raycap.families"
# Not entry points, because a Ray job uploads raycap without installing it.
_BUILT_IN = {
    DEFAULT_FAMILY: "raycap.models.skeleton_key.config:SkeletonKeyConfig",
    "vlm": "raycap.models.vlm.config:VLMConfig",
}
WordCounts = Mapping[str, Mapping[str, int]]  # As DatasetIndex.word_counts.
Pixels = Annotated[int, Field(ge=16, le=2048)]
DEFAULT_ENCODER = "facebook/dinov2-small"
MOST_WORD_VECTORS = 4096  # The commonest words, for `model.word_cosines`.
_PATCHES_AT_196_PX = 14  # Along each side.


def _is_default_encoder(settings: dict[str, Any]) -> bool:
    """What int8 and a smaller input cost in CIDEr was measured on this encoder alone."""
    return settings.get("name") == DEFAULT_ENCODER


def _default_size(settings: dict[str, Any]) -> int:
    needs_more = settings.get("resize") or settings.get("grid", 0) > _PATCHES_AT_196_PX
    return 196 if _is_default_encoder(settings) and not needs_more else 224


class EncoderConfig(Section):
    left_out_of_keys = WHEN_ABSENT["encoder"] | {
        "resize": None,
        "output": "grid",
        "keep_lines": False,
    }

    name: str = DEFAULT_ENCODER
    """`timm/NAME`, `torchvision/NAME`, or a transformers model's id or folder"""
    pretrained: bool = True
    """False: fixed random weights, for tests"""
    grid: Count = 7
    """Average-pool larger feature maps to `grid` × `grid` locations"""
    resize: Pixels | None = None
    """Resize to this, then crop to `size`: randomly with `features: live`, otherwise in the
    centre"""
    size: Pixels = Field(default_factory=_default_size)
    """Side of the square that images are resized to, in pixels. 224 with another encoder, `resize`,
    or a `grid` over 14."""
    pooled: bool = False
    """Add the encoder's embedding of the whole image to every location"""
    bf16: bool = False
    """Encode in bf16 on a CPU that has it, as a GPU always does"""
    int8: bool = Field(default_factory=_is_default_encoder)
    """Encode faster, in 8-bit integers, on an x86 CPU. False with another encoder."""
    stage: int | None = None
    """timm only: index of the feature map to use. Null: the last."""
    output: Literal["grid", "embedding", "classifier"] = "grid"
    """What to use: the feature `grid`, the whole image's `embedding`, or the `classifier` scores
    (timm and torchvision only)"""
    keep_lines: bool = False
    """For sketches: thicken thin lines before resizing"""

    @model_validator(mode="after")
    def _the_crop_fits(self) -> Self:
        if self.resize and self.resize < self.size:
            raise ValueError(f"a crop of size {self.size} does not fit in resize {self.resize}.")
        return self


@dataclass(frozen=True)
class Dial:
    """A decoding setting that makes captions longer as it rises."""

    label: str
    low: str  # What the two ends of its slider mean.
    high: str
    symbol: str = "γ"
    min: float = -4  # The slider's range.
    max: float = 4
    step: float = 0.1
    # How far Tune may move it to reach `tune.words`. The server does not show it.
    limits: Annotated[tuple[float, float], Field(exclude=True)] = (-20, 20)


@dataclass(frozen=True)
class Capabilities:
    """What a model can do. Tune, the server and the report read this, and not its class."""

    kind: str  # As in "flat paragraph captioner".
    settings: frozenset[str]  # The fields of DecodeConfig that it reads.
    dials: dict[str, Dial] = field(default_factory=dict)  # By setting.
    dial_examples: tuple[dict[str, float], ...] = ()  # Settings that the report shows side by side.
    attributes: bool = False  # Whether its captions tell attributes from skeleton words.
    attention: bool = False  # Whether its captions come with attention maps.
    pretrained: bool = False  # Whether it captions before training, so that both can be scored.


class ModelConfig(Section):
    """The `model` section. Each family subclasses it, and adds its own settings.

    Its methods answer what must be known before a model exists, so a subclass imports no torch.
    """

    model_path: ClassVar[str]  # The family's CaptionModel, as "module:Class".
    files: ClassVar[tuple[str, ...]] = ("decoder.safetensors",)  # In `model/`, the weights first.
    # The family's defaults for other sections, by dotted name, where they differ from the fields'.
    other_defaults: ClassVar[dict[str, Any]] = {}

    family: str = DEFAULT_FAMILY
    """`skeleton_key` trains a decoder from scratch, and `vlm` fine-tunes a pretrained
    vision-language model"""
    level: Literal["sentence", "paragraph"] = "sentence"
    """Whether a caption is a `sentence` or a `paragraph`"""

    @property
    def capabilities(self) -> Capabilities:
        raise NotImplementedError

    @property
    def untrained_decoding(self) -> DecodeConfig:
        """With `capabilities.pretrained`: how the model captions before it is trained."""
        return DecodeConfig()

    def base_name(self, encoder: EncoderConfig) -> str:
        """The published model that it builds on."""
        return encoder.name

    def select_phases(self, phases: list[Phase]) -> list[Phase]:
        """The phases of `train.phases` that apply to this model."""
        return phases

    def check_phases(self, train: TrainConfig) -> None:
        """Raise ValueError if they cannot train this model."""

    def ignored_settings(self) -> Ignored:
        """The settings that it ignores, by dotted name, but not in `decode`, `tune` or a phase."""
        return {}

    def ignored_in_phase(self, phase: Phase) -> Ignored:
        """The settings of that phase which this model ignores."""
        return {}

    def for_data(self, text: TextConfig, word_counts: WordCounts) -> Self:
        """A copy with the settings that the training captions decide."""
        return self

    def changes_for_data(
        self, text: TextConfig, word_counts: WordCounts
    ) -> tuple[dict[str, Any], str]:
        """Other sections' settings that a new run changes to suit its captions, and a message."""
        return {}, ""

    def changes_for_size(self, text: TextConfig, word_counts: WordCounts) -> dict[str, Any]:
        """The settings that a new model changes to suit the amount of text, by dotted name."""
        return {}

    def lengths_needed(self, captions: Sequence[Any]) -> dict[str, int]:
        """The limits on length, by dotted name, that these ParsedCaptions need at least."""
        return {}

    def positions_an_image(self, shape: tuple[int, int], words: float) -> float:
        """How often the model's weights are applied to an image whose captions have `words`."""
        return words

    def check_data(self, text: TextConfig, word_counts: WordCounts) -> list[str]:
        """Warnings about the training captions. Raises RaycapError if nothing can be learnt."""
        return []

    def scaffold(self, text: TextConfig, train: TrainConfig) -> dict[str, Any]:
        """The sections that differ for the temporary model that a scaffold phase trains."""
        return {}

    def trained_parts(self, phase: Phase) -> list[str]:
        """What the phase trains, as the report says it."""
        return ["decoder", "encoder"] if phase.tunes_encoder else ["decoder"]

    def partial_scores(self, phases: list[Phase]) -> str | None:
        """If the last of `phases` is validated on less than whole captions: on what."""
        return None

    def ignored_in_transfer(self, source: Self) -> set[str]:
        """The settings in which a `train.start_from` model of this family may differ."""
        return set()

    def search_space(self, tune: TuneConfig, decode: DecodeConfig) -> tuple[Grid, Grid]:
        """What varies between Tune's trials, and within each, by `CaptionModel.generate_grid`."""
        return tune.grid(self.capabilities.settings), {}


def _of_its_family(values: Any) -> Any:
    """A model's files name a family, never code to import."""
    if not isinstance(values, dict):
        return values
    name, known = str(values.get("family", DEFAULT_FAMILY)), _BUILT_IN
    if name not in known:
        known = {found.name: found.value for found in entry_points(group=ENTRY_POINT_GROUP)} | known
    if name not in known:
        raise ValueError(f"no family '{name}' is installed. Choose from: {', '.join(known)}.")
    return pkgutil.resolve_name(known[name]).model_validate(values)


AnyModelConfig = Annotated[SerializeAsAny[ModelConfig], BeforeValidator(_of_its_family)]
