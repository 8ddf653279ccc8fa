"""Settings for training, and for each of its phases."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from raycap.config.section import Count, Ignored, Positive, Section, Share, ignored_if
from raycap.migrations import WHEN_ABSENT

Part = Literal["skeleton", "attributes", "scaffold", "encoder"]
Metric = Literal["CIDEr", "Pairs", "CIDEr+Pairs", "Bleu_1", "Bleu_2", "Bleu_3", "Bleu_4", "ROUGE_L"]
Epochs = Annotated[float, Field(ge=0)]


class Phase(Section):
    left_out_of_keys = WHEN_ABSENT["phase"]

    name: Annotated[str, Field(pattern=r"^[\w-]+$")] = "joint"
    """The phase's name in checkpoints and curves"""
    trains: Annotated[list[Part], Field(min_length=1)] = ["skeleton", "attributes"]
    """The parts that learn: `skeleton`, `attributes`, `encoder`, or `scaffold`, a temporary flat
    decoder for fine-tuning the encoder"""
    objective: Literal["cross_entropy", "self_critical"] = "cross_entropy"
    """`cross_entropy`, or `self_critical`, which samples captions and rewards those with a higher
    CIDEr"""
    samples: Annotated[int, Field(ge=2, le=100)] = 5
    """Self-critical: captions sampled per image"""
    temperature: Annotated[float, Field(ge=0.01, le=100)] = 0.6
    """Self-critical: sampling temperature"""
    reference_weight: Annotated[float, Field(ge=0)] = 0.05
    """Self-critical: weight of the training captions beside the samples"""
    pairs_weight: Annotated[float, Field(ge=0)] = 0.0
    """Self-critical: weight of the Pairs score in the reward"""
    label_smoothing: Share = 0.0
    """Cross-entropy: label smoothing"""
    scheduled_sampling: Share = 0.0
    """Cross-entropy: fraction of input words that are the model's own predictions, rising from 0 to
    this"""
    features: Literal["cached", "live"] = "cached"
    """`cached` reads stored features. `live` runs the encoder on each batch, which fine-tuning the
    encoder needs."""
    post_word: bool = False
    """Recompute attention after each skeleton word is chosen, for its attributes. Needs `trains:
    [attributes]`."""
    topic_weight: Positive = 1.0
    """Paragraphs: weight of the loss on when to stop"""
    word_weight: Positive = 1.0
    """Weight of the loss on words"""
    optimizer: Literal["adam", "adagrad", "sgd"] = "adam"
    """`adam`, `adagrad` or `sgd`"""
    learning_rate: Positive = 2e-3
    """Initial learning rate of the decoder"""
    encoder_learning_rate: Positive = 1e-5
    """Initial learning rate of the encoder"""
    warmup: Epochs = 0.0
    """Epochs of linear warm-up, such as 0.5"""
    cosine: bool = False
    """Cosine decay to 0 over `epochs`, instead of `decay`"""
    decay: Annotated[float, Field(gt=0, le=1)] = 0.8
    """Multiplies the learning rate after each epoch"""
    decay_patience: Count | None = None
    """Apply `decay` only after this many epochs without a better validation score"""
    halve_on_plateau: bool = False
    """Halve the learning rate once, the first time that validation loss fails to fall"""
    average: Epochs = 0.0
    """Validate and save a moving average of the weights over about this many epochs. 0: off."""
    clip: Positive = 1.0
    """Maximum gradient norm"""
    epochs: Annotated[int, Field(ge=0)] = 12
    """Maximum epochs. 0 skips a self-critical phase."""
    patience: Count = 3
    """Stop after this many epochs without a better validation score"""

    @property
    def is_scaffold(self) -> bool:
        """Whether it trains a temporary model that serves to fine-tune the encoder."""
        return "scaffold" in self.trains

    @property
    def is_self_critical(self) -> bool:
        return self.objective == "self_critical"

    @property
    def tunes_encoder(self) -> bool:
        return "encoder" in self.trains

    def ignored_settings(self) -> Ignored:
        critical = "samples", "temperature", "reference_weight", "pairs_weight"
        # These react to an epoch that is no better than one before, from the next epoch on.
        reactive = "decay_patience", "halve_on_plateau", "patience"
        return (
            ignored_if(self.epochs == 1, "the phase has one epoch", "decay", "scheduled_sampling")
            | ignored_if(self.epochs < 3, "the phase has under three epochs", *reactive)
            | ignored_if(self.cosine, "`cosine` sets the rate", "decay")
            | ignored_if(self.decay == 1, "`decay` is 1", "decay_patience")
            | ignored_if(not self.is_self_critical, "the phase is not self_critical", *critical)
            | ignored_if(not self.tunes_encoder, "the encoder is frozen", "encoder_learning_rate")
        )

    @model_validator(mode="after")
    def _check_settings(self) -> Self:
        if self.is_self_critical and (self.label_smoothing or self.scheduled_sampling):
            raise ValueError("label_smoothing and scheduled_sampling are for cross_entropy alone.")
        if not (self.epochs or self.is_self_critical):
            raise ValueError("epochs is 0, but only a self_critical phase can be skipped.")
        if self.cosine and self.decay_patience:
            raise ValueError("cosine and decay_patience are two schedules. Choose one.")
        return self


class TrainConfig(Section):
    batch_size: Count | None = None
    """Images per step, over all workers. Null: usually 32, fewer for small datasets and more for
    very large ones."""
    max_words: Count = 30
    """Truncate longer skeletons in training, or for a `vlm`, captions of more tokens. A new run
    raises it if needed."""
    validation_images: Count = 5000
    """Maximum images used for validation and tuning"""
    select_by: Metric = "CIDEr+Pairs"
    """The validation score that picks the checkpoint and decoding settings: `CIDEr`, `Pairs`,
    `CIDEr+Pairs`, `Bleu_1` to `Bleu_4`, or `ROUGE_L`"""
    start_from: str | None = None
    """A run or `model/` folder whose weights training starts from"""
    phases: Annotated[list[Phase], Field(min_length=1)] = [Phase()]
    """The training phases, in order. Each starts from the best checkpoint of the one before."""

    def images_per_step(self, images: int) -> int:
        """The batch size. A small set gets under 32, or its epochs would be only a few steps."""
        return self.batch_size or min(max(images // 32, 4), 32)
