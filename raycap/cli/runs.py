"""Commands that make a run, or work on one."""

from collections.abc import Callable
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from raycap.cli.comparison import print_comparison
from raycap.cli.options import (
    Address,
    CaptionColumn,
    Data,
    Format,
    ImageColumn,
    Images,
    Json,
    Recipe,
    Run,
    Settings,
    SkipDamaged,
    SplitColumn,
    column_flags,
    config_of,
)
from raycap.cli.output import print_evaluation, print_json

commands = typer.Typer()


def _stages_until(last: Literal["prepare", "train", "evaluate"]) -> Callable[..., None]:
    def command(
        data: Data,
        recipe: Recipe = "default",
        storage: Annotated[str, Option(help="Where runs and caches go.", metavar="URI")] = "runs",
        name: Annotated[
            str | None, Option(help="The run's name. By default, the recipe's.")
        ] = None,
        settings: Settings = None,
        images: Images = None,
        kind: Format = None,
        image_column: ImageColumn = None,
        caption_column: CaptionColumn = None,
        split_column: SplitColumn = None,
        skip_damaged: SkipDamaged = False,
        address: Address = None,
        dry_run: Annotated[bool, Option("--dry-run", help="Check, and print the plan.")] = False,
        overwrite: Annotated[bool, Option("--overwrite", help="Replace the run.")] = False,
    ) -> None:
        import yaml

        from raycap.recipes import run_name
        from raycap.runs.folder import RunFolder
        from raycap.storage import Location

        columns = column_flags(image_column, caption_column, split_column)
        config = config_of(
            recipe, settings, images, format=kind, skip_damaged=skip_damaged, **columns
        )
        run = RunFolder.named(Location.of(storage), run_name(recipe) if name is None else name)
        if dry_run:
            from raycap.stages.dry_run import describe_run

            plan = describe_run(data, config, run, overwrite, address)
            resolved = {"config": plan.pop("config")}
            print(yaml.safe_dump(plan, sort_keys=False), end="")
            print(yaml.safe_dump(resolved, sort_keys=False, default_flow_style=None), end="")
            return
        from raycap.stages.pipeline import run_stages

        if scores := run_stages(data, config, run, last, overwrite, address):
            print_evaluation(scores)
            print(f"\nThe report is {run.report}")
        print(f"Prepared for {run.place}" if last == "prepare" else f"The model is in {run.model}")

    return command


commands.command("run", help="Prepare, train, tune and score. Run it again to resume.")(
    _stages_until("evaluate")
)
commands.command("prepare", help="Parse the captions and encode the images.")(
    _stages_until("prepare")
)
commands.command("train", help="Prepare and train, without tuning or scoring.")(
    _stages_until("train")
)


@commands.command()
def tune(run: Run, address: Address = None) -> None:
    """Search beam sizes and γ again, on the validation set."""
    from raycap.runs.folder import RunFolder
    from raycap.stages.pipeline import tune_again

    print_json(tune_again(RunFolder.existing(run), address))


@commands.command()
def evaluate(
    run: Run,
    data: Annotated[
        str | None, Option(help="Score every image of this dataset instead.", metavar="DATA")
    ] = None,
    images: Images = None,
    address: Address = None,
    as_json: Json = False,
) -> None:
    """Score a run on its test set again, or on other data."""
    from raycap.runs.folder import RunFolder
    from raycap.stages.pipeline import evaluate_again, evaluate_on

    folder = RunFolder.existing(run)
    scores = evaluate_on(folder, data, images, address) if data else evaluate_again(folder, address)
    if as_json:
        print_json(scores, indent=1)
    else:
        print_evaluation(scores)


@commands.command()
def compare(
    runs: Annotated[list[str], Argument(help="Scored runs. The first is the baseline.")],
    markdown: Annotated[bool, Option("--markdown", help="Print Markdown tables.")] = False,
    as_json: Json = False,
) -> None:
    """Print scores side by side, with paired bootstrap intervals."""
    from raycap.commands.compare import compare

    if as_json:
        print_json(compare(runs), indent=1)
    else:
        print_comparison(compare(runs), markdown)
