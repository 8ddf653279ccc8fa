"""`--dry-run`: check data, settings and cluster, and print the plan. Nothing is written."""

import math
import tempfile
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from raycap.config import Config
from raycap.config.decoding import combinations
from raycap.data.cache import DatasetIndex, ShardFiles
from raycap.data.readers.table import CaptionTable
from raycap.data.splits import SplitRule
from raycap.errors import RaycapError, first_line
from raycap.models.base import model_class
from raycap.models.folder import ModelFolder
from raycap.models.vision.siglip import check_siglip
from raycap.progress import warn_of_ignored
from raycap.recipes import changed
from raycap.runs import RunFolder
from raycap.runtime import Capacity, Cluster, parallelism, pools
from raycap.runtime.parallelism import StepCost
from raycap.stages.candidates import Choice
from raycap.stages.checks import check_setup, ignored_by_all
from raycap.stages.choice import choose_model
from raycap.stages.prepare.ingest import count_shards
from raycap.stages.prepare.sources import Sources, open_sources
from raycap.stages.settings import choose_for_data
from raycap.stages.survey import Survey, survey_data
from raycap.stages.train.stage import step_costs
from raycap.storage import Location
from raycap.text.parsers import try_parser
from raycap.training import TrainingPlan


@dataclass(frozen=True)
class CheckedRun:
    """A run that could start, as far as a look at its data shows."""

    folder: RunFolder
    config: Config
    overwrite: bool
    given: Collection[str]
    start: ModelFolder | None  # train.start_from
    sources: Sources
    survey: Survey
    choice: Choice | None = None  # If `default` has just made one.

    @property
    def resumes(self) -> bool:
        return self.folder.record.exists() and not self.overwrite

    def choosing(self, candidates: Mapping[str, Config], cluster: Cluster) -> Self:
        """The run with the model that `default` takes, if there are `candidates`."""
        if not candidates:
            return self
        survey, cache = self.survey, self.folder.cache
        config, choice = choose_model(candidates, self.config, self.given, survey, cluster, cache)
        model_class(config.model).encoder_class.check_config(config.encoder, config.model)
        if config.data.shard_size != self.config.data.shard_size:
            tables = (x for x in self.sources.all if isinstance(x, CaptionTable))
            shards = survey.shards_in_place + sum(count_shards(x, config.data) for x in tables)
            survey = replace(survey, shards=shards)
        return replace(self, config=config, survey=survey, choice=choice)

    def for_data(self) -> tuple[Config, list[str]]:
        """The config with what the data decides, and the reasons."""
        if self.resumes:
            return self.folder.trained_config(), []
        survey = self.survey
        images, words = survey.sizes["train"], survey.word_counts
        changes, reasons = choose_for_data(self.config, images, words, self.given, survey.captions)
        return changed(self.config, changes, self.sources.name), reasons


def describe_run(
    data: str | Sequence[str],
    config: Config,
    run: RunFolder,
    overwrite: bool,
    address: str | None = None,
    given: Collection[str] = (),
    candidates: Mapping[str, Config] | None = None,
) -> dict[str, Any]:
    checked = check_run(data, config, run, overwrite, given)
    with (
        tempfile.TemporaryDirectory() as logs,
        Cluster(address, Location(logs) / "log", config.resources) as cluster,
    ):
        capacity = cluster.capacity()
        checked = checked.choosing(candidates or {}, cluster)
    return describe(checked, capacity)


def check_run(
    data: str | Sequence[str],
    config: Config,
    run: RunFolder,
    overwrite: bool,
    given: Collection[str],
) -> CheckedRun:
    if not (start := check_setup(config, run)):
        model_class(config.model).encoder_class.check_config(config.encoder, config.model)
    if config.audit.drop:
        check_siglip(config.audit.model)
    try_parser(*config.text.parser_arguments)
    sources = open_sources(data, config.data)
    warn_of_ignored(ignored_by_all(sources), given)
    if not overwrite:
        run.refuse_other_settings(config)
    return CheckedRun(run, config, overwrite, given, start, sources, survey_data(sources, config))


def describe(
    run: CheckedRun, capacity: Capacity, data: DatasetIndex | None = None
) -> dict[str, Any]:
    """`data` is a prepared sample with the size of the whole, if there is one."""
    survey, sources = run.survey, run.sources
    config, reasons = run.for_data()
    action = "start"
    if run.folder.record.exists():
        action = "replace" if run.overwrite else "resume"
    shape = data.shape if data else _feature_shape(config)
    batch_size = config.train.images_per_step(survey.sizes["train"])
    costs = _step_costs(config, survey, shape, data)
    job = capacity, config.resources, batch_size, costs
    trainers = str(parallelism.trainers(*job))
    if not costs and not config.resources.workers:
        trainers = f"up to {trainers}"
    if why_fewer := parallelism.describe_choice(*job):
        reasons.append(why_fewer)
    plan = {
        "shards": survey.shards,
        "images": f"about {survey.images:,}" if survey.is_estimate else survey.images,
        "cache": shape if isinstance(shape, str) else _cache(config, survey.images, shape),
        **_workers(capacity, config, survey.shards, trainers),
        "batch_size": batch_size,
        "learning_rate": {phase.name: phase.learning_rate for phase in config.training.phases},
    }
    choice = vars(run.choice) if run.choice else None
    if run.resumes:
        choice = run.folder.read(run.folder.record).get("choice")
    return {
        "run": str(run.folder.place),
        "action": action,
        "data": "; ".join(survey.descriptions),
        "problems": sum(len(source.problems) for source in sources.real),
        "warnings": [warning for source in sources.real for warning in source.warnings],
        "plan": plan | ({"reasons": reasons} if reasons else {}),
        "config": run.config.model_dump(),
        **({"choice": choice} if choice else {}),
    }


def _feature_shape(config: Config) -> tuple[int, int] | str:
    """That of an image's features, or why it is unknown."""
    if config.model.capabilities.pretrained:
        return "known once the model is downloaded"
    try:
        # The shape needs no weights, so none are downloaded.
        untrained = config.encoder.model_copy(update={"pretrained": False})
        return model_class(config.model).encoder_class.from_config(untrained, config.model).shape()
    except RaycapError as error:
        return f"unknown. {first_line(error)}"


def _step_costs(
    config: Config, survey: Survey, shape: tuple[int, int] | str, data: DatasetIndex | None
) -> list[StepCost]:
    """Those of the last round of phases. There are none if they need the encoder's weights."""
    nowhere = Location("nowhere")
    if not data:
        is_live = any(phase.features == "live" for phase in config.training.phases)
        if isinstance(shape, str) or is_live or not survey.sizes["train"]:
            return []
        files, counts = [ShardFiles(nowhere, nowhere)], [[{"train": survey.sizes["train"]}]]
        words = survey.word_counts
        data = DatasetIndex("", files, counts, SplitRule(), None, nowhere, shape, words, [])
    plan = TrainingPlan(config.training, data, nowhere)
    return step_costs(plan, plan.rounds()[-1])


def _cache(config: Config, images: int, shape: tuple[int, int]) -> str:
    # Features are cached before fine-tuning, and again after each round of it.
    tunes = [phase.tunes_encoder for phase in config.training.phases]
    copies = 1 + sum(now and not then for now, then in zip(tunes, [*tunes[1:], False], strict=True))
    size = 2 * math.prod(shape) * images * copies
    amount = f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"
    again = f", {copies} times" if copies > 1 else ""
    return f"{amount} of features, {shape[0]} x {shape[1]} an image{again}"


def _workers(capacity: Capacity, config: Config, shards: int, trainers: str) -> dict[str, str]:
    resources = config.resources
    space, _ = config.model.search_space(config.tune, config.decode)
    planned = {
        "cluster": capacity,
        "parsers": pools.parsers(capacity, resources, config.text, shards),
        "encoders": pools.encoders(capacity, resources, shards),
        "train": trainers,
        "tune": pools.decoders(capacity, resources, len(combinations(space))),
    }
    if share := config.audit.drop:
        planned["audit"] = (
            f"drops {100 * share:g}% of the training captions, by {config.audit.model} "
            f"on {planned['encoders']}"
        )
    if trials := len(config.trial_settings()):
        planned["search"] = f"{trials} trials on {pools.decoders(capacity, resources, trials)}"
    return {stage: str(what) for stage, what in planned.items()}
