"""From the times of a sample to each stage's seconds, for the work that a run has left.

A stage's seconds are kept by their cause, and the largest is what limits it. The sample lives in a
folder of the cache, where every node sees it, and is removed afterwards.
"""

import math
import time
import uuid
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from raycap.config import Config
from raycap.data.cache import DatasetIndex
from raycap.data.readers.table import CaptionTable
from raycap.data.shards import Shard
from raycap.errors import RaycapError
from raycap.models.folder import ModelFolder
from raycap.models.vision.encoder import worker_memory
from raycap.progress import duration, say
from raycap.recipes import changed
from raycap.runs import RunFolder
from raycap.runs.pruning import keeping_cache
from raycap.runtime import Capacity, Pool, parallelism, pools
from raycap.stages import checks
from raycap.stages.dry_run import CheckedRun, check_run, describe
from raycap.stages.estimate.prepare import PrepareTimes, TimingCluster, time_ingest, time_prepare
from raycap.stages.estimate.train import (
    RepeatedIndex,
    TrainTimes,
    fixed_lengths,
    time_training,
    tuning_grids,
)
from raycap.stages.pipeline import LastStage, encoder_for
from raycap.stages.prepare.plan import plan_prepare
from raycap.stages.prepare.sources import existing_shards
from raycap.stages.settings import RunSettings
from raycap.stages.train.stage import step_costs
from raycap.storage import Location
from raycap.storage.lock import missing_files
from raycap.training import TrainerState, TrainingPlan

Seconds = dict[str, float]  # By cause.
_REMEDIES = {
    "reading": "Keep the data near the machines. If it is there, add machines.",
    "decoding images": "Add CPUs, or store smaller images.",
    "parsing": "Add CPUs, or set text.distill.",
    "the encoder": "Add GPUs, or choose a smaller encoder or encoder.size.",
    "indexing": "Use machines with more CPUs, or larger shards.",
    "the feed": "Give the training machines more CPUs.",
    "the step": "Use faster or more GPUs, a smaller model or fewer epochs.",
    "exchanging gradients": "Use GPUs of one machine, fewer workers or a larger train.batch_size.",
    "validation": "Lower train.validation_images or the beams in `decode`.",
    "beam search": "Add GPUs, or use fewer images, fewer settings or narrower beams.",
}
_CALIBRATION_IMAGES = 1000


def estimate_run(
    data: str | Sequence[str],
    settings: RunSettings,
    folder: RunFolder,
    last: LastStage,
    overwrite: bool,
    address: str | None,
) -> dict[str, Any]:
    """What a dry run gives, and the `estimate` of each stage up to `last`."""
    run = check_run(data, settings.config, folder, overwrite, settings.given)
    scratch = folder.cache / "estimates" / uuid.uuid4().hex
    cluster = TimingCluster(address, scratch / "ray.log", run.config.resources)
    with keeping_cache(folder.cache):
        try:
            with cluster:
                run = run.choosing(settings.candidates, cluster)
                estimator = _Estimator(run, scratch / "sample", cluster)
                stages = estimator.stages(last)
                described = describe(run, cluster.capacity(), estimator.sample)
        except RaycapError as error:  # The log stays if the message points to it.
            (scratch / "sample" if str(cluster.log) in str(error) else scratch).remove()
            raise
        except BaseException:
            scratch.remove()
            raise
        scratch.remove()
    total = duration(sum(sum(seconds.values()) for seconds in stages.values()))
    estimate = {stage: summarize(seconds) for stage, seconds in stages.items()}
    return described | {"estimate": estimate, "total": total, "notes": _notes(run.config, last)}


def summarize(seconds: Seconds) -> dict[str, Any]:
    causes = (+Counter(seconds)).most_common()
    if not causes:
        return {"seconds": 0, "limited_by": "nothing, as it is done already"}
    summary = {"seconds": math.ceil(sum(seconds.values())), "limited_by": causes[0][0]}
    if remedy := _REMEDIES.get(causes[0][0]):
        summary["to_speed_up"] = remedy
    return summary | {"parts": {cause: round(x) for cause, x in causes if round(x)}}


def _notes(config: Config, last: LastStage) -> list[str]:
    notes = []
    if last != "prepare" and any(x.patience < x.epochs - 1 for x in config.training.phases):
        notes.append("Training is counted with all its epochs. Early stopping may end it sooner.")
    if config.text.distill:
        notes.append("Training the chunker of text.distill is not counted.")
    if config.audit.drop:
        notes.append("Scoring the captions for audit.drop is not counted.")
    if last == "evaluate" and config.evaluate.java:
        notes.append("The scorers that need Java, METEOR and SPICE, are not counted.")
    return notes


@dataclass(frozen=True)
class _Uncached:
    """The shares of the images that each part of the work has yet to be done for."""

    ingest: float
    captions: float
    features: float
    index: DatasetIndex | None


class _Estimator:
    def __init__(self, run: CheckedRun, scratch: Location, cluster: TimingCluster) -> None:
        self.run, self.scratch, self.cluster = run, scratch, cluster
        self.sample: RepeatedIndex | None = None

    def stages(self, last: LastStage) -> dict[str, Seconds]:
        run, folder, config = self.run, self.run.folder, self.run.config
        checks.check_capacity(config, self.cluster.capacity())
        # The first call may download the weights and publish them, which the run will not repeat.
        encoder_for(folder, config, run.start, run.resumes, self.cluster)
        started = time.monotonic()
        encoder = encoder_for(folder, config, run.start, run.resumes, self.cluster)
        loading = time.monotonic() - started
        self.cluster.worker_memory = worker_memory(encoder)
        uncached = self._uncached(encoder)
        if uncached.index:
            counts = uncached.index.word_counts
            run.survey.word_counts = {part: counts[part] for part in run.survey.word_counts}
            run.survey.sizes = Counter({x: uncached.index.size(x) for x in run.survey.sizes})

        outputs = {"search": folder.search_results} if config.search.space else {}
        outputs["train"] = ModelFolder(folder.model).description
        if last == "evaluate":
            outputs |= {"tune": folder.tune_results, "evaluate": folder.scores}
        later = [] if last == "prepare" else list(outputs)
        if folder.keeps_start() and run.resumes:  # Such a model is not tuned.
            outputs["tune"] = folder.start
        left = [x for x in later if not (run.resumes and outputs[x].exists())]
        stages: dict[str, Seconds] = {x: {} for x in ("ingest", "prepare", *later)}
        if uncached.index and not left:
            return stages

        started = time.monotonic()
        self.cluster.start()
        start_up = loading + time.monotonic() - started
        samples = [sample for head in run.survey.heads for sample in head.samples]
        tables = [x for x in run.sources.all if isinstance(x, CaptionTable) and x.records]
        ingest = 0.0
        for table in tables:
            seconds, some = time_ingest(table, config.data, self.scratch)
            ingest, samples = ingest + seconds, samples + some
        stages["ingest"] = {"reading": ingest * uncached.ingest}
        say("estimate: a sample is prepared, to find how long these would take:")
        times, index, shards = time_prepare(
            samples, run.survey, encoder, self.scratch, config, self.cluster
        )
        index.word_counts |= run.survey.word_counts
        self.sample = RepeatedIndex(**vars(index), sizes=dict(run.survey.sizes))
        if not uncached.index:
            stages["prepare"] = self._prepare(times, uncached.captions, uncached.features)
        if left:
            found = self._later_stages(times, shards, left)
            stages |= {stage: found[stage] for stage in left}
        first = stages[left[0] if uncached.index else "prepare"]
        first["start-up"] = first.get("start-up", 0) + start_up
        return stages

    def _uncached(self, encoder: Location) -> _Uncached:
        run, config, cache = self.run, self.run.config, self.run.folder.cache
        if run.resumes and (index := run.folder.first_index()):
            return _Uncached(0, 0, 0, index)
        shards = existing_shards(run.sources, cache, config.data).shards
        unwritten = max(run.survey.shards - len(shards), 0)
        of_tables = run.survey.shards - run.survey.shards_in_place
        if not shards:
            return _Uncached(1, 1, 1, None)
        work = plan_prepare(shards, encoder, cache, config.data, config.text, config.model)
        captions = len(missing_files([job.files.captions for job in work.jobs])) + unwritten
        features = len(missing_files([job.files.features for job in work.jobs])) + unwritten
        is_whole = not (captions or features)
        index = run.folder.load_index(work.key) if is_whole else None
        total = len(shards) + unwritten
        return _Uncached(unwritten / max(of_tables, 1), captions / total, features / total, index)

    def _prepare(self, times: PrepareTimes, unparsed: float, unencoded: float) -> Seconds:
        """Parsers and encoders work at once, so the slower counts. A teacher works before both."""
        survey, distill = self.run.survey, self.run.config.text.distill
        parsing = {"parsing": times.parsing * unparsed}
        encoding = {cause: seconds * unencoded for cause, seconds in times.encoding.items()}
        if distill:
            taught = min(distill / (survey.images * survey.captions_an_image), 1)
            work = encoding | {"parsing": parsing["parsing"] * taught}
        else:
            work = max(parsing, encoding, key=lambda seconds: sum(seconds.values()))
        return work | {"indexing": times.indexing, "start-up": times.start_up}

    def _later_stages(
        self, prepared: PrepareTimes, shards: dict[Location, Shard], left: list[str]
    ) -> dict[str, Seconds]:
        run, sizes, cluster = self.run, self.run.survey.sizes, self.cluster
        assert self.sample
        config, _ = run.for_data()
        checks.check_splits(run.sources.name, self.sample)
        validation = min(sizes["val"], config.train.validation_images)
        batch_size = config.train.images_per_step(sizes["train"])
        lengths = fixed_lengths(config, run.survey.captions)
        short = {f"decode.{name}": value for name, value in lengths.items()}
        short |= {f"train.phases.{n}.epochs": 1 for n in range(len(config.train.phases))}
        args = changed(config, short | {"train.batch_size": batch_size}, "--estimate").training
        data = replace(self.sample, sizes=self.sample.sizes | {"val": validation})
        whole = TrainingPlan(config.training, data, run.folder.checkpoints, shards, run.start)
        capacity, resources = cluster.start(), config.resources
        cluster.require_shared(*whole.inputs())
        grids = tuning_grids(config, lengths) if {"tune", "evaluate"} & set(left) else []

        seconds, epochs = Counter[str](), []
        scratch = self.scratch / "run" / "checkpoints"
        for numbers in whole.rounds():
            pool = parallelism.trainers(capacity, resources, batch_size, step_costs(whole, numbers))
            cluster.resources = resources.model_copy(update={"min_workers": pool.size})
            say(f"estimate: training on the sample, on {pool}")
            plan = replace(whole, args=args, data=replace(data, workers=pool.size), folder=scratch)
            is_last = numbers.stop == len(args.phases)
            times = time_training(plan, numbers, pool, cluster, grids if is_last else [])
            seconds.update(self._round(whole, numbers, times, prepared))
            epochs += [times.epochs[n] for n in numbers for _ in range(whole.args.phases[n].epochs)]
        export = {"start-up": times.export}
        seconds.update(export)
        has_start = bool(run.start or config.model.capabilities.pretrained)
        if has_start and not (run.resumes and run.folder.start.exists()):
            seconds.update({"validation": epochs[0]["validation"], "start-up": prepared.start_up})
        stages: dict[str, Seconds] = {"train": dict(seconds)}
        if "search" in left:
            searching = _search(config, epochs, capacity, pool) | {"start-up": times.start_up}
            stages = {"search": searching, "train": export}

        tuners = _in_workers_of(pool, pools.decoders(capacity, resources, len(grids)))
        tuning = times.trial * len(grids) * validation / tuners
        tuning += times.caption * min(validation, _CALIBRATION_IMAGES)
        blocks = len(self.sample.blocks("test"))
        testers = _in_workers_of(pool, pools.decoders(capacity, resources, blocks))
        passes = 2 if has_start else 1  # Before training, and after.
        testing = passes * times.caption * sizes["test"] / testers
        return stages | {
            "tune": {"beam search": tuning, "start-up": times.start_up},
            "evaluate": {"beam search": testing, "start-up": passes * prepared.start_up},
        }

    def _round(
        self, plan: TrainingPlan, numbers: range, times: TrainTimes, prepared: PrepareTimes
    ) -> Seconds:
        """What is left of one of the plan's rounds, with the encoding after a fine-tuning."""
        seconds, train_images = Counter[str](), plan.data.size("train")
        steps = math.ceil(train_images / plan.args.train.images_per_step(train_images))
        for number in numbers:
            phase = plan.args.phases[number]
            state = plan.checkpoints(phase).load_state() if self.run.resumes else TrainerState()
            if not state.finished:
                epochs = phase.epochs - state.epoch - state.step / steps
                seconds.update({cause: epochs * x for cause, x in times.epochs[number].items()})
                seconds.update({"start-up": times.set_up[number]})
        if seconds:
            seconds.update({"start-up": times.start_up})
            if phase.tunes_encoder:
                seconds.update(self._prepare(prepared, unparsed=0, unencoded=1))
        return dict(seconds)


def _search(config: Config, epochs: list[Seconds], capacity: Capacity, trainers: Pool) -> Seconds:
    """Each trial trains on one worker, and ASHA stops all but a share of them at each rung."""
    trials, search = len(config.trial_settings()), config.search
    pool = pools.decoders(capacity, config.resources, trials)
    slower = trainers.size / _in_workers_of(trainers, replace(pool, size=1))
    seconds, rung = Counter[str](), search.grace
    for done, epoch in enumerate(epochs):
        if done == rung:
            trials, rung = math.ceil(trials / search.reduction), rung * search.reduction
        turns = max(trials / pool.size, 1)
        alone = {cause: x for cause, x in epoch.items() if cause != "exchanging gradients"}
        seconds.update({cause: x * slower * turns for cause, x in alone.items()})
    return dict(seconds)


def _in_workers_of(timed: Pool, pool: Pool) -> float:
    """How many of the workers that were timed would do the work of `pool`."""
    return pool.size if pool.gpus else pool.size * pool.threads / timed.threads
