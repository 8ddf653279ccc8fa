"""Arguments and options that several commands share."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from inspect import Parameter, Signature, signature
from types import UnionType
from typing import TYPE_CHECKING, Annotated, Any, Literal, Union, get_args, get_origin

from typer import Argument, Option

if TYPE_CHECKING:
    from raycap.config import Config

Data = Annotated[str, Argument(help="A folder, a caption file or shards. May be a glob or a URI.")]
Run = Annotated[str, Argument(help="A run folder, such as runs/default.")]
Model = Annotated[
    str, Argument(help="A run, its model/ folder, or a vision-language model's hub id or folder.")
]
Out = Annotated[str, Option(help="Output folder, local or s3://.", metavar="URI")]
Images = Annotated[
    str | None,
    Option(help="Folder or zip file of the images, if not near the caption file.", metavar="DIR"),
]
Address = Annotated[
    str | None, Option(help="Ray cluster to join. Default: $RAY_ADDRESS, or else a local Ray.")
]
Prompt = Annotated[
    str | None, Option(help="vlm models: the instruction for each image.", metavar="TEXT")
]
Json = Annotated[bool, Option("--json", help="Print JSON instead of text.")]
SkipDamaged = Annotated[bool, Option("--skip-damaged", help="Go on without damaged shards.")]
Sidecar = Annotated[
    Literal["txt", "xmp"] | None, Option(help="Write each caption to such a file beside its image.")
]
CopyTo = Annotated[
    str | None, Option(help="Copy the images here, with their captions embedded.", metavar="DIR")
]
Overwrite = Annotated[
    bool,
    Option("--overwrite", help="Replace people's captions too. They go to replaced-captions.log."),
]


@dataclass
class DataOptions:
    """`--set`, and the flags that stand for `data.*` settings."""

    set: Annotated[
        list[str] | None,
        Option(help="Override a setting, as in data.val=0.2. Repeatable.", metavar="KEY=VALUE"),
    ] = None
    images: Images = None
    format: Annotated[
        str | None,
        Option(
            help="The data's format: coco, karpathy, flickr, stanford, fscoco, csv, tsv, jsonl, "
            "json, parquet, txt, xmp or webdataset. Default: detect it.",
            metavar="NAME",
        ),
    ] = None
    image_column: Annotated[
        str | None,
        Option(help="Column or path that names the image. Default: detect it.", metavar="NAME"),
    ] = None
    caption_column: Annotated[
        list[str] | None,
        Option(help="Column or path of captions, as in a.0.text. Repeatable.", metavar="NAME"),
    ] = None
    split_column: Annotated[
        str | None, Option(help="Column or field that says train, val or test.", metavar="NAME")
    ] = None

    def overrides(self, **data_settings: object) -> dict[str, Any]:
        """By dotted name: what `--set` gives, the flags above, and a command's further flags."""
        from raycap.recipes import parse_overrides

        given = vars(self) | data_settings
        flags = {f"data.{name}": value for name, value in given.items() if value}
        if self.split_column == "":  # It means that no column is to be inferred.
            flags["data.split_column"] = ""
        flags.pop("data.set", None)
        return parse_overrides(self.set or []) | flags

    def config(self, recipe: str = "default", **data_settings: object) -> "Config":
        from raycap.recipes import load_config

        return load_config(recipe, self.overrides(**data_settings))


def with_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer a flag for each field of a command's `options` and of its `**overrides`."""
    parameters = signature(command).parameters
    data_flags = signature(DataOptions).parameters
    flags: list[Parameter] = []
    for parameter in parameters.values():
        if parameter.annotation is DataOptions:
            flags += data_flags.values()
        elif parameter.kind is Parameter.VAR_KEYWORD:
            flags += _decoding_flags()
        else:
            flags.append(parameter)

    @functools.wraps(command)
    def grouped(**given: Any) -> None:
        if "options" in parameters:
            given["options"] = DataOptions(**{name: given.pop(name) for name in data_flags})
        command(**given)

    keywords = [flag.replace(kind=Parameter.KEYWORD_ONLY) for flag in flags]
    grouped.__signature__ = Signature(keywords)  # type: ignore[attr-defined]
    return grouped


def _decoding_flags() -> Iterator[Parameter]:
    from raycap.config import DecodeConfig

    for name, field in DecodeConfig.model_fields.items():
        kind: Any = field.annotation
        while get_origin(kind) in (Annotated, Union, UnionType):  # As from `int | None` to `int`.
            kind = get_args(kind)[0]
        meaning = str(field.description).rstrip(".")
        option = Option(f"--{name.replace('_', '-')}", help=f"{meaning}.")
        if get_origin(kind) is tuple:
            kind = list[str]
            option.metavar = "WORDS"
            option.help += (
                " Repeat the flag, or give a list with commas, semicolons or line breaks."
            )
        flag = Annotated[kind | None, option]
        yield Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=flag)
