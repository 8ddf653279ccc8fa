"""The command line: a module for each command, or for a few small ones, with flags and logic.

A command is the function of its name. Its module is imported only when it is named, so that
`raycap --help` answers at once, and imports torch and Ray only once the flags have been read.
"""

import os
import sys
from collections.abc import Iterator, Mapping
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

import raycap
from raycap.cli.options import with_option_groups
from raycap.errors import RaycapError
from raycap.progress import sanitize

# Each command's module, and the first line of its docstring, which `raycap --help` shows.
COMMAND_GROUPS = {
    "Check and convert data": {
        "inspect": ("inspect", "Check a dataset before training."),
        "audit": ("audit", "List a dataset's captions, the most suspect first."),
        "ingest": ("tools", "Convert a dataset to WebDataset shards."),
        "scenes": ("tools", "Generate a toy dataset of captioned drawings."),
    },
    "Train": {
        "run": ("runs", "Train, tune and score a model on a dataset."),
        "recipes": ("tools", "List the built-in recipes."),
        "prepare": ("runs", "Parse captions and encode images, without training."),
        "train": ("runs", "Prepare and train, without tuning or scoring."),
        "tune": ("runs", "Tune a run's decoding settings again."),
    },
    "Caption": {
        "caption": ("caption", "Caption images with a trained or a pretrained model."),
        "deliver": ("deliver", "Write captions to sidecar files, or into copies of images."),
        "serve": ("serve", "Serve a model as a web page and an HTTP API."),
        "caption-shards": ("caption_shards", "Caption WebDataset shards in bulk, on Ray Data."),
        "export": ("tools", "Merge a vlm model into a folder that transformers loads."),
    },
    "Measure": {
        "evaluate": ("runs", "Score a run on its test set, or any model on other data."),
        "compare": ("compare", "Compare the test scores of several runs."),
        "score": ("score", "Score any model's captions against references."),
        "report": ("tools", "Rewrite a run's report.html and model card."),
    },
    "Other tools": {
        "fetch": ("tools", "Download pretrained models, parsers or Java jars."),
        "cache": ("cache", "List the cache's entries, or delete those that no run uses."),
        "parse": ("tools", "Split captions into skeleton and attributes."),
        "distill": ("tools", "Train a fast parser (a chunker) to imitate a slow one."),
    },
}
_MODULES = {
    name: module for group in COMMAND_GROUPS.values() for name, (module, _) in group.items()
}


class _LazyCommands(Mapping[str, Any]):
    def __getitem__(self, name: str) -> Any:
        module = import_module(f"raycap.cli.{_MODULES[name]}")
        single = typer.Typer(add_completion=False, rich_markup_mode=None)
        single.command(name)(with_option_groups(getattr(module, name.replace("-", "_"))))
        return typer.main.get_command(single)

    def __iter__(self) -> Iterator[str]:
        return iter(_MODULES)

    def __len__(self) -> int:
        return len(_MODULES)


class _LazyGroup(TyperGroup):
    def __init__(self, **options: Any) -> None:
        options["commands"] = _LazyCommands()
        super().__init__(**options)

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, _MODULES))
        for title, group in COMMAND_GROUPS.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(width), text) for name, (_, text) in group.items()])


app = typer.Typer(
    cls=_LazyGroup,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"raycap {raycap.__version__}")
        raise typer.Exit


_VERSION = typer.Option("--version", callback=_print_version, help="Print the version.")


@app.callback()
def _options(version: Annotated[bool, _VERSION] = False) -> None:
    """Train, tune and score image captioning models on your own data, with Ray.

    Start with `raycap inspect DATA`, then `raycap run DATA`, then `raycap caption runs/default
    IMAGE`. docs/tutorial.md walks through them.
    """


def main(*command: str) -> None:
    # torch's threads would spin 300 times as long for work, on cores that another command needs.
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")
    try:
        app([*command, *sys.argv[1:]], prog_name="raycap")
    except (RaycapError, OSError) as error:  # The latter: a full disk or a missing permission.
        sys.exit(f"Error: {sanitize(error)}")
