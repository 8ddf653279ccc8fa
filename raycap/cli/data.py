"""Commands that make or examine datasets."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from raycap.cli.options import (
    CaptionColumn,
    Data,
    Format,
    ImageColumn,
    Images,
    Json,
    Settings,
    SkipDamaged,
    SplitColumn,
    column_flags,
    config_of,
)
from raycap.cli.output import print_inspection, print_json

commands = typer.Typer()


@commands.command()
def ingest(
    data: Data,
    out: Annotated[str, Option(help="Output folder, local or s3://.", metavar="URI")],
    images: Images = None,
    kind: Format = None,
    image_column: ImageColumn = None,
    caption_column: CaptionColumn = None,
    split_column: SplitColumn = None,
    settings: Settings = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace shards already in --out.")
    ] = False,
) -> None:
    """Convert a dataset to WebDataset shards.

    `raycap run` does this by itself, in its cache. Use ingest to keep the shards, or to upload them
    to S3. Only data.* settings apply.
    """
    from raycap.data.samples import warn_of
    from raycap.progress import say
    from raycap.stages.prepare.ingest import ingest
    from raycap.storage import Location

    columns = column_flags(image_column, caption_column, split_column)
    config = config_of("default", settings, images, format=kind, **columns)
    written = ingest(data, Location.of(out), config.data, overwrite)
    warn_of(written.problems, written.warnings)
    if written.account and written.problems:
        say(f"ingest: {written.account}")
    count = sum(shard.samples or 0 for shard in written.shards)
    print(f"{count:,} images in {len(written.shards):,} shards in {out}")


@commands.command()
def inspect(
    data: Data,
    images: Images = None,
    kind: Format = None,
    image_column: ImageColumn = None,
    caption_column: CaptionColumn = None,
    split_column: SplitColumn = None,
    skip_damaged: SkipDamaged = False,
    settings: Settings = None,
    as_json: Json = False,
    listing: Annotated[
        bool, Option("--list", help="Print each image's split and captions as JSON Lines.")
    ] = False,
    quick: Annotated[
        bool, Option("--quick", help="Open only 2,000 images, from at most 8 shards.")
    ] = False,
) -> None:
    """Check a dataset before training.

    Prints its format, splits, caption lengths, vocabulary size, a few parsed captions, and the rows
    and images that cannot be used.
    """
    from raycap.commands.inspect import inspect
    from raycap.data.samples import warn_of
    from raycap.errors import RaycapError

    columns = column_flags(image_column, caption_column, split_column)
    config = config_of(
        "default", settings, images, format=kind, skip_damaged=skip_damaged, **columns
    )
    found = inspect(data, config.data, quick)
    if listing:
        for line in found.listing():
            print_json(line)
        warn_of(found.problems, found.warnings)
    elif as_json:
        print_json(found.summary(config.text), indent=1)
    else:
        print_inspection(found.summary(config.text))
    if found.damage:
        raise found.damage
    if not found.entries:
        raise RaycapError(f"{data}: holds no usable sample.")


@commands.command()
def scenes(
    out: Annotated[Path, Option(help="Output folder.", metavar="DIR")],
    count: Annotated[int, Option(help="Number of scenes.")] = 2000,
    seed: Annotated[int, Option(min=0, help="Random seed.")] = 0,
    black: Annotated[bool, Option("--black", help="Draw black lines, without colour.")] = False,
    drawings: Annotated[
        Path | None,
        Option(help="Take the objects from this Quick, Draw! strokes file.", metavar="FILE"),
    ] = None,
    kinds: Annotated[
        str,
        Option(
            help="Categories to take from --drawings, such as cat,apple,chair.", metavar="NAMES"
        ),
    ] = "",
) -> None:
    """Generate a toy dataset of captioned drawings.

    Train on it with `raycap run DIR --recipe demo`.
    """
    from raycap.data.scenes import write_scenes
    from raycap.progress import Progress

    with Progress("scenes", count, "scenes") as progress:
        names = [name for name in kinds.split(",") if name.strip()]
        write_scenes(out, count, seed, (), progress.advance, black, drawings, names)
    print(f"{count:,} generated scenes in {out}")
