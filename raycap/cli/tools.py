"""Commands that need no Ray: parsing, scoring, reporting, distilling and fetching."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from raycap.cli.options import DataOptions, Json, Run, SkipDamaged, with_option_groups
from raycap.cli.output import print_json, print_scores

commands = typer.Typer()

_LINES_AT_ONCE, _CHARACTERS_AT_ONCE = 512, 100_000


@commands.command()
def parse(
    file: Annotated[Path | None, Argument(help="One caption per line. Default: stdin.")] = None,
    parser: Annotated[str, Option(help="chunker, stanza, corenlp or corenlp-sr.")] = "chunker",
    parser_model: Annotated[
        str | None, Option(help="A chunker from `raycap distill`, or stanza's.", metavar="PATH")
    ] = None,
    encoding: Annotated[
        str | None, Option(help="Such as cp1251 or gbk. Default: detect it.", metavar="NAME")
    ] = None,
    language: Annotated[str, Option(help="For stanza, such as de.", metavar="CODE")] = "auto",
) -> None:
    """Split captions into skeleton and attributes.

    Prints one JSON line per caption. In "a brown dog runs", the skeleton is "dog runs", and "a
    brown" are the attributes of "dog".
    """
    from raycap.plaintext import read_lines
    from raycap.text.parsers import load_parser

    loaded = load_parser(parser, parser_model, language)
    lines = read_lines(None if str(file) == "-" else file, encoding)
    # Someone who is typing wants each answer at once.
    size = 1 if file is None and sys.stdin.isatty() else _LINES_AT_ONCE
    for batch in _batches(lines, size):
        for parts in loaded.parse(batch):
            print_json({"skeleton": parts.skeleton, "attributes": parts.attributes})


def _batches(lines: Iterator[str], size: int) -> Iterator[list[str]]:
    batch, characters = [], 0
    for line in lines:
        batch.append(line)
        characters += len(line)
        if len(batch) == size or characters > _CHARACTERS_AT_ONCE:
            yield batch
            batch, characters = [], 0
    yield batch


@commands.command()
@with_option_groups
def score(
    results: Annotated[str, Argument(help="A caption for each image, in JSON, CSV or Parquet.")],
    references: Annotated[str, Argument(help="A caption file, a dataset folder or shards.")],
    options: DataOptions,
    metrics: Annotated[
        list[str] | None, Option(help="Comma-separated. Default: all but SigLIP.", metavar="NAMES")
    ] = None,
    time_limit: Annotated[
        float | None, Option(min=0.1, help="Timeout for each Java scorer.", metavar="SECONDS")
    ] = None,
    paragraphs: Annotated[
        bool, Option("--paragraphs", help="Score against the references' paragraphs.")
    ] = False,
    results_image_column: Annotated[
        str | None, Option(help="The results' column that names the image.", metavar="NAME")
    ] = None,
    results_caption_column: Annotated[
        str | None, Option(help="The results' column of the model's captions.", metavar="NAME")
    ] = None,
    results_encoding: Annotated[
        str | None, Option(help="The results' text encoding, such as gbk.", metavar="NAME")
    ] = None,
    siglip: Annotated[
        bool, Option("--siglip", help="Add SigLIP_cosine, which needs images and no references.")
    ] = False,
    skip_damaged: SkipDamaged = False,
    as_json: Json = False,
) -> None:
    """Score any model's captions against references.

    The metrics are Bleu_1 to Bleu_4, METEOR, ROUGE_L, CIDEr and SPICE. METEOR and SPICE need Java,
    and SPICE also `raycap fetch spice`. They get 600 seconds, plus 1 per caption and reference.

    SigLIP_cosine is how well the captions fit their images. Its model is a download of 1.5 GB, so
    it is computed only with --siglip or when --metrics names it. Then REFERENCES may also be a
    folder or shards of images alone.

    The references are read as by `raycap inspect`, with the same flags. Those that begin with
    --results are for the results, whose columns and encoding are otherwise detected.
    """
    from raycap.commands.score import score
    from raycap.metrics.results import ResultsOptions

    config = options.config(skip_damaged=skip_damaged)
    stated = ResultsOptions(results_image_column, results_caption_column, results_encoding)
    scores = score(
        results,
        references,
        metrics or [],
        time_limit,
        paragraphs,
        config.data,
        stated,
        siglip,
        config.audit,
    )
    if as_json:
        print_json(scores, indent=1)
    else:
        print_scores(scores)


@commands.command()
def report(run: Run) -> None:
    """Rewrite a run's report.html and model card."""
    from raycap.runs import RunFolder
    from raycap.stages.report.stage import write_report

    print(write_report(RunFolder.existing(run)))


@commands.command()
def distill(
    source: Annotated[Path, Argument(help="Parse trees, a line each, or with --parser, captions.")],
    out: Annotated[Path, Option(help="The chunker file to write.", metavar="FILE")],
    parser: Annotated[str | None, Option(help="stanza, corenlp or corenlp-sr.")] = None,
) -> None:
    """Train a fast parser (a chunker) to imitate a slow one.

    Prints how well they agree on held-out captions. Use the result with `--set
    text.parser_model=FILE`.
    """
    from raycap.text.distill import distill

    print_json(distill(source, out, parser), indent=1)


@commands.command()
def fetch(
    names: Annotated[
        list[str],
        Argument(help="Recipes, siglip, stanza, stanza-LANGUAGE, corenlp, corenlp-sr or spice."),
    ],
) -> None:
    """Download a recipe's encoder and parser, the audit's SigLIP, stanza's models, or Java jars."""
    from raycap.commands.fetch import fetch

    for name in names:
        print(f"{name}: {fetch(name)}")
