"""Evaluate: caption every image on Ray Data, then score them all at once, beside baselines."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from typing import Any

import numpy as np
import pyarrow as pa

import raycap
from raycap.captioner import CaptionEngine, CaptionJob
from raycap.config import DecodeConfig, EvaluateConfig
from raycap.data.cache import Block, DatasetIndex, sample_of, with_readers
from raycap.data.cache.counting import captions_among
from raycap.data.cache.index import joined
from raycap.data.samples import Entry
from raycap.data.shards import Shard
from raycap.data.splits import LEFT_OUT, LETTERS, among
from raycap.errors import EmptyCaption, RaycapError
from raycap.metrics.baselines import against_people, blind_caption, paired
from raycap.metrics.coco_eval import (
    JAVA_TOOLS,
    MIN_IMAGES,
    Counts,
    MetricResults,
    compute_metrics,
    mean_counts,
    quality_by_confidence,
    tag_counts,
)
from raycap.metrics.scorer import ONE_IMAGE_WARNING
from raycap.metrics.verdict import outcome, verdict
from raycap.migrations import format_version
from raycap.models.confidence import Calibration
from raycap.models.devices import setup_device
from raycap.models.folder import ModelFolder
from raycap.progress import Progress, say
from raycap.runs import RunFolder
from raycap.runs.scores import SECTIONS, write_counts
from raycap.runtime import ActorStep, Cluster, Pool, pools
from raycap.stages.context import Context
from raycap.stages.prepare.indexing import held_out, pictures_of
from raycap.stages.prepare.plan import PreparePlan
from raycap.stages.report import find_shards
from raycap.storage import Location, fingerprint

_BLOCKS_A_TASK = 32
_IMAGES_FOR_BLIND = 2000


@dataclass(frozen=True)
class Captioned:
    entry: Entry
    caption: str
    confidence: float = 0.0
    calibrated: bool = False


@dataclass(frozen=True)
class Baseline:
    """Other captions of the same images, which the model's are compared with."""

    captions: list[str]
    about: dict[str, Any]  # What scores.json says of it, besides its scores.


class CaptionBlocks:
    """An actor that captions blocks of cached features."""

    def __init__(self, folder: ModelFolder, settings: DecodeConfig, trained: bool, pool: Pool):
        model = folder.load_model(trained).to(setup_device(pool.gpus > 0, pool.threads))
        calibration = Calibration.load(folder.place, model) if trained else Calibration(model)
        self.engine = CaptionEngine(model, settings, calibration)

    def __call__(self, numbered: tuple[int, Block]) -> tuple[int, list[Captioned]]:
        number, block = numbered
        rows = block.read()
        jobs = [CaptionJob(self.engine.tuned, features=[features]) for features in rows.features]
        self.engine.search(jobs)
        return number, list(map(_captioned, (row.entry for row in rows.parsed), jobs))


def _captioned(entry: Entry, job: CaptionJob) -> Captioned:
    try:
        best = job.best()
    except EmptyCaption:
        return Captioned(entry, "")
    return Captioned(entry, best["caption"], best["confidence"], best["calibrated"])


def evaluate(
    context: Context, config: EvaluateConfig, data: DatasetIndex, again: bool = False
) -> dict[str, Any]:
    """Write `captions-test.json` and `scores.json`, and return the latter."""
    run, cluster = context.run, context.cluster
    model = ModelFolder(run.model)
    settings = model.decoding()
    key = fingerprint(data.key, settings.for_key(), config.model_dump())
    if not again and run.test_captions.exists() and run.image_scores.exists():
        scores = run.read(run.scores)
        if scores.get("key") == key:
            return scores
    blocks = held_out(data, "test", cluster)
    captioned = caption_blocks(model, blocks, cluster, settings)
    seen = seen_in_training(captioned, data, cluster)
    tags, language = data.word_counts["tags"], run.load_config().text.language
    baselines = {"blind": blind_baseline(data, len(captioned))}
    if before := _before_training(context, data, captioned, settings):
        baselines["before"] = before
    scores, counts = score_captions(
        captioned, seen, tags, settings, config, language, baselines, run.read(run.start)
    )
    run.scores.remove()
    ids = distinct_ids([row.entry for row in captioned])
    _write_captions(run.test_captions, ids, [row.caption for row in captioned])
    if before:
        _write_captions(run.captions_before, ids, before.captions)
    write_counts(run, [row.entry for row in captioned], counts)
    scores["key"] = key
    run.scores.write_json(scores)
    return scores


def _write_captions(file: Location, ids: list[int | str], captions: list[str]) -> None:
    pairs = zip(ids, captions, strict=True)
    file.write_json([{"image_id": name, "caption": caption} for name, caption in pairs])


def distinct_ids(entries: list[Entry]) -> list[int | str]:
    """Shards and datasets may each number their images anew. Equal ids get #1, #2 and so on."""
    uses, so_far = Counter(str(entry.image_id) for entry in entries), Counter[str]()
    ids: list[int | str] = []
    for entry in entries:
        name = str(entry.image_id)
        so_far[name] += 1
        ids.append(entry.image_id if uses[name] == 1 else f"{name}#{so_far[name]}")
    return ids


def blind_baseline(data: DatasetIndex, images: int) -> Baseline:
    """One caption for that many images, chosen from a sample of the training captions."""
    rows = sample_of(data.blocks("train"), _IMAGES_FOR_BLIND)
    caption = blind_caption([row.entry.captions for row in rows])
    return Baseline([caption] * images, {"caption": caption})


def _before_training(
    context: Context, data: DatasetIndex, captioned: list[Captioned], settings: DecodeConfig
) -> Baseline | None:
    """The test captions of the model that the run started from, if there is one."""
    run, cluster = context.run, context.cluster
    config = run.load_config()
    if source := config.train.start_from:
        try:
            start = ModelFolder.find(Location.of(source))
            run.refuse_other_start(start.checksum())
        except RaycapError:
            say(f"Note: {source} is gone or has changed, so the model is not compared with it.")
            return None
        decoding = start.decoding()
    elif config.model.capabilities.pretrained:
        start = ModelFolder(run.model)
        decoding = config.model.untrained_decoding.updated(prompt=settings.prompt)
    else:
        return None
    if not (run.keeps_start() and decoding == settings):  # Or they are the captions at hand.
        # Fine-tuning gives other features than the starting model reads.
        blocks = held_out(run.first_index() or data, "test", cluster)
        captioned = caption_blocks(start, blocks, cluster, decoding, bool(source), before=True)
    about = {"decoding": decoding.model_dump(mode="json")}
    return Baseline([row.caption for row in captioned], about)


def caption_blocks(
    model: ModelFolder,
    blocks: list[Block],
    cluster: Cluster,
    settings: DecodeConfig,
    trained: bool = True,
    before: bool = False,
) -> list[Captioned]:
    """An empty caption is an error. From the model `before` training, it only scores 0."""
    name = "evaluate-before" if before else "evaluate"
    pool = pools.decoders(cluster.start(), cluster.resources, len(blocks))
    step = ActorStep(partial(CaptionBlocks, model, settings, trained, pool), pool)
    done = {}
    with Progress(name, sum(block.count for block in blocks), "images") as progress:
        for number, rows in cluster.actors(name, list(enumerate(blocks)), step):
            if not before and (empty := [row.entry for row in rows if not row.caption]):
                raise EmptyCaption(f"an empty caption for {empty[0].file_name}")
            done[number] = rows
            progress.advance(len(rows))
    return [row for number in range(len(blocks)) for row in done[number]]


def untrained_blocks(
    run: RunFolder, work: PreparePlan, data: DatasetIndex, cluster: Cluster
) -> list[Block]:
    """The images of other `data`, less those of which the run trained on a copy."""
    score_all = f"To score every image, name the model: raycap evaluate {run.model} --data ..."
    if not (trained := run.first_index()):
        raise RaycapError(
            f"{run.cache}: no longer tells which images this run trained on. "
            f"Repeat the `raycap run` command, which keeps the model. {score_all}"
        )
    known: Sequence[Shard | None] = find_shards(run)
    unknown: Sequence[Shard | None] = [None] * len(trained.shards)
    shards = [*(known or unknown), *(job.shard for job in work.jobs)]
    files = [*trained.shards, *data.shards]
    pictures = pictures_of(list(zip(files, shards, strict=True)), run.cache, cluster)
    is_trained = among(np.concatenate(list(map(joined, trained.all_letters()))), "train")
    of_run, of_data = np.split(pictures, [len(is_trained)])
    is_seen = np.isin(of_data, of_run[is_trained])
    if is_seen.all():
        raise RaycapError(f"{run.place}: was trained on all of these images. {score_all}")
    if is_seen.any():
        say(f"evaluate: leaving out {is_seen.sum():,} images that this run was trained on")
    return data.with_splits(np.where(is_seen, LETTERS[LEFT_OUT], LETTERS["test"])).blocks("test")


def seen_in_training(captioned: list[Captioned], data: DatasetIndex, cluster: Cluster) -> set[str]:
    """The captions that are, word for word, a training caption."""
    wanted = pa.array({row.caption for row in captioned}, pa.string())
    blocks = data.blocks("train")

    def search(some: list[Block]) -> Iterator[set[str]]:
        tables = (reader.read_table(x.number).take(x.rows) for x, reader in with_readers(some))
        yield captions_among(pa.concat_tables(tables), wanted)

    groups = [blocks[i : i + _BLOCKS_A_TASK] for i in range(0, len(blocks), _BLOCKS_A_TASK)]
    return set().union(*cluster.tasks("seen-in-training", groups, search))


def score_captions(
    captioned: list[Captioned],
    seen: set[str] | None,
    known_tags: Iterable[str],
    decoding: DecodeConfig,
    config: EvaluateConfig,
    language: str = "auto",
    baselines: dict[str, Baseline] | None = None,
    start: dict[str, Any] | None = None,
) -> tuple[dict[str, Any], Counts]:
    """The content of `scores.json`, and each image's counts. `start` is that of `start.json`."""
    if len(captioned) == 1:
        say(f"Warning: {ONE_IMAGE_WARNING}")
    captions = [row.caption for row in captioned]
    references = [row.entry.captions for row in captioned]
    tools = JAVA_TOOLS if config.java else ()
    measures = compute_metrics(captions, references, tools, config.time_limit, language=language)
    if not config.java:
        measures.missing = dict.fromkeys(JAVA_TOOLS, "Set evaluate.java to true.")
    if seen is not None:
        known = np.array([caption in seen for caption in captions])
        measures.add("captions.seen_in_training", mean_counts(known))
    tags = [row.entry.tags for row in captioned]
    if any(tags):
        for name, counts in tag_counts(captions, tags, known_tags).items():
            measures.add(name, counts)
    spread = captioned[:: max(len(captioned) // 4, 1)][:4]
    scores = {
        "format_version": format_version("scores.json"),
        **{section: measures.section(section) for section in SECTIONS},
        "confidence": _by_confidence(captioned, measures.ciders),
        "missing": measures.missing,
        "images": len(captioned),
        "decoding": decoding.model_dump(mode="json"),
        "tokenizer": measures.tokenizer,
        "versions": {"raycap": raycap.__version__, **{p: version(p) for p in ("ray", "torch")}},
        "samples": [
            {"image": r.entry.file_name, "caption": r.caption, "reference": r.entry.captions[0]}
            for r in spread
        ],
    }
    scores |= _compare(measures, references, baselines or {}, config)
    if start:
        scores["start"] = {name: x for name, x in start.items() if name != "format_version"}
    return scores | {"verdict": list(map(str, verdict(scores)))}, measures.counts


def _compare(
    measures: MetricResults,
    references: list[list[str]],
    baselines: dict[str, Baseline],
    config: EvaluateConfig,
) -> dict[str, Any]:
    """Baselines are scored with the model's tokenizer, but without slow METEOR and SPICE."""
    tools = ["PTB"] if measures.tokenizer == "PTB" else []
    scores, comparisons = {}, {}
    for name, baseline in baselines.items():
        theirs = compute_metrics(
            baseline.captions, references, tools, config.time_limit, without_a=False
        )
        scores[name] = {x: theirs.section(x) for x in ("test", "captions")} | baseline.about
        comparisons[name] = paired(measures.ciders, theirs.ciders)
    if people := against_people(*measures.words):
        comparisons["people"] = people
    for comparison in comparisons.values():
        comparison["outcome"] = outcome(comparison)
    return scores | {"comparisons": comparisons}


def _by_confidence(captioned: list[Captioned], ciders: np.ndarray) -> dict[str, Any] | None:
    if len(captioned) < MIN_IMAGES:
        return None
    quality = quality_by_confidence(np.array([x.confidence for x in captioned]), ciders)
    return {"calibrated": captioned[0].calibrated} | quality
