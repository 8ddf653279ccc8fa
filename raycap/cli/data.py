"""Commands that make or examine datasets."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from raycap.cli.options import Data, DataOptions, Json, Out, SkipDamaged, with_option_groups
from raycap.cli.output import print_audit, print_inspection, print_json
from raycap.errors import RaycapError
from raycap.progress import Progress, say

commands = typer.Typer()


@commands.command()
@with_option_groups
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
    if written.account and written.problems:
        say(f"ingest: {written.account}")
    count = sum(shard.samples or 0 for shard in written.shards)
    print(f"{count:,} images in {len(written.shards):,} shards in {out}")


@commands.command()
@with_option_groups
def inspect(
    data: Data,
    options: DataOptions,
    skip_damaged: SkipDamaged = False,
    as_json: Json = False,
    listing: Annotated[bool, Option("--list", help="List the images, as JSON Lines.")] = False,
    quick: Annotated[bool, Option("--quick", help="Look at a sample only.")] = False,
) -> None:
    """Check a dataset before training.

    Prints its format, splits, caption lengths, vocabulary size, a few parsed captions, and the rows
    and images that cannot be used.
    """
    from raycap.commands.inspect import inspect
    from raycap.data.samples import warn_problems

    config = options.config(skip_damaged=skip_damaged)
    found = inspect(data, config.data, quick)
    if listing:
        for line in found.listing():
            print_json(line)
        warn_problems(found.problems, found.warnings)
    elif as_json:
        print_json(found.summary(config.text), indent=1)
    else:
        print_inspection(found.summary(config.text))
    if found.damage:
        raise found.damage
    if not found.entries:
        raise RaycapError(f"{data}: holds no usable sample.")


@commands.command()
@with_option_groups
def audit(
    data: Data,
    options: DataOptions,
    skip_damaged: SkipDamaged = False,
    as_json: Annotated[bool, Option("--json", help="Print every caption, as JSON Lines.")] = False,
    out: Annotated[
        str | None, Option(help="Also write a page with the images.", metavar="FILE.html")
    ] = None,
) -> None:
    """List a dataset's captions, the most suspect first.

    The score is the cosine between a caption and its image under SigLIP 2, a download of 1.5 GB.
    File names and boilerplate score 0.1 less. Texts that are on many images are noted, and so are
    images that are in two splits. `raycap run --set audit.drop=0.05` trains without the worst 5%.
    """
    from raycap.web.audit.page import audit_page, check_page_file

    config = options.config(skip_damaged=skip_damaged)
    page = check_page_file(out) if out else None

    from raycap.commands.audit import audit

    found = audit(data, config.data, config.audit)
    if page:  # First, as a reader such as `head` may close the output.
        page.write_bytes(audit_page(found).encode())
        say(f"The page is {page}")
    if as_json:
        for finding in found.findings:
            print_json(finding.as_json())
    else:
        print_audit(found)


@commands.command()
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
