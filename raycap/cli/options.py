"""Arguments and options that several commands share."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from typing import TYPE_CHECKING, Annotated, Any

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
        Option(
            help="Column or path of captions, as in a.0.text. Repeatable.",
            metavar="NAME",
        ),
    ] = None
    split_column: Annotated[
        str | None, Option(help="Column or field that says train, val or test.", metavar="NAME")
    ] = None

    def config(self, recipe: str = "default", **more: object) -> "Config":
        return self.loader(recipe, **more)()

    def loader(self, recipe: str, **more: object) -> Callable[..., "Config"]:
        """`load_config`, which still takes a version of the defaults."""
        from raycap.recipes import load_config, parse_overrides

        flags = {f"data.{k}": value for k, value in (vars(self) | more).items() if value}
        flags.pop("data.set", None)
        return functools.partial(load_config, recipe, parse_overrides(self.set or []) | flags)


@dataclass
class DecodingOptions:
    """The fields of DecodeConfig. None keeps the model's tuned value."""

    skeleton_gamma: Annotated[
        float | None, Option(help="Length bonus per skeleton word, -1 to 1.5: names more things.")
    ] = None
    attribute_gamma: Annotated[
        float | None, Option(help="Length bonus per attribute word, -1 to 1.5: adds more detail.")
    ] = None
    skeleton_beam: Annotated[int | None, Option(help="Beam size for the skeleton.")] = None
    attribute_beam: Annotated[int | None, Option(help="Beam size for the attributes.")] = None
    skeleton_words: Annotated[int | None, Option(help="Maximum skeleton words a sentence.")] = None
    attribute_words: Annotated[int | None, Option(help="Maximum attributes of a word.")] = None
    stop_threshold: Annotated[
        float | None, Option(help="Paragraph models: from 0 to 1. Higher writes more sentences.")
    ] = None
    sentences: Annotated[int | None, Option(help="Paragraphs and vlm: maximum sentences.")] = None
    candidates: Annotated[
        int | None, Option(help="Add attributes to this many skeletons, then rerank the captions.")
    ] = None
    no_repeat: Annotated[int | None, Option(help="Block repeated n-grams of this size.")] = None
    repeat_penalty: Annotated[
        float | None, Option(help="Cost of a word that the sentence already has. 0: off.")
    ] = None
    top_p: Annotated[float | None, Option(help="Use nucleus sampling, not beam search.")] = None
    temperature: Annotated[float | None, Option(help="For --top-p. Higher is more varied.")] = None
    prompt: Prompt = None
    max_tokens: Annotated[int | None, Option(help="vlm models: maximum tokens.")] = None
    plain: Annotated[
        bool | None, Option("--plain", help="Normalised words: lower case, no punctuation.")
    ] = None
    max_chars: Annotated[
        int | None, Option(help="Write captions of at most this many characters.", metavar="N")
    ] = None
    ban: Annotated[
        list[str] | None,
        Option(help="Words or phrases to avoid, with commas between. Repeatable.", metavar="WORDS"),
    ] = None
    require: Annotated[
        list[str] | None,
        Option(help="Words or phrases to use, with commas between. Repeatable.", metavar="WORDS"),
    ] = None
    prefix: Annotated[
        str | None, Option(help="Start every caption with this text.", metavar="TEXT")
    ] = None


def with_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer each field of a dataclass parameter as an option of its own."""
    own = inspect.signature(command).parameters
    groups: dict[str, Any] = {k: x.annotation for k, x in own.items() if is_dataclass(x.annotation)}

    @functools.wraps(command)
    def grouped(**given: Any) -> None:
        for name, group in groups.items():
            given[name] = group(**{field.name: given.pop(field.name) for field in fields(group)})
        command(**given)

    flat = [
        one.replace(kind=one.KEYWORD_ONLY)
        for name, plain in own.items()
        for one in (
            inspect.signature(groups[name]).parameters.values() if name in groups else [plain]
        )
    ]
    grouped.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    return grouped
