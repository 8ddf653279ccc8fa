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
    out: Annotated[str, Option(help="The folder for the shards.", metavar="URI")],
    images: Images = None,
    kind: Format = None,
    image_column: ImageColumn = None,
    caption_column: CaptionColumn = None,
    split_column: SplitColumn = None,
    settings: Settings = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace earlier shards.")] = False,
) -> None:
    """Write WebDataset shards and a manifest."""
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
    listing: Annotated[bool, Option("--list", help="Print a JSON line for each image.")] = False,
    quick: Annotated[bool, Option("--quick", help="Open only a sample of the images.")] = False,
) -> None:
    """Count what is usable, and list every problem."""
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
    out: Annotated[Path, Option(help="The folder for the scenes.", metavar="DIR")],
    count: Annotated[int, Option(help="How many to draw.")] = 2000,
    seed: Annotated[int, Option(min=0, help="The same seed draws the same scenes.")] = 0,
    black: Annotated[bool, Option("--black", help="Draw in black lines only.")] = False,
    drawings: Annotated[
        Path | None, Option(help="Compose from this Quick, Draw! strokes file.", metavar="FILE")
    ] = None,
    kinds: Annotated[
        str, Option(help="Its categories to use, as in cat,apple,chair.", metavar="NAMES")
    ] = "",
) -> None:
    """Draw sketch scenes, with generated captions."""
    from raycap.data.scenes import write_scenes
    from raycap.progress import Progress

    with Progress("scenes", count, "scenes") as progress:
        names = [name for name in kinds.split(",") if name.strip()]
        write_scenes(out, count, seed, (), progress.advance, black, drawings, names)
    print(f"{count:,} generated scenes in {out}")
