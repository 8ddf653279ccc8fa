"""The stages in order, and single later stages again."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from raycap.config import Config, DataConfig, TextConfig
from raycap.data.cache.index import DatasetIndex
from raycap.data.rejects import Account, listed_in, write_rejects
from raycap.data.samples import SPLITS, warn_of
from raycap.data.shards.shard_set import ShardSet
from raycap.data.sources.source import open_source
from raycap.data.statistics import unknown_warning
from raycap.errors import RaycapError
from raycap.models.folder import ModelFolder
from raycap.models.skeleton_key.transfer import check_fit
from raycap.models.vision.encoder import GridEncoder
from raycap.progress import say
from raycap.runs.folder import RunFolder
from raycap.runs.profiler import StageProfiler
from raycap.runs.resuming import as_begun
from raycap.runtime import pools
from raycap.runtime.cluster import Cluster
from raycap.runtime.shared_disk import refuse_job_folder
from raycap.stages.evaluate import stage as evaluate
from raycap.stages.prepare import ingest
from raycap.stages.prepare import stage as prepare
from raycap.stages.report.stage import write_model_card, write_report
from raycap.stages.tracking import check_tracking
from raycap.stages.train import hyperparameters as search
from raycap.stages.train import stage as train
from raycap.stages.tune import stage as tune
from raycap.storage import Location
from raycap.text.language import english_warning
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
    config = config if overwrite else as_begun(config, run.config)
    start = check_setup(config, run)
    source = open_source(data, config.data)
    start_key = start.checksum() if start else None
    with _working_on(run, config, address, overwrite) as (cluster, usage):
        if not overwrite:
            run.refuse_other_settings(config)
            run.refuse_other_start(start_key)
        if last != "prepare" and (overwrite or not run.model.exists()):
            _refuse_the_unschedulable(config, cluster)
        with usage.of("prepare"):  # Before ingest, so that a wrong name fails in seconds.
            encoder = _cached_encoder(config, start, run.cache)
        with usage.of("ingest"), listed_in(run.problems):
            found = ingest.shards_for(source, run.cache, config.data, partial(cluster.map, "check"))
            del source  # The caption table of a large set is worth freeing.
        with usage.of("prepare"):
            work = prepare.plan(found.shards, encoder, config, run.cache)
            if not overwrite:
                run.refuse_other_data(work.key)
            index = prepare.prepare(work, config, cluster)
        with listed_in(run.problems):
            _summarise(data, found, index, config)
        # Only now is an old run replaced: a mistake in the data or settings must not cost it.
        _require_trainable(data, index, config)
        run.claim(config, str(Location.of(data)), work.key, start_key, overwrite)
        write_rejects(run.problems, found.problems + index.problems)
        if work.distillation and work.distillation.agreement.exists():
            run.agreement.write_bytes(work.distillation.agreement.read_bytes())
        if last == "prepare":
            return None

        def prepare_with(tuned: Location) -> DatasetIndex:
            again = prepare.plan(found.shards, tuned, config, run.cache)
            return prepare.prepare(again, config, cluster)

        shards = {job.files.captions: job.shard for job in work.jobs}
        training = TrainingPlan(config, index, run.checkpoints, shards, start)
        if config.search.space:
            with usage.of("search"):
                search.search(run, training, cluster)
            training = replace(training, config=(config := run.trained_config()))
        with usage.of("train"):
            index = train.train(run, training, cluster, prepare_with, may_reuse=not overwrite)
            run.record_final_dataset(index.key)
        if last == "train":
            write_model_card(run)
            return None
        with usage.of("tune"):
            tune.tune(run, config, index, cluster)
        with usage.of("evaluate"):
            scores = evaluate.evaluate(run, index, config, cluster)
            if cluster.started:
                run.report.remove()
    if not run.report.exists():  # Only now are the stage times written.
        write_report(run, found.shards)
    return scores


def check_setup(config: Config, run: RunFolder) -> ModelFolder | None:
    """Fail on all that can be known without the data. Returns the model to start from, if any."""
    refuse_job_folder(run.place)
    check_tracking(config.tracking)
    prepare.check_parser(config.text)
    variants = [config, *search.variants(config)]
    if not config.train.start_from:
        return None
    start = ModelFolder.find(Location.of(config.train.start_from))
    if start.place == run.model:
        raise RaycapError(f"train.start_from: {start.place} is this run's own. Use another --name.")
    for variant in variants:
        check_fit(start, variant)
    return start


def tune_again(run: RunFolder, address: str | None = None) -> dict[str, Any]:
    config, index = _trained(run)
    check_tracking(config.tracking)
    with _working_on(run, config, address) as (cluster, usage), usage.of("tune"):
        before = ModelFolder(run.model).decoding()
        winner = tune.tune(run, config, index, cluster, again=True)
    write_report(run)
    if winner != before and run.scores.exists():
        say(f"scores.json is of the earlier settings. Renew it: raycap evaluate {run.place}")
    return winner.model_dump()


def evaluate_again(run: RunFolder, address: str | None = None) -> dict[str, Any]:
    config, index = _trained(run)
    with _working_on(run, config, address) as (cluster, usage), usage.of("evaluate"):
        scores = evaluate.evaluate(run, index, config, cluster, again=True)
    write_report(run)
    return scores


def evaluate_on(
    run: RunFolder, data: str, images: str | None = None, address: str | None = None
) -> dict[str, Any]:
    """Score every image of another dataset. Only the cache and the log are written to."""
    model = ModelFolder.find(run.place)
    # Scoring needs words but no parse, so the quick parser serves whichever one trained the model.
    other = {"data": DataConfig(images=images, max_rejected=1), "text": TextConfig()}
    config = run.load_config().model_copy(update=other)
    found = ingest.shards_for(open_source(data, config.data), run.cache, config.data)
    encoder = prepare.adopt_encoder(model.encoder, run.cache)
    with Cluster(address, run.ray_log, config.resources) as cluster:
        work = prepare.plan(found.shards, encoder, config, run.cache)
        index = prepare.prepare(work, config, cluster)
        warn_of(found.problems + index.problems, found.warnings + _level_warnings(index, config))
        captioned = evaluate.caption_blocks(model, index.blocks(None), config.resources, cluster)
        key = run.final_dataset_key()
        has_data = DatasetIndex.place(run.cache, key).exists()
        trained_on = DatasetIndex.load(run.cache, key) if has_data else None
        seen = evaluate.seen_in_training(captioned, trained_on, cluster) if trained_on else None
    tags = (trained_on or index).word_counts["tags"]
    scores, _ = evaluate.describe(captioned, seen, tags, model.decoding(), config.evaluate)
    return scores | {"data": data}


@contextlib.contextmanager
def _working_on(
    run: RunFolder, config: Config, address: str | None, overwrite: bool = False
) -> Iterator[tuple[Cluster, StageProfiler]]:
    usage, cluster = StageProfiler(), Cluster(address, run.ray_log, config.resources)
    with run.locked(cluster.interrupter.stop), cluster:
        try:
            yield cluster, usage
        except KeyboardInterrupt:
            if not cluster.interrupter.cause:
                say(f"Interrupted. The same command{' without --overwrite' * overwrite} resumes.")
            raise
        finally:
            # What ended the run, such as a full disk, may hinder this too, and matters more.
            with contextlib.suppress(RaycapError):
                if cluster.started and run.record.exists():
                    usage.add_to(run.stages)


def _refuse_the_unschedulable(config: Config, cluster: Cluster) -> None:
    """Now, and not when training starts hours later."""
    capacity = cluster.capacity()
    pools.parsers(capacity, config, 1)
    pools.encoders(capacity, config.resources, 1)
    pools.trainers(capacity, config, 1)


def _trained(run: RunFolder) -> tuple[Config, DatasetIndex]:
    ModelFolder.find(run.place)
    if not DatasetIndex.place(run.cache, run.final_dataset_key()).exists():
        raise RaycapError(
            f"{run.cache}: no longer holds this run's prepared data. "
            "Repeat the `raycap run` command, which rebuilds it and keeps the model."
        )
    return run.trained_config(), DatasetIndex.load(run.cache, run.final_dataset_key())


def _cached_encoder(config: Config, start: ModelFolder | None, cache: Location) -> Location:
    if start:
        return prepare.adopt_encoder(start.encoder, cache)
    return prepare.publish_encoder(GridEncoder.by_name(config.encoder), cache)


def _summarise(data: str, found: ShardSet, index: DatasetIndex, config: Config) -> None:
    """Raises if too much was rejected."""
    account = Account.of_shards(sum(map(index.size, SPLITS)), index.problems)
    account.enforce(data, index.problems + found.problems, config.data.max_rejected)
    say(f"data: {account if index.problems else found.account or account}")
    say("data: " + ", ".join(f"{index.size(split):,} {split}" for split in SPLITS) + " images")
    parsed = config.model.decoder == "skeleton"
    language = english_warning(index.all_words()) if parsed else None
    unknown = unknown_warning(index.all_words(), config.text.skeleton_threshold)
    warnings = [
        *found.warnings,
        *filter(None, [language, unknown]),
        *_level_warnings(index, config),
    ]
    warn_of(found.problems + index.problems, warnings)


def _level_warnings(index: DatasetIndex, config: Config) -> list[str]:
    level = config.model.level
    others = "captions" if level == "paragraph" else "paragraphs' sentences"
    warning = f"{index.other_level:,} images have no {level}, so their {others} serve."
    return [warning] if index.other_level else []


def _require_trainable(data: str, index: DatasetIndex, config: Config) -> None:
    for split in SPLITS:
        if not index.size(split):
            raise RaycapError(
                f"{data}: no image is in the {split} split. A run needs train, val and test "
                "images: add data, or check the splits that the source states."
            )
    for variant in [config, *search.variants(config)]:
        index.vocabularies(variant)
