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


def config_of(recipe: str, settings: list[str] | None, images: str | None) -> "Config":
    from raycap.recipes import load_config, parse_overrides

    overrides = parse_overrides(settings or [])
    return load_config(recipe, overrides | ({"data.images": images} if images else {}))
