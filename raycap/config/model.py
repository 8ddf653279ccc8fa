"""Settings for the encoder and the decoder."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from raycap.config.section import ADDED, Count, Section, Share

Pixels = Annotated[int, Field(ge=16, le=2048)]


class EncoderConfig(Section):
    name: str = "facebook/dinov2-small"
    """`timm/NAME`, `torchvision/NAME`, or a transformers model's id or folder"""
    pretrained: bool = True
    """False gives fixed random weights, for tests"""
    size: Pixels = 224
    """Images are squashed to this many pixels a side"""
    resize: Pixels | None = None
    """Squash to this many instead, and crop to `size`: at random in a live phase, and otherwise in
    the centre"""
    grid: Count = 7
    """A larger feature map is average-pooled to this many locations a side"""
    stage: int | None = None
    """timm only: which intermediate feature map to take. Null is the last."""
    output: Literal["grid", "classifier"] = "grid"
    """`classifier` takes the network's class scores instead, as one location. Not for
    transformers."""
    keep_lines: bool = False
    """[Thicken thin lines](sketches.md#loading-sketches) before shrinking an image"""

    @model_validator(mode="after")
    def _the_crop_fits(self) -> Self:
        if self.resize and self.resize < self.size:
            raise ValueError(f"a crop of size {self.size} does not fit in resize {self.resize}.")
        return self


class ModelConfig(Section):
    decoder: Literal["skeleton", "flat"] = "skeleton"
    """`skeleton` or `flat`. The `flat` recipe also raises `decode.skeleton_words` to fit whole
    captions."""
    level: Literal["sentence", "paragraph"] = "sentence"
    """`paragraph` trains on [paragraphs](data.md#sentences-paragraphs-and-tags), with a topic LSTM
    above that decoder"""
    sequence: Annotated[Literal["lstm", "transformer"], ADDED] = "lstm"
    """What writes the skeleton, or a flat model's caption: the Skel-`lstm`, or a
    [`transformer`](quality.md#a-transformer)"""
    layers: Annotated[Count, ADDED] = 2
    """Of the transformer"""
    heads: Annotated[Count, ADDED] = 4
    """Of the transformer's attention. They must divide `hidden`."""
    projection: Count | None = 384
    """Width of a ReLU layer between the features and the Skel-LSTM. Null, as in the paper, is
    none."""
    positions: bool = False
    """Add a learned vector to each location, for encoders that carry little position"""
    embedding: Count = 256
    """Word embeddings of both LSTMs"""
    tie_embeddings: Annotated[bool, ADDED] = False
    """Each output layer shares its weights with its word embeddings"""
    hidden: Count = 512
    """Units of the Skel-LSTM and of the topic LSTM, or the transformer's width"""
    attention: Count | None = 256
    """Width of the attention MLP (Eq. 1). Null is no attention: the LSTM sees only the mean
    feature, Eq. 5 has no image term, and `projection` and `positions` play no part."""
    image_input: Literal["word", "state"] = "word"
    """Without attention: the embedded mean feature is the first input (`word`), or sets the first
    `state`"""
    deep_output: bool = False
    """With attention: predict each word from the attended features as well as the hidden state"""
    attribute_hidden: Count = 256
    """Units of the Attr-LSTM"""
    attribute_state: Literal["previous", "current", "final"] = "current"
    """Which Skel-LSTM state feeds Eq. 5: the `current` one, which emits the word, the `previous`
    one, or the sentence's `final` one"""
    dropout: Share = 0.4
    """On features, LSTM inputs and LSTM outputs"""

    @model_validator(mode="after")
    def _topics_attend(self) -> Self:
        if self.level == "paragraph" and self.attention is None:
            raise ValueError("a paragraph's topic LSTM needs attention, which is set to null.")
        return self

    @model_validator(mode="after")
    def _the_transformer_fits(self) -> Self:
        if self.sequence != "transformer":
            return self
        if self.level == "paragraph":
            raise ValueError("a transformer writes sentences. Paragraphs need `sequence: lstm`.")
        if self.attention is None:
            raise ValueError("a transformer always attends, but attention is set to null.")
        if self.hidden % self.heads:
            raise ValueError(f"{self.heads} heads do not divide the width, hidden {self.hidden}.")
        return self
