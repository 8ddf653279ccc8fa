"""Settings for reading images and captions, for parsing the captions, and for auditing them."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from raycap.config.section import Count, Probability, Section, Share
from raycap.migrations import WHEN_ABSENT

ParserName = Literal["chunker", "stanza", "corenlp", "corenlp-sr"]


def _fraction_or_count(value: float) -> float:
    if value >= 1 and not value.is_integer():
        raise ValueError(f"{value} is neither a fraction below 1 nor a whole number of images.")
    return value


SplitSize = Annotated[float, Field(gt=0), AfterValidator(_fraction_or_count)]
DataFormat = Literal[
    "coco", "karpathy", "flickr", "stanford", "fscoco", "csv", "tsv", "jsonl", "json", "parquet",
    "txt", "xmp", "webdataset",
]  # fmt: skip


def _text_encoding(name: str) -> str:
    try:
        b"a".decode(name, "ignore")
    except (LookupError, ValueError):
        raise ValueError(f"'{name}' is no text encoding. Try cp1252 or shift_jis.") from None
    return name


class DataConfig(Section):
    images: str | None = None
    """Folder or zip file of the images, if not near the caption file"""
    val: SplitSize | None = None
    """Size of the validation set, if the data has none: a fraction or a count. Null: 10%, at most
    5,000 images."""
    test: SplitSize | None = None
    """Size of the test set, in the same way"""
    group: str | None = None
    """A column or field. Images that share its value stay in one split."""
    shard_size: Count | None = None
    """Maximum images per shard that raycap writes. Null: 128 to 2,048, by the data's size."""
    format: DataFormat | None = None
    """The data's format, such as `coco` or `csv`. Null: detect it."""
    encoding: Annotated[str, AfterValidator(_text_encoding)] | None = None
    """Text encoding of caption files, such as `cp1251`. Null: detect it."""
    image_column: str | None = None
    """The column or JSON path that names the image. For shards, the image's extension."""
    caption_column: Annotated[list[str], Field(min_length=1)] | None = None
    """The columns or JSON paths that hold captions. For shards and text files, also extensions or a
    folder."""
    split_column: str | None = None
    """The column or field that holds the split. Null: detect it. Empty: only one named `split`."""
    split_folders: bool = True
    """If the data states no splits, take them from folders such as `train2017`"""
    split_files: bool = True
    """Take the splits of shards from a file beside them, such as `split.yaml`"""
    clean: bool = True
    """Repair captions, such as those with HTML tags. False also takes the first of several possible
    captions instead of stopping."""
    text_lines: Literal["captions", "paragraphs"] | None = None
    """Whether the lines of an image's text file are separate `captions`, or `paragraphs` of one
    text. Null: detect it."""
    mix_levels: bool = False
    """If only some images have the kind of text that `model.level` names, use the other kind for
    the rest"""
    skip_flagged: bool = True
    """Leave out captions that the data marks as rejected"""
    prefix_keys: bool | None = None
    """Prefix each image's name with its shard's. Null: only if shards reuse names."""
    follow_links: bool = False
    """Follow symbolic links to images outside the dataset"""
    max_rejected: Probability | None = None
    """Stop if more than this fraction of the data is unusable. Null: 1%, or five problems in a
    small dataset."""
    skip_damaged: bool = False
    """Skip damaged shards instead of stopping"""
    drafts: str | None = None
    """Model-written captions of more images, to train on: a table, or the output of
    `caption-shards`"""
    drafts_keep: Annotated[float, Field(gt=0, le=1)] = 0.8
    """Fraction of the drafts to keep, the most confident first"""
    drafts_images: str | None = None
    """Folder of the drafts' images or shards, if raycap cannot find them"""


class TextConfig(Section):
    left_out_of_keys = WHEN_ABSENT["text"]

    parser: ParserName = "chunker"
    """What splits captions into skeleton and attributes: the fast built-in `chunker`, `stanza`,
    `corenlp` or `corenlp-sr`"""
    parser_model: str | None = None
    """Your own chunker file, or a stanza folder at the same path on every node"""
    distill: Annotated[int, Field(ge=100)] | None = None
    """Run a slow parser on only this many captions, and train a chunker on them for the rest"""
    language: Annotated[str, Field(pattern=r"^[a-z]{2,4}(-[a-z]+)?$")] = "auto"
    """The captions' language code, such as `de`. `auto` trains a flat model unless they look
    English."""
    written: bool = True
    """Write capitals and punctuation as the training captions do. False: lower case, without
    punctuation."""
    detokenize: bool = True
    """Remove the spaces that a tokenizer left in captions, as in "a man 's dog .", before learning
    from them"""
    rare_words: bool = True
    """Let the model write words below the thresholds, as two tokens each"""
    skeleton_threshold: Count = 5
    """How often a skeleton word must occur in training to get its own token"""
    attribute_threshold: Count = 3
    """The same for an attribute word"""

    @property
    def parser_arguments(self) -> tuple[str, str | None, str]:
        return self.parser, self.parser_model, self.language

    @property
    def has_own_parser(self) -> bool:
        """Whether the parser may know another language than English."""
        is_named = self.language not in ("auto", "en")
        return bool(self.parser_model) or (self.parser == "stanza" and is_named)

    @model_validator(mode="after")
    def _distilling_needs_a_teacher(self) -> Self:
        if self.distill and self.parser == "chunker":
            raise ValueError("distill needs a parser other than chunker. Set it to null.")
        return self


class AuditConfig(Section):
    model: str = "google/siglip2-base-patch16-224"
    """The SigLIP model that judges how well a caption fits its image"""
    drop: Share = 0.0
    """Fraction of the training captions to leave out, the worst fitting first"""
