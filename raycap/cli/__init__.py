"""The commands: parse the arguments, call a stage, print.

Each imports what it needs when it runs, so that `--help` loads neither torch nor Ray.
"""

import sys
from typing import Annotated

import typer

import raycap
from raycap.cli import captions, data, runs, tools
from raycap.errors import RaycapError
from raycap.progress import sanitize

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for module in (runs, captions, data, tools):
    app.add_typer(module.commands)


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
    try:
        app([*command, *sys.argv[1:]], prog_name="raycap")
    except (RaycapError, OSError) as error:  # The latter: a full disk or a missing permission.
        sys.exit(f"Error: {sanitize(error)}")
