"""Commands that make a run, or work on one."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

import yaml
from typer import Argument, Option

from raycap.cli.options import (
    Address,
    DataOptions,
    Json,
    Prompt,
    Run,
    SkipDamaged,
)
from raycap.cli.output import print_evaluation, print_json, print_verdict
from raycap.errors import RaycapError
from raycap.recipes import run_name
from raycap.runs import RunFolder
from raycap.stages.settings import settings_for
from raycap.storage import Location


def _stages_until(last: Literal["prepare", "train", "evaluate"], help: str) -> Callable[..., None]:
    def command(
        data: Annotated[
            list[str],
            Argument(
                help="A folder, a caption file or shards. May be a glob or a URI. Several are "
                "trained on together."
            ),
        ],
        options: DataOptions,
        recipe: Annotated[
            str,
            Option(
                help="One of `raycap recipes`, or a YAML file. The default chooses a model to suit "
                "the data and the machines.",
                metavar="NAME|FILE",
            ),
        ] = "default",
        storage: Annotated[
            str, Option(help="Folder for runs and their cache, local or s3://.", metavar="URI")
        ] = "runs",
        name: Annotated[
            str | None, Option(help="The run's folder in --storage. Default: the recipe's name.")
        ] = None,
        skip_damaged: SkipDamaged = False,
        address: Address = None,
        dry_run: Annotated[
            bool, Option("--dry-run", help="Check everything, print the plan, write nothing.")
        ] = False,
        estimate: Annotated[
            bool,
            Option("--estimate", help="As --dry-run, and time a sample to predict each stage."),
        ] = False,
        overwrite: Annotated[
            bool, Option("--overwrite", help="Replace a run of this name instead of resuming it.")
        ] = False,
    ) -> None:

        run = RunFolder.named(Location.of(storage), run_name(recipe) if name is None else name)
        overrides = options.overrides(skip_damaged=skip_damaged)
        settings = settings_for(run, recipe, overrides, overwrite)
        if estimate:
            from raycap.stages.estimate.stages import estimate_run

            _print_plan(estimate_run(data, settings, run, last, overwrite, address))
            return
        if dry_run:
            from raycap.stages.dry_run import describe_run

            config, given, candidates = settings.config, settings.given, settings.candidates
            _print_plan(describe_run(data, config, run, overwrite, address, given, candidates))
            return
        from raycap.stages.pipeline import run_stages

        if scores := run_stages(data, settings, run, last, overwrite, address):
            print_evaluation(scores)
            print(f"\nThe report is {run.report}")
        elif last == "train":
            print_verdict(run.read(run.scores) or {"start": run.read(run.start)})
        print(f"Prepared for {run.place}" if last == "prepare" else f"The model is in {run.model}")

    command.__doc__ = help
    return command


def _print_plan(plan: dict[str, Any]) -> None:
    """The long config is written compactly. What follows it stays on the screen."""
    for name, value in plan.items():
        style = None if name == "config" else False
        print(yaml.safe_dump({name: value}, sort_keys=False, default_flow_style=style), end="")


run = _stages_until(
    "evaluate",
    "Train, tune and score a model on a dataset.\n\nParses the captions, encodes the images, "
    "trains, tunes the decoding settings on the validation set, and scores the test set. "
    "Repeat the command to resume.",
)
prepare = _stages_until(
    "prepare",
    "Parse captions and encode images, without training.\n\nThe results are cached in "
    "--storage, where `raycap run` reuses them.",
)
train = _stages_until(
    "train",
    "Prepare and train, without tuning or scoring.\n\nRepeat the command to resume. `raycap "
    "run` with the same arguments does the rest.",
)


def tune(run: Run, address: Address = None) -> None:
    """Tune a run's decoding settings again.

    Tries the beam sizes and length bonuses (γ) listed under `tune` in the run's config.yaml on the
    validation set, and saves the best with the model. Follow it with `raycap evaluate`.
    """
    from raycap.stages.pipeline import tune_again

    print_json(tune_again(RunFolder.existing(run), address))


def evaluate(
    run: Annotated[str, Argument(help="A run. With --data, any model that `caption` takes.")],
    options: DataOptions,
    data: Annotated[
        str | None,
        Option(help="Score this dataset instead, less a run's training images.", metavar="DATA"),
    ] = None,
    prompt: Prompt = None,
    storage: Annotated[
        str, Option(help="For a model that is no run: where the cache goes.", metavar="URI")
    ] = "runs",
    address: Address = None,
    as_json: Json = False,
) -> None:
    """Score a run on its test set, or any model on other data.

    With --data, a run's saved scores are left alone.
    """
    from raycap.stages.pipeline import evaluate_again, evaluate_on

    if data:
        scores = evaluate_on(run, data, options.config().data, address, storage, prompt)
    elif prompt is not None:
        raise RaycapError("--prompt needs --data: a run's saved scores are of its own prompt.")
    elif options.overrides():
        raise RaycapError("--set and the flags for reading data need --data.")
    else:
        try:
            folder = RunFolder.existing(run)
        except RaycapError as error:
            raise RaycapError(f"{error} To score any other model, add --data.") from None
        scores = evaluate_again(folder, address)
    if as_json:
        print_json(scores, indent=1)
    else:
        print_evaluation(scores)
