"""Settings for reading images and captions."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from raycap.config.section import Count, Probability, Section

ParserName = Literal["chunker", "stanza", "corenlp", "corenlp-sr"]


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


class DataConfig(Section):
    images: str | None = None
    """The images' folder, if not beside or below the caption file. Also `--images`."""
    val: Share | None = None
    """Validation images, where the source has [no such split](data.md#splits): a fraction below 1,
    or a count. Null is 10%, at most 5,000."""
    test: Share | None = None
    """The same for test images"""
    group: str | None = None
    """A field whose images must share a split"""
    shard_size: Count | None = None
    """Images in an ingested shard. Null is a thousandth of the set, from 128 to 2,048."""
    format: DataFormat | None = None
    """The [format](data.md#formats), where the content should not decide. Also `--format`."""
    encoding: Annotated[str, AfterValidator(_text_encoding)] | None = None
    """Of caption files that are not [recognised](data.md#as-people-save-them), such as `cp1251` or
    `shift_jis`"""
    image_column: str | None = None
    """A table's [column](data.md#tables) of images. Also `--image-column`."""
    caption_column: Annotated[list[str], Field(min_length=1)] | None = None
    """Its columns of captions; for shards, JSON fields or extensions. Also `--caption-column`."""
    split_column: str | None = None
    """The column or JSON field of splits. Null is `split`. Also `--split-column`."""
    prefix_keys: bool | None = None
    """Put a shard's name before its images' names. Null does so where [keys
    restart](data.md#existing-shards)."""
    follow_links: bool = False
    """Read images that symbolic links lead to [outside the dataset](data.md#finding-the-images)"""
    max_rejected: Probability | None = None
    """The share, from 0 to 1, that may be [rejected](data.md#bad-input). Null is 1%, with grace for
    tiny sets."""
    skip_damaged: bool = False
    """Go on without damaged shards. Also `--skip-damaged`."""


class TextConfig(Section):
    parser: ParserName = "chunker"
    """`chunker`, `stanza`, `corenlp` or `corenlp-sr`: see [parsing](parsing.md)"""
    parser_model: str | None = None
    """A chunker file, or a stanza folder that lies at the same path on every node"""
    distill: Annotated[int, Field(ge=100)] | None = None
    """The parser parses only this many captions, and [a chunker trained on
    them](parsing.md#during-a-run) the rest"""
    skeleton_threshold: Count = 5
    """A skeleton word (any word, for a flat model) seen fewer times in training is unknown"""
    attribute_threshold: Count = 3
    """The same for attribute words"""

    @model_validator(mode="after")
    def _distilling_needs_a_teacher(self) -> Self:
        if self.distill and self.parser == "chunker":
            raise ValueError("distill needs a parser other than chunker. Set it to null.")
        return self
