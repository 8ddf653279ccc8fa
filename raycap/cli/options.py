"""Arguments and options that several commands share."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

if TYPE_CHECKING:
    from raycap.config import Config

Data = Annotated[
    str, Argument(help="A folder, a caption file, or shards (folder, glob or brace pattern).")
]
Run = Annotated[str, Argument(help="A run's folder, <storage>/<name>.")]
Recipe = Annotated[str, Option(help="A recipe's name, or a YAML file.", metavar="NAME|FILE")]
Settings = Annotated[
    list[str] | None,
    Option("--set", help="Change a setting, as in train.phases.0.epochs=5.", metavar="KEY=VALUE"),
]
Images = Annotated[
    str | None, Option(help="The images' folder, if not beside the captions.", metavar="DIR")
]
Address = Annotated[str | None, Option(help="A Ray cluster to join. By default, RAY_ADDRESS.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Format = Annotated[
    str | None,
    Option(
        "--format",
        help="coco, karpathy, flickr, stanford, fscoco, csv, tsv, jsonl, json, parquet, txt or "
        "webdataset. By default the content decides.",
        metavar="NAME",
    ),
]
ImageColumn = Annotated[str | None, Option(help="A table's column of images.", metavar="NAME")]
CaptionColumn = Annotated[
    list[str] | None,
    Option(help="A column or JSON field of captions. May be repeated.", metavar="NAME"),
]
SplitColumn = Annotated[str | None, Option(help="That of the splits.", metavar="NAME")]
SkipDamaged = Annotated[bool, Option("--skip-damaged", help="Go on without damaged shards.")]


def column_flags(
    image: str | None, captions: list[str] | None, split: str | None
) -> dict[str, object]:
    return {"image_column": image, "caption_column": captions, "split_column": split}


def config_of(
    recipe: str, settings: list[str] | None, images: str | None, **data: object
) -> "Config":
    """`data` holds the flags that stand for `data.*` settings."""
    from raycap.recipes import load_config, parse_overrides

    flags = {f"data.{name}": value for name, value in (data | {"images": images}).items() if value}
    return load_config(recipe, parse_overrides(settings or []) | flags)
