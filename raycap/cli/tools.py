"""Commands that need no Ray: parsing, scoring, reporting, distilling and fetching."""

import itertools
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from raycap.cli.options import Json, Run
from raycap.cli.output import print_json, print_scores

commands = typer.Typer()

_LINES_AT_ONCE = 512


@commands.command()
def parse(
    file: Annotated[Path | None, Argument(help="A caption a line. By default, stdin.")] = None,
    parser: Annotated[str, Option(help="chunker, stanza, corenlp or corenlp-sr.")] = "chunker",
    parser_model: Annotated[
        str | None, Option(help="A chunker file or a stanza folder.", metavar="PATH")
    ] = None,
) -> None:
    """Split captions into skeleton and attributes."""
    from raycap.text.lines import read_lines
    from raycap.text.parsers import load_parser

    loaded = load_parser(parser, parser_model)
    lines = read_lines(None if str(file) == "-" else file)
    # Someone who is typing wants each answer at once.
    size = 1 if file is None and sys.stdin.isatty() else _LINES_AT_ONCE
    while batch := list(itertools.islice(lines, size)):
        for parts in loaded.parse(batch):
            print_json({"skeleton": parts.skeleton, "attributes": parts.attributes})


@commands.command()
def score(
    results: Annotated[str, Argument(help="A COCO results file.")],
    references: Annotated[str, Argument(help="Any caption file or dataset.")],
    metrics: Annotated[
        list[str] | None,
        Option(help="For instance Bleu_4,CIDEr. By default, all that can run.", metavar="NAMES"),
    ] = None,
    time_limit: Annotated[
        float | None, Option(min=0.1, help="For each Java scorer.", metavar="SECONDS")
    ] = None,
    paragraphs: Annotated[
        bool, Option("--paragraphs", help="Where references have both, take the paragraphs.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Score any system's captions."""
    from raycap.commands.score import score

    scores = score(results, references, metrics or [], time_limit, paragraphs)
    if as_json:
        print_json(scores, indent=1)
    else:
        print_scores(scores)


@commands.command()
def report(run: Run) -> None:
    """Write a run's report.html and its model card again."""
    from raycap.runs.folder import RunFolder
    from raycap.stages.report.stage import write_report

    print(write_report(RunFolder.existing(run)))


@commands.command()
def distill(
    source: Annotated[Path, Argument(help="Parse trees, or with --parser, captions.")],
    out: Annotated[Path, Option(help="The chunker file to write.", metavar="FILE")],
    parser: Annotated[str | None, Option(help="The teacher that parses the captions.")] = None,
) -> None:
    """Train a chunker, and report its held-out agreement."""
    from raycap.text.distill import distill

    print_json(distill(source, out, parser), indent=1)


@commands.command()
def fetch(
    names: Annotated[list[str], Argument(help="Recipes, stanza, corenlp, corenlp-sr or spice.")],
) -> None:
    """Download encoder weights, parser models or jars, for offline use."""
    from raycap.commands.fetch import fetch

    for name in names:
        print(f"{name}: {fetch(name)}")
