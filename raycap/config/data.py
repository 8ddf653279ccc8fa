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
    """Folder or zip file of the images, if not near the caption file. Also `--images`."""
    val: SplitSize | None = None
    """Size of the validation set, if the data has [none](data.md#splits): a fraction or a count.
    Null: 10%, at most 5,000 images."""
    test: SplitSize | None = None
    """Size of the test set, in the same way"""
    group: str | None = None
    """A column or field. Images with the same value stay in the same split."""
    shard_size: Count | None = None
    """The most images in an ingested shard. Null: from 128 to 2,048, more as the data grows."""
    format: DataFormat | None = None
    """The data's [format](data.md#formats). Null: detect it. Also `--format`."""
    encoding: Annotated[str, AfterValidator(_text_encoding)] | None = None
    """Text encoding of caption files, such as `cp1251` or `shift_jis`. Null: [detect
    it](data.md#encodings)."""
    image_column: str | None = None
    """The [column](data.md#tables) or [path](data.md#nested-records) that names the image; for
    shards and text files, the image's extension. Also `--image-column`."""
    caption_column: Annotated[list[str], Field(min_length=1)] | None = None
    """The columns or paths that hold captions; for shards and text files, JSON fields, file
    extensions or a folder. Also `--caption-column`."""
    split_column: str | None = None
    """The column or JSON field that holds the split. Null: `split`, or else a column whose values
    are splits. Empty: only `split`. Also `--split-column`."""
    split_folders: bool = True
    """If the data states no splits, take them from [folders](data.md#splits) such as `train2017`
    and `val2017`"""
    split_files: bool = True
    """Take the splits of shards from a [file beside them](data.md#splits), such as `split.yaml`"""
    clean: bool = True
    """[Clean the texts](data.md#cleaning). False: take them as they stand, and take the first
    of several possible captions instead of stopping."""
    text_lines: Literal["captions", "paragraphs"] | None = None
    """Whether the lines of an image's [text file](data.md#text-files) are `captions`, or the
    `paragraphs` of one text. Null: judge each file."""
    mix_levels: bool = False
    """If only some images have the text that `model.level` names, use the [other
    kind](data.md#sentences-paragraphs-and-tags) for the rest instead of stopping"""
    skip_flagged: bool = True
    """Leave out captions that the data [marks as rejected](data.md#what-is-no-caption)"""
    prefix_keys: bool | None = None
    """Prefix each image's name with its shard's. Null: only if shards [reuse
    keys](data.md#existing-shards)."""
    follow_links: bool = False
    """Follow symbolic links to images [outside the dataset](data.md#finding-the-images)"""
    max_rejected: Probability | None = None
    """Stop if more than this fraction of the data is [unusable](data.md#bad-input). Null: 1%, but a
    small dataset may have up to five problems."""
    skip_damaged: bool = False
    """Skip damaged shards instead of stopping. Also `--skip-damaged`."""
    drafts: str | None = None
    """[Model-written captions](teaching.md) of more images, for training only: a table, or a
    folder of `caption-shards`"""
    drafts_keep: Annotated[float, Field(gt=0, le=1)] = 0.8
    """The most confident share of the drafts, which is kept"""
    drafts_images: str | None = None
    """Folder of the drafts' images, if not near their table, or of their shards if those moved"""


class TextConfig(Section):
    left_out_of_keys = WHEN_ABSENT["text"]

    parser: ParserName = "chunker"
    """The [parser](parsing.md#parsers) that splits captions: `chunker`, `stanza`, `corenlp` or
    `corenlp-sr`"""
    parser_model: str | None = None
    """Your own chunker file, or a stanza folder at the same path on every node"""
    distill: Annotated[int, Field(ge=100)] | None = None
    """Run a slow parser on only this many captions, then [train a chunker](parsing.md#during-a-run)
    for the rest"""
    language: Annotated[str, Field(pattern=r"^[a-z]{2,4}(-[a-z]+)?$")] = "auto"
    """The captions' [language](parsing.md#other-languages): `en`, another code for stanza such as
    `de`, or `auto`, which trains a flat model unless they look English"""
    written: bool = True
    """Write [capitals, punctuation and spacing](quality.md#text-as-it-was-written) as the training
    captions do. False: normalised words."""
    detokenize: bool = True
    """Do not learn the spaces that a tokenizer left in captions, as in "a man 's dog .". French
    keeps those before ! ? : and ;."""
    rare_words: bool = True
    """Keep the words below the thresholds, as two tokens each. False: they cannot be written."""
    skeleton_threshold: Count = 5
    """Minimum count in training for a skeleton word (any word, in a flat model) to be a token of
    its own"""
    attribute_threshold: Count = 3
    """Minimum count for an attribute word"""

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
    """The [SigLIP model](audit.md#the-model) of `audit`, `audit.drop` and `score --siglip`: a hub
    id or a folder"""
    drop: Share = 0.0
    """Share of the training captions to [leave out](audit.md#dropping-captions-in-a-run): those
    that score worst"""
