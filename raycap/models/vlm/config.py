"""The family's `model` settings, and what follows from them."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field

from raycap.config import (
    Capabilities,
    Count,
    DecodeConfig,
    Dial,
    EncoderConfig,
    Grid,
    Ignored,
    ModelConfig,
    Phase,
    Prompt,
    Share,
    TextConfig,
    TrainConfig,
    TuneConfig,
    WordCounts,
)
from raycap.config.decoding import CONSTRAINTS, MOST_TOKENS, PLAIN_BEAM_SEARCH
from raycap.text.decompose import ParsedCaption
from raycap.text.word_counts import is_english

DEFAULT_MAX_TOKENS = 64
_SETTINGS = frozenset(
    {"skeleton_beam", "skeleton_gamma", "sentences", "max_tokens", "prompt"}
    | {"no_repeat", "top_p", "temperature"}
    | CONSTRAINTS
)
_GAMMA_PAIRS = ((-1.0, -1.0), (1.5, -1.0), (-1.0, 1.5), (1.5, 1.5))
_LENGTH_GAMMAS = (-1.0, 0.5, 1.5)
_UNUSED_IN_PHASES = ("trains", "features", "post_word", "scheduled_sampling")


class VLMConfig(ModelConfig):
    model_path = "raycap.models.vlm.model:VLM"
    files = ("adapter.safetensors", "roles.json")
    # int8 costs a vlm some CIDEr, and a language model seldom repeats itself. It reads none of
    # the settings for vocabularies and attributes, but stored keys hold these values.
    other_defaults: ClassVar[dict[str, Any]] = {
        "encoder.size": 224,
        "encoder.int8": False,
        "text.language": "en",
        "text.written": False,
        "text.rare_words": False,
        "train.select_by": "CIDEr",
        "decode.attribute_words": 5,
        "decode.no_repeat": 0,
        "decode.repeat_penalty": 0.0,
    }

    name: str = "HuggingFaceTB/SmolVLM-256M-Instruct"
    """The base model: a Hugging Face id, as `owner/name[@revision]`, or a folder"""
    prompt: Prompt | None = None
    """The instruction that comes with each image. Null: a request for one sentence, or the model's
    own prompt."""
    rank: Annotated[int, Field(ge=0, le=1024)] = 16
    """Rank of the LoRA adapters, the small matrices that learn while the base model stays frozen"""
    alpha: Count | None = None
    """LoRA's α. Null: twice the rank."""
    dropout: Share = 0.0
    """LoRA's dropout"""
    dials: Literal["auto", "both", "length"] = "auto"
    """`both`, or only one for the `length`. `auto`: both for English, or with a parser for the
    language."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """`float32` or `bfloat16`, for the frozen weights. `auto`: the latter from a billion weights
    on, or where the CPU is faster in it."""
    gradient_checkpointing: bool = False
    """Recompute activations in the backward pass, which saves memory and costs time"""
    processor: dict[str, Any] = {}  # noqa: RUF012  pydantic copies it.
    """Settings of the model's image processor, such as `{do_image_splitting: true}`"""
    fast: bool = True
    """False: use transformers' own slower code, from pixels, instead of cached image tokens"""

    @property
    def capabilities(self) -> Capabilities:
        kind = "vision-language captioner"
        if self.dials == "length":
            dials = {"skeleton_gamma": Dial("Length", "shorter", "longer", min=-2, max=2)}
            examples = tuple({"skeleton_gamma": gamma} for gamma in _LENGTH_GAMMAS)
            return Capabilities(kind, _SETTINGS, dials, examples, pretrained=True)
        dials = {
            "skeleton_gamma": Dial("Objects", "fewer things", "more things", min=-2, max=2),
            "attribute_gamma": Dial("Detail", "plain", "richly described", min=-2, max=2),
        }
        examples = tuple({"skeleton_gamma": s, "attribute_gamma": a} for s, a in _GAMMA_PAIRS)
        settings = _SETTINGS | {"attribute_gamma"}
        return Capabilities(kind, settings, dials, examples, attributes=True, pretrained=True)

    @property
    def untrained_decoding(self) -> DecodeConfig:
        """Left alone, an instruction-tuned model writes paragraphs."""
        return PLAIN_BEAM_SEARCH.updated(
            skeleton_gamma=0, attribute_gamma=0, sentences=1, max_tokens=DEFAULT_MAX_TOKENS
        )

    def base_name(self, encoder: EncoderConfig) -> str:
        return self.name

    def for_data(self, text: TextConfig, word_counts: WordCounts) -> Self:
        if self.dials != "auto":
            return self
        parsed = text.has_own_parser or is_english(word_counts)
        return self.model_copy(update={"dials": "both" if parsed else "length"})

    def lengths_needed(self, captions: Sequence[ParsedCaption]) -> dict[str, int]:
        """A tokenizer seldom needs more than a token for two bytes."""
        longest = max((len(caption.text.encode()) for caption in captions), default=0)
        return {"train.max_words": min(longest // 2, MOST_TOKENS)}

    def positions_an_image(self, shape: tuple[int, int], words: float) -> float:
        return shape[0] + words

    def check_phases(self, train: TrainConfig) -> None:
        if not self.rank:
            raise ValueError("model.rank: with 0, nothing would learn.")
        for number, phase in enumerate(train.phases):
            for name in _UNUSED_IN_PHASES:
                if getattr(phase, name) != getattr(Phase(), name):
                    raise ValueError(
                        f"train.phases.{number}.{name}: does not apply to the vlm family, which "
                        "trains LoRA on cached features. Start from `--recipe vlm`."
                    )

    def ignored_settings(self) -> Ignored:
        read = {"size", "pretrained", "int8"}
        encoder = (f"encoder.{x}" for x in EncoderConfig.model_fields.keys() - read)
        thresholds = "text.skeleton_threshold", "text.attribute_threshold"
        found = dict.fromkeys(encoder, "a vlm has the vision tower and processor of model.name")
        found |= dict.fromkeys(thresholds, "a vlm has its own tokenizer")
        spelling = "text.written", "text.rare_words"
        return found | dict.fromkeys(spelling, "a vlm learns captions as they were written")

    def ignored_in_phase(self, phase: Phase) -> Ignored:
        return dict.fromkeys(
            ("topic_weight", "word_weight"), "a vlm has one loss, without a weight"
        )

    def check_data(self, text: TextConfig, word_counts: WordCounts) -> list[str]:
        if self.dials != "auto" or self.for_data(text, word_counts).dials == "both":
            return []
        return [
            "The captions do not look English, and no parser knows their language. They are "
            "learned as written, and one dial, --skeleton-gamma, steers their length. For good "
            "grammar, model.name should be a model that was pretrained in that language."
        ]

    def trained_parts(self, phase: Phase) -> list[str]:
        return ["LoRA adapters"]

    def ignored_in_transfer(self, source: Self) -> set[str]:
        return {"prompt", "dropout", "dials", "gradient_checkpointing"}

    def search_space(self, tune: TuneConfig, decode: DecodeConfig) -> tuple[Grid, Grid]:
        """A trial reads each image once, which is half the cost, for all its values of one γ."""
        settings = self.capabilities.settings
        if self.dials == "length":  # Or there would be one trial, and one busy worker.
            return tune.grid(settings), {}
        return tune.grid(settings - {"skeleton_gamma"}), tune.grid({"skeleton_gamma"})
