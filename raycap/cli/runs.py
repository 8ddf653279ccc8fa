"""Commands that make a run, work on one, or use its model."""

from collections.abc import Callable
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from raycap.cli.comparison import print_comparison
from raycap.cli.options import Address, Data, Images, Json, Recipe, Run, Settings, config_of
from raycap.cli.output import plain, print_evaluation, print_json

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
        address: Address = None,
        dry_run: Annotated[bool, Option("--dry-run", help="Check, and print the plan.")] = False,
        overwrite: Annotated[bool, Option("--overwrite", help="Replace the run.")] = False,
    ) -> None:
        import yaml

        from raycap.recipes import run_name
        from raycap.stages.run_folder import RunFolder
        from raycap.storage import Location

        config = config_of(recipe, settings, images)
        run = RunFolder.named(Location.of(storage), run_name(recipe) if name is None else name)
        if dry_run:
            from raycap.stages.dry_run import describe_run

            plan = describe_run(data, config, run, overwrite, address)
            print(yaml.safe_dump(plan, sort_keys=False, default_flow_style=None), end="")
            return
        from raycap.stages.pipeline import run_stages

        if scores := run_stages(data, config, run, last, overwrite, address):
            print_evaluation(scores)
            print()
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
    from raycap.stages.pipeline import tune_again
    from raycap.stages.run_folder import RunFolder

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
    from raycap.stages.pipeline import evaluate_again, evaluate_on
    from raycap.stages.run_folder import RunFolder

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
    from raycap.stages.compare import compare

    if as_json:
        print_json(compare(runs), indent=1)
    else:
        print_comparison(compare(runs), markdown)


@commands.command()
def caption(
    model: Annotated[str, Argument(help="A run, or its model/ folder.")],
    images: Annotated[list[str], Argument(help="Images, folders of them, or shards.")],
    skeleton_gamma: Annotated[float | None, Option(help="Higher names more things.")] = None,
    attribute_gamma: Annotated[float | None, Option(help="Higher describes each more.")] = None,
    skeleton_beam: Annotated[int | None, Option(help="The skeleton's beam size.")] = None,
    attribute_beam: Annotated[int | None, Option(help="The attributes' beam size.")] = None,
    skeleton_words: Annotated[int | None, Option(help="The longest skeleton.")] = None,
    attribute_words: Annotated[int | None, Option(help="The most attributes of a word.")] = None,
    stop_threshold: Annotated[float | None, Option(help="Higher writes more sentences.")] = None,
    sentences: Annotated[int | None, Option(help="The most sentences of a paragraph.")] = None,
    as_json: Json = False,
    out: Annotated[str | None, Option(help="Also write COCO results.", metavar="FILE")] = None,
) -> None:
    """Caption images, a line each. Settings default to the tuned ones."""
    from raycap.data.samples import Problem
    from raycap.progress import say
    from raycap.stages.caption import caption_all, check_results_file

    settings: dict[str, float | None] = {
        "skeleton_gamma": skeleton_gamma,
        "attribute_gamma": attribute_gamma,
        "skeleton_beam": skeleton_beam,
        "attribute_beam": attribute_beam,
        "skeleton_words": skeleton_words,
        "attribute_words": attribute_words,
        "stop_threshold": stop_threshold,
        "sentences": sentences,
    }
    results_file = check_results_file(out) if out else None
    results, failed = [], False
    for item in caption_all(model, images, settings):
        if isinstance(item, Problem):
            say(f"Error: {item.where}: {item.cause}.")
            failed = True
            continue
        if as_json:
            print_json(item.line)
        else:
            print(f"{plain(item.line['image'])}\t{item.line['caption']}", flush=True)
        if results_file:
            results.append({"image_id": item.image_id, "caption": item.line["caption"]})
    if results_file and results:
        results_file.write_json(results)
    raise typer.Exit(int(failed))
