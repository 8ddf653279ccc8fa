"""Settings for training, and for each of its phases."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from raycap.config.section import ADDED, Count, Positive, Section, Share

Part = Literal["skeleton", "attributes", "scaffold", "encoder"]
Epochs = Annotated[float, Field(ge=0)]


class Phase(Section):
    name: Annotated[str, Field(pattern=r"^[\w-]+$")] = "joint"
    """Names its checkpoints and curves"""
    trains: Annotated[list[Part], Field(min_length=1)] = ["skeleton", "attributes"]
    """The parts that learn, of `skeleton`, `attributes`, `scaffold` and `encoder`. The rest is
    frozen."""
    objective: Literal["cross_entropy", "self_critical"] = "cross_entropy"
    """`cross_entropy` is the mean over the real tokens of the parts that learn.
    [`self_critical`](quality.md#self-critical-training) raises the CIDEr-D of sampled captions."""
    samples: Annotated[int, Field(ge=2, le=100), ADDED] = 5
    """Self-critical: captions drawn for each image"""
    temperature: Annotated[float, Field(ge=0.01, le=100), ADDED] = 0.6
    """Self-critical: below 1, they are drawn nearer to what a search would find"""
    reference_weight: Annotated[float, Field(ge=0), ADDED] = 0.05
    """Self-critical: also train on the image's own captions, each as if it were a sample that beat
    the others by this much"""
    label_smoothing: Annotated[Share, ADDED] = 0.0
    """Cross-entropy: the share of each target that is spread over all words"""
    scheduled_sampling: Annotated[Share, ADDED] = 0.0
    """Cross-entropy: the share of the skeleton's inputs that are its own guesses, by the last
    epoch. It rises evenly from 0."""
    features: Literal["cached", "live"] = "cached"
    """`cached`, or `live`: photos stream from the shards through the encoder"""
    post_word: bool = False
    """Feed the Attr-LSTM post-word α (Eq. 6). Needs `trains: [attributes]`."""
    topic_weight: Positive = 1.0
    """λ_T, which multiplies the loss of a paragraph's stop signals"""
    word_weight: Positive = 1.0
    """λ_W, which multiplies that of the words"""
    optimizer: Literal["adam", "adagrad", "sgd"] = "adam"
    """`adam`, `adagrad` or `sgd`"""
    learning_rate: Positive = 2e-3
    """In the first epoch"""
    encoder_learning_rate: Positive = 1e-5
    """The same for the encoder"""
    warmup: Annotated[Epochs, ADDED] = 0.0
    """Both rates rise evenly from 0 over this many epochs, such as 0.5"""
    cosine: Annotated[bool, ADDED] = False
    """In place of `decay`, both rates fall along half a cosine, to 0 after the last epoch"""
    decay: Annotated[float, Field(gt=0, le=1)] = 0.8
    """Multiplies both rates after each epoch"""
    decay_patience: Count | None = None
    """Instead, decay whenever this many epochs have passed without a better validation score"""
    halve_on_plateau: bool = False
    """Halve both rates, once, after the first epoch that does not lower the validation loss"""
    average: Annotated[Epochs, ADDED] = 0.0
    """Validate and keep a moving average of the weights, over about this many epochs"""
    clip: Positive = 1.0
    """The largest gradient norm"""
    epochs: Count = 12
    """At most"""
    patience: Count = 3
    """Stop after this many epochs without a better validation score"""

    @property
    def is_scaffold(self) -> bool:
        """It trains a temporary model that serves to fine-tune the encoder."""
        return "scaffold" in self.trains

    @property
    def is_self_critical(self) -> bool:
        return self.objective == "self_critical"

    @property
    def tunes_encoder(self) -> bool:
        return "encoder" in self.trains

    @model_validator(mode="after")
    def _check_settings(self) -> Self:
        if self.is_self_critical and (self.label_smoothing or self.scheduled_sampling):
            raise ValueError("label_smoothing and scheduled_sampling are for cross_entropy alone.")
        if self.cosine and self.decay_patience:
            raise ValueError("cosine and decay_patience are two schedules. Choose one.")
        return self


class TrainConfig(Section):
    batch_size: Count | None = None
    """Images in a step over all workers, each with all its captions. Null is 32, and down to 4 for
    sets under 1,024 images."""
    max_words: Count = 30
    """Longer skeletons and attribute lists are cut, and get no end token"""
    validation_images: Count = 5000
    """At most this many are decoded after each epoch and by Tune"""
    select_by: Literal["CIDEr", "Bleu_1", "Bleu_2", "Bleu_3", "Bleu_4", "ROUGE_L"] = "CIDEr"
    """The validation score that picks the epoch and the decoding settings: also `Bleu_1` to
    `Bleu_4` or `ROUGE_L`"""
    start_from: str | None = None
    """A run or `model/` folder to [start from](#starting-from-another-model)"""
    phases: Annotated[list[Phase], Field(min_length=1)] = [Phase()]
    """The phases, in order. Each starts from the best epoch of the one before."""

    def images_per_step(self, images: int) -> int:
        """By default 32, and fewer for a small set, whose epochs would otherwise be a few steps."""
        return self.batch_size or min(max(images // 32, 4), 32)
