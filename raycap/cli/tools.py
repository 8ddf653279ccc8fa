"""The small commands. Each imports what it needs, so that none waits for another's libraries."""

import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from raycap.cli.options import Data, DataOptions, Model, Out, Run
from raycap.cli.output import print_json
from raycap.errors import RaycapError
from raycap.progress import Progress, say

_LINES_AT_ONCE, _CHARACTERS_AT_ONCE = 512, 100_000


def ingest(
    data: Data,
    out: Out,
    options: DataOptions,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the shards in --out.")] = False,
) -> None:
    """Convert a dataset to WebDataset shards.

    `raycap run` does this by itself, in its cache. Use ingest to keep the shards, or to upload them
    to S3. Only data.* settings apply.
    """
    from raycap.data.samples import warn_problems
    from raycap.stages.prepare.ingest import ingest
    from raycap.storage import Location

    written = ingest(data, Location.of(out), options.config().data, overwrite)
    warn_problems(written.problems, written.warnings)
    if written.read_stats and written.problems:
        say(f"ingest: {written.read_stats}")
    count = sum(shard.samples or 0 for shard in written.shards)
    print(f"{count:,} images in {len(written.shards):,} shards in {out}")


def scenes(
    out: Annotated[Path, Option(help="Output folder.", metavar="DIR")],
    count: Annotated[int, Option(help="Number of scenes.")] = 2000,
    seed: Annotated[int, Option(min=0, help="Random seed.")] = 0,
    black: Annotated[bool, Option("--black", help="Draw black lines, without colour.")] = False,
    drawings: Annotated[
        Path | None, Option(help="Take the objects from this Quick, Draw! file.", metavar="FILE")
    ] = None,
    kinds: Annotated[str, Option(help="From --drawings, as in cat,apple.", metavar="NAMES")] = "",
) -> None:
    """Generate a toy dataset of captioned drawings.

    Train on it with `raycap run DIR --recipe demo`.
    """
    from raycap.data.scenes import write_scenes

    with Progress("scenes", count, "scenes") as progress:
        names = [name for name in kinds.split(",") if name.strip()]
        write_scenes(out, count, seed, (), progress.advance, black, drawings, names)
    print(f"{count:,} generated scenes in {out}")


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


def report(run: Run) -> None:
    """Rewrite a run's report.html and model card."""
    from raycap.runs import RunFolder
    from raycap.stages.report import write_report

    print(write_report(RunFolder.existing(run)))


def export(model: Model, out: Out) -> None:
    """Merge a vlm model into a folder that transformers loads.

    The folder's README.md has the code that captions with it.
    """
    from raycap.models.vlm.config import VLMConfig
    from raycap.models.vlm.convert import export_merged
    from raycap.runs.loading import find_model
    from raycap.storage import Location

    place = Location.of(out)
    if place.is_file() or place.children():
        raise RaycapError(f"{place}: is not empty. Choose another --out.")
    folder = find_model(model)
    config = folder.config()
    if not isinstance(config, VLMConfig):
        raise RaycapError(
            f"{model}: is a {config.family} model, and transformers has no such architecture. "
            "Only vlm models are exported. Copy its model/ folder, which raycap loads."
        )
    # Beside the target, where there must be room anyway, and the files need only be renamed.
    beside = Path(place.parent.path) if place.is_local else None
    if beside:
        beside.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".raycap-export-", dir=beside) as scratch:
        staging = Path(scratch) / "model"
        export_merged(folder, config, staging)
        if beside:
            staging.replace(place.path)
        else:
            Location.of(staging).copy_folder(place, last="config.json")
    print(place)


def recipes() -> None:
    """List the built-in recipes.

    Name one with `raycap run DATA --recipe NAME`, or with `extends: NAME` in a YAML file.
    """
    from raycap.recipes import recipe_names, recipe_summary

    names = sorted(recipe_names(), key=lambda name: name != "default")
    width = max(map(len, names))
    for name in names:
        print(f"{name:{width}}  {recipe_summary(name)}")


def fetch(
    names: Annotated[
        list[str],
        Argument(help="Recipes, siglip, stanza, stanza-LANGUAGE, corenlp, corenlp-sr or spice."),
    ],
) -> None:
    """Download pretrained models, parsers or Java jars.

    For a recipe, these are its encoder and its parser, and for `default` those of all that it may
    choose. `siglip` is the model of `raycap audit`.
    """
    for name in names:
        print(f"{name}: {fetch_one(name)}")


def fetch_one(name: str) -> str:
    """Fetch stanza's models, jars, SigLIP or all that a recipe needs, and say what is now here."""
    from raycap.config import AuditConfig
    from raycap.jvm import BUNDLES, fetch_jars, jars_folder
    from raycap.recipes import load_config
    from raycap.stages.candidates import CANDIDATES
    from raycap.text.parsers import fetch_parser

    if name == "stanza":
        fetch_parser(name)
        return "the English models are ready"
    if found := re.fullmatch(r"stanza-([a-z]{2,4}(?:-[a-z]+)?)", name):
        fetch_parser("stanza", found[1])
        return f"the models for '{found[1]}' are ready"
    if name in BUNDLES:
        fetch_jars(name)
        return f"the jars are in {jars_folder()}"
    if name == "siglip":
        return f"{_fetch_siglip(AuditConfig().model)} is ready"
    if name == "default":
        return ", ".join(dict.fromkeys(map(fetch_one, CANDIDATES)))
    config = load_config(name)
    if config.audit.drop:
        _fetch_siglip(config.audit.model)
    if not config.text.parser_model:
        fetch_parser(config.text.parser, config.text.language)

    from raycap.models.base import model_class
    from raycap.stages.prepare.words import text_tower

    model_class(config.model).encoder_class.from_config(config.encoder, config.model)
    text_tower(config)
    return f"{config.model.base_name(config.encoder)} is ready"


def _fetch_siglip(model: str) -> str:
    from raycap.models.vision.siglip import download_siglip

    download_siglip(model)
    return model
