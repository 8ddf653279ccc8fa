"""The stages in order, and single later stages again."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from raycap.config import Config, DataConfig, EvaluateConfig, ResourceConfig, TextConfig
from raycap.data.cache import DatasetIndex
from raycap.data.readers import open_source
from raycap.data.rejects import save_rejects_to, write_rejects
from raycap.data.samples import warn_problems
from raycap.errors import RaycapError
from raycap.models.base import model_class
from raycap.models.folder import ModelFolder
from raycap.models.vision.encoder import DESCRIPTION, worker_memory
from raycap.progress import say, warn_of_ignored
from raycap.recipes import changed
from raycap.runs import RunFolder
from raycap.runs.loading import find_model, is_downloaded
from raycap.runtime import Cluster
from raycap.stages import checks
from raycap.stages.context import working_on
from raycap.stages.evaluate import caption_blocks, evaluate, score_captions, seen_in_training
from raycap.stages.prepare import stage as prepare
from raycap.stages.prepare.dropping import CaptionFilter
from raycap.stages.prepare.ingest import DATASET_NAME, ensure_shards, ingest_dataset
from raycap.stages.prepare.plan import plan_prepare
from raycap.stages.report import write_model_card, write_report
from raycap.stages.settings import RunSettings, changes_for_data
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
    data: "str | Dataset",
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
    source = open_source(data, config.data) if isinstance(data, str) else None
    name = data if isinstance(data, str) else DATASET_NAME
    location = str(Location.of(data)) if isinstance(data, str) else name
    warn_of_ignored(checks.ignored_by_data(source), settings.given)
    start_key = start.checksum() if start else None
    with working_on(run, config, address, overwrite) as context:
        cluster, profiler = context.cluster, context.profiler
        resumes = run.record.exists() and not overwrite
        if resumes:
            run.refuse_other_settings(config)
            run.refuse_other_start(start_key)
        if last != "prepare" and (overwrite or not run.model.exists()):
            checks.check_capacity(config, cluster.capacity())

        with profiler.of("prepare"):  # Before ingest, so that a wrong name fails in seconds.
            encoder = _recorded_encoder(run, config) if resumes else None
            encoder = encoder or _new_encoder(run, config, start)
            cluster.worker_memory = worker_memory(encoder)
            dropping = CaptionFilter.of(config.audit)
        with profiler.of("ingest"), save_rejects_to(run.problems):
            if source is None:
                found = ingest_dataset(data, run, config.data, cluster)
            else:
                found = ensure_shards(source, run.cache, config.data, partial(cluster.map, "check"))
            del source  # The caption table of a large set is worth freeing.

        sections = config.data, config.text, config.model, resumes and run.is_legacy()
        with profiler.of("prepare"):
            work = plan_prepare(found.shards, encoder, run.cache, *sections)
            key = dropping.key(work) if dropping else work.key
            if resumes:
                run.refuse_other_data(key)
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
        # Only now is an old run replaced: a mistake in the data or settings must not cost it.
        run.claim(settings.config, location, key, start_key, overwrite, adapted, settings.recipe)
        write_rejects(run.problems, problems)
        if work.distillation and work.distillation.agreement.exists():
            run.agreement.write_bytes(work.distillation.agreement.read_bytes())
        if last == "prepare":
            return None

        def prepare_with(tuned: Location) -> DatasetIndex:
            again = plan_prepare(found.shards, tuned, run.cache, *sections)
            whole = prepare.prepare(again, cluster)
            return dropping.apply(again, whole, cluster)[0] if dropping else whole

        shards = {x.captions: shard for x, shard in zip(index.shards, found.shards, strict=True)}
        seconds = config.resources.checkpoint_seconds
        plan = TrainingPlan(config.training, index, run.checkpoints, shards, start, None, seconds)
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


def _new_encoder(run: RunFolder, config: Config, start: ModelFolder | None) -> Location:
    """The folder in the cache from which the workers load the encoder."""
    if start:
        return prepare.adopt_encoder(start.encoder, run.cache)
    encoder = model_class(config.model).encoder_class.from_config(config.encoder, config.model)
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
    images: str | None = None,
    address: str | None = None,
    storage: str = "runs",
    prompt: str | None = None,
) -> dict[str, Any]:
    """Score every image of a dataset. Only the cache and the log are written to.

    `name` is a run, or any other model, which uses the cache of `storage`.
    """
    run, reading = RunFolder(Location.of(name)), DataConfig(images=images, max_rejected=1)
    source = open_source(data, reading)
    if is_run := run.record.is_file():
        model, config, cache = find_model(run.place.uri), run.load_config(), run.cache
        log, resources, scoring = run.ray_log, config.resources, config.evaluate
    else:
        model, cache = find_model(name), Location.of(storage) / "cache"
        log, resources, scoring = cache / "ray.log", ResourceConfig(), EvaluateConfig()
    settings, family = model.decoding().updated(prompt=prompt), model.config()
    if prompt is not None:
        model.load_model().check_settings(settings)
    found = ensure_shards(source, cache, reading)
    encoder = prepare.adopt_encoder(model.encoder, cache)
    work = plan_prepare(found.shards, encoder, cache, reading, _WORDS_ONLY, family)
    checks.check_disk_for_features(work)
    with Cluster(address, log, resources) as cluster:
        cluster.worker_memory = worker_memory(encoder)
        if is_downloaded(name) and not cluster.one_node:
            shared = ModelFolder(cache / "models" / fingerprint(encoder.name, model.checksum()))
            copy = partial(model.copy_to, shared.place)
            fill_once(cache, shared.description, "the same model", copy)
            model = shared
        index = prepare.prepare(work, cluster)
        warnings = found.warnings + checks.level_warnings(index, family.level)
        warn_problems(found.problems + index.problems, warnings)
        captioned = caption_blocks(model, index.blocks(None), cluster, settings)
        trained_on = run.load_index() if is_run else None
        seen = seen_in_training(captioned, trained_on, cluster) if trained_on else None
    tags = (trained_on or index).word_counts["tags"]
    scores, _ = score_captions(captioned, seen, tags, settings, scoring)
    return scores | {"data": data}


def _trained(run: RunFolder) -> tuple[Config, DatasetIndex]:
    ModelFolder.find(run.place).check()
    if not (index := run.load_index()):
        raise RaycapError(
            f"{run.cache}: no longer holds this run's prepared data. "
            "Repeat the `raycap run` command, which rebuilds it and keeps the model."
        )
    return run.trained_config(), index
