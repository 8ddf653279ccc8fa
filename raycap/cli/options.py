"""Arguments and options that several commands share."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

if TYPE_CHECKING:
    from raycap.config import Config

Data = Annotated[
    str,
    Argument(
        help="A dataset: a folder, a caption file, or WebDataset shards. May be a glob or a URI."
    ),
]
Run = Annotated[str, Argument(help="A run folder, such as runs/default.")]
Recipe = Annotated[
    str,
    Option(
        help="A preset of settings, such as default, best, flat or demo, or your own YAML file.",
        metavar="NAME|FILE",
    ),
]
Settings = Annotated[
    list[str] | None,
    Option(
        "--set",
        help="Override a setting, such as data.val=0.2. May be repeated. See "
        "docs/configuration.md.",
        metavar="KEY=VALUE",
    ),
]
Images = Annotated[
    str | None,
    Option(help="Folder of the images, if not beside or below the caption file.", metavar="DIR"),
]
Address = Annotated[
    str | None,
    Option(help="Ray cluster to join. Default: $RAY_ADDRESS, or else start a local Ray."),
]
Json = Annotated[bool, Option("--json", help="Print JSON instead of text.")]
Format = Annotated[
    str | None,
    Option(
        "--format",
        help="The data's format: coco, karpathy, flickr, stanford, fscoco, csv, tsv, jsonl, json, "
        "parquet, txt or webdataset. Default: detect it.",
        metavar="NAME",
    ),
]
ImageColumn = Annotated[
    str | None, Option(help="Column that names the image. Default: detect it.", metavar="NAME")
]
CaptionColumn = Annotated[
    list[str] | None,
    Option(
        help="Column or JSON field that holds captions. May be repeated. Default: detect it.",
        metavar="NAME",
    ),
]
SplitColumn = Annotated[
    str | None,
    Option(
        help="Column or JSON field that says train, val or test. Default: split.", metavar="NAME"
    ),
]
SkipDamaged = Annotated[
    bool, Option("--skip-damaged", help="Skip damaged shards instead of stopping.")
]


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
