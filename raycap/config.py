"""Every setting of a run, as one typed tree. docs/configuration.md describes each."""

import contextlib
import difflib
import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from raycap.errors import RaycapError

Count = Annotated[int, Field(ge=1)]
Beam = Annotated[int, Field(ge=1, le=100)]
Positive = Annotated[float, Field(gt=0)]
Part = Literal["skeleton", "attributes", "scaffold", "encoder"]
ParserName = Literal["chunker", "stanza", "corenlp", "corenlp-sr"]
Probability = Annotated[float, Field(ge=0, le=1)]
Pixels = Annotated[int, Field(ge=16, le=2048)]


def _fraction_or_count(value: float) -> float:
    if value >= 1 and not value.is_integer():
        raise ValueError(f"{value} is neither a fraction below 1 nor a whole number of images.")
    return value


Share = Annotated[float, Field(gt=0), AfterValidator(_fraction_or_count)]
DataFormat = Literal[
    "coco", "karpathy", "flickr", "stanford", "fscoco", "csv", "tsv", "jsonl", "json", "parquet",
    "txt", "webdataset",
]  # fmt: skip


def _text_encoding(name: str) -> str:
    try:
        b"a".decode(name, "ignore")
    except (LookupError, ValueError):
        raise ValueError(f"'{name}' is no text encoding. Try cp1252 or shift_jis.") from None
    return name


def _other_readings(value: Any) -> Iterator[Any]:
    """What else a person may mean: 1e3 for 1000, Flat for flat, and 1,3 or 3 for a list."""
    if isinstance(value, str):
        if re.fullmatch(r"[\d.]+e[-+]?\d+", value, re.IGNORECASE):
            with contextlib.suppress(ValueError):
                yield float(value)
        yield value.strip().lower()
        # 0,5 may be a decimal comma.
        if not re.fullmatch(r"-?0,\d+", value):
            yield [part.strip() for part in value.split(",")]
    elif isinstance(value, int | float):
        yield [value]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        for key in values if isinstance(values, dict) else ():
            if key not in cls.model_fields:
                nearest = difflib.get_close_matches(str(key), cls.model_fields, n=1, cutoff=0.5)
                choices = f"Valid names: {', '.join(cls.model_fields)}"
                hint = f"Did you mean '{nearest[0]}'?" if nearest else choices
                raise ValueError(f"unknown setting '{key}'. {hint}")
        return values

    @field_validator("*", mode="wrap")
    @classmethod
    def _as_typed(cls, value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        try:
            return validate(value)
        except ValidationError:
            for reading in _other_readings(value):
                with contextlib.suppress(ValidationError):
                    return validate(reading)
            raise

    @classmethod
    def checked(cls, values: Any, source: str) -> Self:
        """Validate `values`, blaming `source` for what is wrong with them."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            first = error.errors()[0]
            cause = first["msg"].removeprefix("Value error, ")
            if first["type"] != "value_error":
                cause += f" (got {first['input']!r})"
            place = ".".join(map(str, first["loc"]))
            raise RaycapError(": ".join(filter(None, [source, place, cause]))) from None


class DataConfig(Section):
    images: str | None = None
    val: Share | None = None
    test: Share | None = None
    group: str | None = None
    shard_size: Count | None = None
    format: DataFormat | None = None
    encoding: Annotated[str, AfterValidator(_text_encoding)] | None = None
    image_column: str | None = None
    caption_column: Annotated[list[str], Field(min_length=1)] | None = None
    split_column: str | None = None
    prefix_keys: bool | None = None
    follow_links: bool = False
    max_rejected: Probability | None = None
    skip_damaged: bool = False


class TextConfig(Section):
    parser: ParserName = "chunker"
    parser_model: str | None = None
    distill: Annotated[int, Field(ge=100)] | None = None
    skeleton_threshold: Count = 5
    attribute_threshold: Count = 3

    @model_validator(mode="after")
    def _distilling_needs_a_teacher(self) -> Self:
        if self.distill and self.parser == "chunker":
            raise ValueError("distill needs a parser other than chunker. Set it to null.")
        return self


class EncoderConfig(Section):
    name: str = "facebook/dinov2-small"
    pretrained: bool = True
    size: Pixels = 224
    resize: Pixels | None = None
    grid: Count = 7
    stage: int | None = None
    output: Literal["grid", "classifier"] = "grid"
    keep_lines: bool = False

    @model_validator(mode="after")
    def _the_crop_fits(self) -> Self:
        if self.resize and self.resize < self.size:
            raise ValueError(f"a crop of size {self.size} does not fit in resize {self.resize}.")
        return self


class ModelConfig(Section):
    decoder: Literal["skeleton", "flat"] = "skeleton"
    level: Literal["sentence", "paragraph"] = "sentence"
    projection: Count | None = 384
    positions: bool = False
    embedding: Count = 256
    hidden: Count = 512
    attention: Count | None = 256
    image_input: Literal["word", "state"] = "word"
    deep_output: bool = False
    attribute_hidden: Count = 256
    attribute_state: Literal["previous", "current", "final"] = "current"
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.4

    @model_validator(mode="after")
    def _topics_attend(self) -> Self:
        if self.level == "paragraph" and self.attention is None:
            raise ValueError("a paragraph's topic LSTM needs attention, which is set to null.")
        return self


class Phase(Section):
    name: Annotated[str, Field(pattern=r"^[\w-]+$")] = "joint"
    trains: Annotated[list[Part], Field(min_length=1)] = ["skeleton", "attributes"]
    objective: Literal["cross_entropy"] = "cross_entropy"
    features: Literal["cached", "live"] = "cached"
    post_word: bool = False
    topic_weight: Positive = 1.0
    word_weight: Positive = 1.0
    optimizer: Literal["adam", "adagrad", "sgd"] = "adam"
    learning_rate: Positive = 2e-3
    encoder_learning_rate: Positive = 1e-5
    decay: Annotated[float, Field(gt=0, le=1)] = 0.8
    decay_patience: Count | None = None
    halve_on_plateau: bool = False
    clip: Positive = 1.0
    epochs: Count = 12
    patience: Count = 3

    @property
    def is_scaffold(self) -> bool:
        """It trains a flat LSTM that serves to fine-tune the encoder, and is then dropped."""
        return "scaffold" in self.trains

    @property
    def tunes_encoder(self) -> bool:
        return "encoder" in self.trains

    @property
    def trains_attributes_alone(self) -> bool:
        return set(self.trains) == {"attributes"}

    @model_validator(mode="after")
    def _its_parts_go_together(self) -> Self:
        if self.post_word and not self.trains_attributes_alone:
            raise ValueError(
                "post_word is affordable only with the Skel-LSTM frozen. "
                "Put it in a later phase with `trains: [attributes]`."
            )
        if self.is_scaffold and {"skeleton", "attributes"} & set(self.trains):
            raise ValueError("the scaffold trains alone or with the encoder.")
        if self.tunes_encoder and not {"scaffold", "skeleton"} & set(self.trains):
            raise ValueError("the encoder trains together with the scaffold or the skeleton.")
        if self.tunes_encoder and self.features != "live":
            raise ValueError("training the encoder needs `features: live`.")
        return self


class TrainConfig(Section):
    batch_size: Count | None = None
    max_words: Count = 30
    validation_images: Count = 5000
    select_by: Literal["CIDEr", "Bleu_1", "Bleu_2", "Bleu_3", "Bleu_4", "ROUGE_L"] = "CIDEr"
    start_from: str | None = None
    phases: Annotated[list[Phase], Field(min_length=1)] = [Phase()]

    def images_per_step(self, images: int) -> int:
        """By default 32, and fewer for a small set, whose epochs would otherwise be a few steps."""
        return self.batch_size or min(max(images // 32, 4), 32)


class DecodeConfig(Section):
    """How captions are searched for. A flat model reads the skeleton's settings."""

    skeleton_beam: Beam = 5
    skeleton_gamma: float = 0.1
    skeleton_words: Annotated[int, Field(ge=1, le=200)] = 16
    attribute_beam: Beam = 2
    attribute_gamma: float = 0.9
    attribute_words: Annotated[int, Field(ge=0, le=50)] = 5
    stop_threshold: Probability = 0.5
    sentences: Annotated[int, Field(ge=1, le=50)] = 6

    def updated(self, **settings: float | None) -> "DecodeConfig":
        given = {name: value for name, value in settings.items() if value is not None}
        return DecodeConfig.checked(self.model_dump() | given, "decoding settings")


class TuneConfig(Section):
    skeleton_beam: Annotated[list[Beam], Field(min_length=1)] = [1, 3, 5]
    skeleton_gamma: Annotated[list[float], Field(min_length=1)] = [0.1, 0.4, 0.7, 1.0]
    attribute_beam: Annotated[list[Beam], Field(min_length=1)] = [1, 2]
    attribute_gamma: Annotated[list[float], Field(min_length=1)] = [0.0, 0.5, 0.9, 1.3]
    stop_threshold: Annotated[list[Probability], Field(min_length=1)] = [0.3, 0.5, 0.7]


class EvaluateConfig(Section):
    """These may change when a run resumes, which then scores again."""

    java: bool = True
    time_limit: Positive | None = None


class ResourceConfig(Section):
    """How the work is spread. These may change when a run resumes; null picks by the cluster."""

    workers: Count | None = None
    min_workers: Count = 1
    restarts: Annotated[int, Field(ge=0)] = 10
    wait_seconds: Positive = 1800.0
    parsers: Count | None = None
    encoders: Count | None = None
    gpu: bool | None = None
    checkpoint_seconds: Annotated[float, Field(ge=0)] = 60.0


class TrackingConfig(Section):
    """Where curves and trials go besides TensorBoard. These may change when a run resumes."""

    mlflow: str | None = None
    wandb: str | None = None

    @model_validator(mode="after")
    def _holds_no_secret(self) -> Self:
        if re.search(r"(^https?://|//[^/]*:)[^/]*@|[?&]\w*(password|token)=", self.mlflow or ""):
            raise ValueError(
                "mlflow: a password here would be stored with the run. "
                "Put it in MLFLOW_TRACKING_PASSWORD."
            )
        return self


class Config(Section):
    seed: Annotated[int, Field(ge=0)] = 0
    data: DataConfig = DataConfig()
    text: TextConfig = TextConfig()
    encoder: EncoderConfig = EncoderConfig()
    model: ModelConfig = ModelConfig()
    train: TrainConfig = TrainConfig()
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
        return self
