"""The stages in order, and single later stages again."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from raycap.config import Config, DataConfig, EvaluateConfig, ResourceConfig, TextConfig
from raycap.data.cache import DatasetIndex
from raycap.data.readers import open_references
from raycap.data.rejects import ReadStats, save_rejects_to, write_rejects
from raycap.data.samples import check_level, warn_problems
from raycap.errors import RaycapError
from raycap.models.base import model_class
from raycap.models.folder import ModelFolder
from raycap.models.vision import int8
from raycap.models.vision.encoder import DESCRIPTION, worker_memory
from raycap.progress import say, warn_of_ignored
from raycap.recipes import changed
from raycap.runs import RunFolder
from raycap.runs.loading import find_model, is_downloaded
from raycap.runs.pruning import keeping_cache
from raycap.runtime import Cluster
from raycap.stages import checks
from raycap.stages.choice import choose_model
from raycap.stages.context import Context, working_on
from raycap.stages.evaluate import (
    blind_baseline,
    caption_blocks,
    evaluate,
    score_captions,
    seen_in_training,
    untrained_blocks,
)
from raycap.stages.prepare import stage as prepare
from raycap.stages.prepare.dropping import CaptionFilter
from raycap.stages.prepare.ingest_dataset import ingest_dataset
from raycap.stages.prepare.plan import plan_prepare
from raycap.stages.prepare.shard_store import ShardStore
from raycap.stages.prepare.sources import Sources, ensure_shards, gather_shards, open_sources
from raycap.stages.prepare.words import prepare_words, text_tower
from raycap.stages.report import write_model_card, write_report
from raycap.stages.settings import RunSettings, changes_for_data
from raycap.stages.survey import survey_data
from raycap.stages.tracking import Tracker, check_tracking
from raycap.stages.train.stage import search, train
from raycap.stages.train.tune_objects import TuneObjects
from raycap.stages.tune.stage import tune
from raycap.storage import Location, fingerprint
from raycap.storage.lock import fill_once
from raycap.training import TrainingPlan

if TYPE_CHECKING:
    from ray.data import Dataset

# Scoring needs words but no parse, so the quick parser serves whichever one trained the model.
_WORDS_ONLY = TextConfig(language="en", written=False)
LastStage = Literal["prepare", "train", "evaluate"]


def run_stages(
    data: "str | Dataset | Sequence[str | Dataset]",
    settings: RunSettings,
    run: RunFolder,
    last: LastStage = "evaluate",
    overwrite: bool = False,
    address: str | None = None,
    objects: TuneObjects | None = None,
) -> dict[str, Any] | None:
    """Do what is missing, up to `last`. Returns the scores if that is the evaluation."""
    config, objects = settings.config, objects or TuneObjects()
    start = checks.check_setup(config, run)
    if not run.search_results.exists() or overwrite:
        objects.check_can_search(config)
    is_new = overwrite or not run.record.exists()
    sources = _open_data(data, config.data, None if is_new else run)
    name, location = sources.name, sources.location
    warn_of_ignored(checks.ignored_by_all(sources), settings.given)
    start_key = start.checksum() if start else None
    with contextlib.ExitStack() as stack:
        # Until the run's record says what it uses.
        unrecorded = stack.enter_context(contextlib.ExitStack())
        if is_new:
            unrecorded.enter_context(keeping_cache(run.cache))
        context = stack.enter_context(working_on(run, config, address, overwrite))
        cluster, profiler = context.cluster, context.profiler
        resumes = run.record.exists() and not overwrite
        if resumes:
            run.refuse_other_settings(config)
            run.refuse_other_start(start_key)
        choice = None
        if settings.candidates and not resumes:
            config, choice = _choose(settings, sources, context)
            settings = replace(settings, config=config, recipe=choice["recipe"])
            context.tracker = Tracker(run, config)
        if last != "prepare" and (overwrite or not run.model.exists()):
            checks.check_capacity(config, cluster.capacity())

        with profiler.of("prepare"):  # Before ingest, so that a wrong name fails in seconds.
            encoder = encoder_for(run, config, start, resumes, cluster)
            cluster.worker_memory = worker_memory(encoder)
            dropping = CaptionFilter.of(config.audit)
            if not resumes:
                text_tower(config)
        store = ShardStore(run.cache, run if resumes else None)
        with profiler.of("ingest"), save_rejects_to(run.problems):
            found = gather_shards(sources, store, run.spool, config.data, cluster)
            del sources  # The caption table of a large set is worth freeing.

        sections = config.data, config.text, config.model
        with profiler.of("prepare"):
            work = plan_prepare(found.shards, encoder, run.cache, *sections, store.resumed)
            key = dropping.key(work) if dropping else work.key
            if resumes:
                run.refuse_other_data(key)
                store.commit()
            checks.check_disk_for_features(work)
            index = prepare.prepare(work, cluster)
        with save_rejects_to(run.problems):
            checks.report_data(name, found, index, config.data, config.model.level)
        problems = found.problems + index.problems
        if dropping:
            checks.check_splits(name, index)
            with profiler.of("audit"):
                index, dropped = dropping.apply(work, index, cluster)
            say(f"data: {dropped}. {index.size('train'):,} train images remain.")
            problems = dropped.problems() + problems

        adapted = run.adapted() if resumes else changes_for_data(config, index, settings.given)
        config = changed(config, adapted, name)
        checks.check_trainable(name, index, config)
        words = None
        if not (resumes and ModelFolder(run.model).description.exists()):
            with profiler.of("prepare"):
                words = prepare_words(config, index, run.cache, cluster)
        # Only now is an old run replaced: a mistake in the data or settings must not cost it.
        asked, recipe = settings.config, settings.recipe
        run.claim(asked, location, key, start_key, overwrite, adapted, recipe, choice)
        if not work.legacy:
            sample = vars(work.distillation.sample) if work.distillation else None
            run.record_shards(found.shards, sample)
        unrecorded.close()
        write_rejects(run.problems, problems)
        if work.distillation and work.distillation.agreement.exists():
            run.agreement.write_bytes(work.distillation.agreement.read_bytes())
        if last == "prepare":
            return None

        def prepare_with(tuned: Location) -> DatasetIndex:
            again = plan_prepare(found.shards, tuned, run.cache, *sections, run)
            whole = prepare.prepare(again, cluster)
            return dropping.apply(again, whole, cluster)[0] if dropping else whole

        shards = {x.captions: shard for x, shard in zip(index.shards, found.shards, strict=True)}
        seconds = config.resources.checkpoint_seconds
        plan = TrainingPlan(config.training, index, run.checkpoints, shards, start, None, seconds)
        plan = replace(plan, word_vectors=words)
        if config.search.space:
            with profiler.of("search"):
                search(context, config, plan, objects)
            config = run.trained_config()
            plan = replace(plan, args=config.training)
        context.tracker = Tracker(run, config)
        with profiler.of("train"):
            index = train(context, plan, prepare_with, may_reuse=not overwrite)
            run.record_final_dataset(index.key)
        if last == "train":
            write_model_card(run)
            return None

        with profiler.of("tune"):
            tune(context, config.tune, config.training, index)
        with profiler.of("evaluate"):
            scores = evaluate(context, config.evaluate, index)
            if cluster.started:
                run.report.remove()
    # Only now are the stage times written. A model that was exported again lacks its card.
    if not (run.report.exists() and (run.model / "README.md").exists()):
        write_report(run, found.shards)
    return scores


def _choose(
    settings: RunSettings, sources: Sources, context: Context
) -> tuple[Config, dict[str, Any]]:
    """Choose the model, and say why. Any Ray Datasets among the `sources` become shards."""
    run, cluster, reading = context.run, context.cluster, settings.config.data
    # Only reading a Dataset tells its size. Its shards are then cut, whatever a recipe would ask.
    fixed = {"data.shard_size": reading.shard_size} if sources.datasets else {}
    with context.profiler.of("ingest"), save_rejects_to(run.problems):
        store = ShardStore(run.cache)
        while sources.datasets:
            dataset = sources.datasets.pop(0)
            sources.real.append(ingest_dataset(dataset, store, run.spool, reading, cluster))
        survey = survey_data(sources, settings.config)
    config, choice = choose_model(
        settings.candidates, settings.config, settings.given, survey, cluster, run.cache
    )
    say(f"model: {choice.reason}\nmodel: {choice.alternative}")
    choice = replace(choice, settings=choice.settings | fixed)
    return changed(config, fixed, sources.name), vars(choice)


def _open_data(data: Any, config: DataConfig, resumed: RunFolder | None) -> Sources:
    try:
        return open_sources(data, config)
    except RaycapError as error:
        if advice := resumed and resumed.advice_to_go_on():
            raise RaycapError(f"{error}{advice}") from error
        raise


def encoder_for(
    run: RunFolder, config: Config, start: ModelFolder | None, resumes: bool, cluster: Cluster
) -> Location:
    """The folder in the cache from which the workers load the encoder."""
    if resumes and (recorded := _recorded_encoder(run, config)):
        return recorded
    if start:
        return prepare.adopt_encoder(start.encoder, run.cache)
    settings = config.encoder
    if not resumes:
        settings = int8.where_faster(settings, cluster.capacity().uses_gpus(config.resources.gpu))
    encoder = model_class(config.model).encoder_class.from_config(settings, config.model)
    checks.check_disk_for_model(encoder, run)
    return prepare.publish_encoder(encoder, run.cache)


def _recorded_encoder(run: RunFolder, config: Config) -> Location | None:
    """A copy of the encoder that the run began with, whatever its name would give today."""
    index = run.first_index()
    if index and (index.encoder / DESCRIPTION).exists():
        return index.encoder
    model = ModelFolder(run.model)
    is_fine_tuned = any(phase.tunes_encoder for phase in config.training.phases)
    if model.description.exists() and not is_fine_tuned:
        return prepare.adopt_encoder(model.encoder, run.cache)
    return None


def tune_again(run: RunFolder, address: str | None = None) -> dict[str, Any]:
    config, index = _trained(run)
    check_tracking(config.tracking)
    with working_on(run, config, address) as context, context.profiler.of("tune"):
        before = ModelFolder(run.model).decoding()
        winner = tune(context, config.tune, config.training, index, again=True)
    write_report(run)
    if winner != before and run.scores.exists():
        say(f"scores.json is of the earlier settings. Renew it: raycap evaluate {run.place}")
    return winner.model_dump(mode="json")


def evaluate_again(run: RunFolder, address: str | None = None) -> dict[str, Any]:
    config, index = _trained(run)
    with working_on(run, config, address) as context, context.profiler.of("evaluate"):
        scores = evaluate(context, config.evaluate, index, again=True)
    write_report(run)
    return scores


def evaluate_on(
    name: str,
    data: str,
    reading: DataConfig | None = None,
    address: str | None = None,
    storage: str = "runs",
    prompt: str | None = None,
) -> dict[str, Any]:
    """Score a dataset, less a run's training images. Only the cache and the log are written to.

    `name` is a run, or any other model, which uses the cache of `storage`.
    """
    run, reading = RunFolder(Location.of(name)), reading or DataConfig()
    source = open_references(data, reading)
    if is_run := run.record.is_file():
        model, config, cache = find_model(run.place.uri), run.load_config(), run.cache
        log, resources, scoring = run.ray_log, config.resources, config.evaluate
    else:
        model, cache = find_model(name), Location.of(storage) / "cache"
        log, resources, scoring = cache / "ray.log", ResourceConfig(), EvaluateConfig()
    settings, family = model.decoding().updated(prompt=prompt), model.config()
    if prompt is not None:
        model.load_model().check_settings(settings)
    with keeping_cache(cache), Cluster(address, log, resources) as cluster:
        found = ensure_shards(source, ShardStore(cache), reading)
        encoder = prepare.adopt_encoder(model.encoder, cache)
        work = plan_prepare(found.shards, encoder, cache, reading, _WORDS_ONLY, family)
        checks.check_disk_for_features(work)
        cluster.worker_memory = worker_memory(encoder)
        if is_downloaded(name) and not cluster.one_node:
            shared = ModelFolder(cache / "models" / fingerprint(encoder.name, model.checksum()))
            copy = partial(model.copy_to, shared.place)
            fill_once(cache, shared.description, "the same model", copy)
            model = shared
        index = prepare.prepare(work, cluster)
        read = ReadStats.of_shards(index.size(None), index.problems, found.missing)
        read.check_limit(data, index.problems + found.problems, reading.max_rejected)
        warn_problems(found.problems + index.problems, found.warnings)
        check_level(index.other_level, index.size(None), family.level, reading)
        blocks = untrained_blocks(run, work, index, cluster) if is_run else index.blocks(None)
        captioned = caption_blocks(model, blocks, cluster, settings)
        trained_on = run.load_index() if is_run else None
        seen = seen_in_training(captioned, trained_on, cluster) if trained_on else None
    tags = (trained_on or index).word_counts["tags"]
    baselines = {"blind": blind_baseline(trained_on, len(captioned))} if trained_on else {}
    scores, _ = score_captions(captioned, seen, tags, settings, scoring, baselines=baselines)
    return scores | {"data": data}


def _trained(run: RunFolder) -> tuple[Config, DatasetIndex]:
    ModelFolder.find(run.place).check()
    if not (index := run.load_index()):
        raise RaycapError(
            f"{run.cache}: no longer holds this run's prepared data. "
            "Repeat the `raycap run` command, which rebuilds it and keeps the model."
        )
    return run.trained_config(), index
