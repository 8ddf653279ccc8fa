"""The stages in order, and single later stages again."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from raycap.config import Config, DataConfig, EncoderConfig, ModelConfig, TextConfig
from raycap.data.cache.index import DatasetIndex
from raycap.data.rejects import listed_in, write_rejects
from raycap.data.samples import warn_of
from raycap.data.sources.source import open_source
from raycap.errors import RaycapError
from raycap.models.base import model_class
from raycap.models.folder import ModelFolder
from raycap.progress import say
from raycap.recipes import trial_configs
from raycap.runs.folder import RunFolder
from raycap.runs.profiler import StageProfiler
from raycap.runs.resuming import with_stored_tolerance
from raycap.runtime.cluster import Cluster
from raycap.stages import checks
from raycap.stages.evaluate.stage import caption_blocks, evaluate, score_captions, seen_in_training
from raycap.stages.prepare import stage as prepare
from raycap.stages.prepare.ingest import shards_for
from raycap.stages.report.stage import write_model_card, write_report
from raycap.stages.tracking import Tracker, check_tracking
from raycap.stages.train.hyperparameters import Trial, search
from raycap.stages.train.stage import train
from raycap.stages.tune.stage import tune
from raycap.storage import Location
from raycap.training.plan import TrainingPlan

LastStage = Literal["prepare", "train", "evaluate"]


def run_stages(
    data: str,
    config: Config,
    run: RunFolder,
    last: LastStage = "evaluate",
    overwrite: bool = False,
    address: str | None = None,
) -> dict[str, Any] | None:
    """Do what is missing, up to `last`. Returns the scores if that is the evaluation."""
    config = config if overwrite else with_stored_tolerance(config, run.config)
    start = checks.check_setup(config, run)
    source = open_source(data, config.data)
    start_key = start.checksum() if start else None
    with _working_on(run, config, address, overwrite) as (cluster, profiler):
        if not overwrite:
            run.refuse_other_settings(config)
            run.refuse_other_start(start_key)
        if last != "prepare" and (overwrite or not run.model.exists()):
            checks.check_capacity(config, cluster.capacity())
        with profiler.of("prepare"):  # Before ingest, so that a wrong name fails in seconds.
            encoder = _cached_encoder(config.encoder, config.model, start, run.cache)
        with profiler.of("ingest"), listed_in(run.problems):
            found = shards_for(source, run.cache, config.data, partial(cluster.map, "check"))
            del source  # The caption table of a large set is worth freeing.
        sections = config.data, config.text, config.model
        with profiler.of("prepare"):
            work = prepare.plan(found.shards, encoder, run.cache, *sections)
            if not overwrite:
                run.refuse_other_data(work.key)
            index = prepare.prepare(work, cluster)
        with listed_in(run.problems):
            checks.report_data(data, found, index, config.data, config.model.level)
        # Only now is an old run replaced: a mistake in the data or settings must not cost it.
        checks.check_trainable(data, index, config)
        run.claim(config, str(Location.of(data)), work.key, start_key, overwrite)
        write_rejects(run.problems, found.problems + index.problems)
        if work.distillation and work.distillation.agreement.exists():
            run.agreement.write_bytes(work.distillation.agreement.read_bytes())
        if last == "prepare":
            return None

        def prepare_with(tuned: Location) -> DatasetIndex:
            return prepare.prepare(prepare.plan(found.shards, tuned, run.cache, *sections), cluster)

        shards = {job.files.captions: job.shard for job in work.jobs}
        seconds = config.resources.checkpoint_seconds
        plan = TrainingPlan(config.training, index, run.checkpoints, shards, start, None, seconds)
        if config.search.space:
            plans = [replace(plan, args=variant.training) for variant in trial_configs(config)]
            trials = list(map(Trial, config.trial_settings(), plans))
            with profiler.of("search"):
                search(run, config.search, trials, cluster, Tracker(run, config))
            config = run.trained_config()
        plan, tracker = replace(plan, args=config.training), Tracker(run, config)
        with profiler.of("train"):
            index = train(run, plan, cluster, tracker, prepare_with, may_reuse=not overwrite)
            run.record_final_dataset(index.key)
        if last == "train":
            write_model_card(run)
            return None
        with profiler.of("tune"):
            tune(run, config.tune, config.training, index, cluster, tracker)
        with profiler.of("evaluate"):
            scores = evaluate(run, config.evaluate, index, cluster)
            if cluster.started:
                run.report.remove()
    if not run.report.exists():  # Only now are the stage times written.
        write_report(run, found.shards)
    return scores


def tune_again(run: RunFolder, address: str | None = None) -> dict[str, Any]:
    config, index = _trained(run)
    check_tracking(config.tracking)
    with _working_on(run, config, address) as (cluster, profiler), profiler.of("tune"):
        before = ModelFolder(run.model).decoding()
        tracker = Tracker(run, config)
        winner = tune(run, config.tune, config.training, index, cluster, tracker, again=True)
    write_report(run)
    if winner != before and run.scores.exists():
        say(f"scores.json is of the earlier settings. Renew it: raycap evaluate {run.place}")
    return winner.model_dump()


def evaluate_again(run: RunFolder, address: str | None = None) -> dict[str, Any]:
    config, index = _trained(run)
    with _working_on(run, config, address) as (cluster, profiler), profiler.of("evaluate"):
        scores = evaluate(run, config.evaluate, index, cluster, again=True)
    write_report(run)
    return scores


def evaluate_on(
    run: RunFolder, data: str, images: str | None = None, address: str | None = None
) -> dict[str, Any]:
    """Score every image of another dataset. Only the cache and the log are written to."""
    model = ModelFolder.find(run.place)
    config, reading = run.load_config(), DataConfig(images=images, max_rejected=1)
    found = shards_for(open_source(data, reading), run.cache, reading)
    encoder = prepare.adopt_encoder(model.encoder, run.cache)
    # Scoring needs words but no parse, so the quick parser serves whichever one trained the model.
    work = prepare.plan(found.shards, encoder, run.cache, reading, TextConfig(), config.model)
    with Cluster(address, run.ray_log, config.resources) as cluster:
        index = prepare.prepare(work, cluster)
        warnings = found.warnings + checks.level_warnings(index, config.model.level)
        warn_of(found.problems + index.problems, warnings)
        captioned = caption_blocks(model, index.blocks(None), cluster)
        trained_on = run.load_index()
        seen = seen_in_training(captioned, trained_on, cluster) if trained_on else None
    tags = (trained_on or index).word_counts["tags"]
    scores, _ = score_captions(captioned, seen, tags, model.decoding(), config.evaluate)
    return scores | {"data": data}


@contextlib.contextmanager
def _working_on(
    run: RunFolder, config: Config, address: str | None, overwrite: bool = False
) -> Iterator[tuple[Cluster, StageProfiler]]:
    profiler, cluster = StageProfiler(), Cluster(address, run.ray_log, config.resources)
    with run.locked(cluster.interrupter.stop), cluster:
        try:
            yield cluster, profiler
        except KeyboardInterrupt:
            if not cluster.interrupter.cause:
                say(f"Interrupted. The same command{' without --overwrite' * overwrite} resumes.")
            raise
        finally:
            # What ended the run, such as a full disk, may hinder this too, and matters more.
            with contextlib.suppress(RaycapError):
                if cluster.started and run.record.exists():
                    profiler.add_to(run.stages)


def _trained(run: RunFolder) -> tuple[Config, DatasetIndex]:
    ModelFolder.find(run.place)
    if not (index := run.load_index()):
        raise RaycapError(
            f"{run.cache}: no longer holds this run's prepared data. "
            "Repeat the `raycap run` command, which rebuilds it and keeps the model."
        )
    return run.trained_config(), index


def _cached_encoder(
    config: EncoderConfig, model: ModelConfig, start: ModelFolder | None, cache: Location
) -> Location:
    if start:
        return prepare.adopt_encoder(start.encoder, cache)
    encoder = model_class(model).encoder_class.from_config(config, model)
    return prepare.publish_encoder(encoder, cache)
