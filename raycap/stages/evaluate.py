"""Evaluate: caption every image on Ray Data, then score them all at once."""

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
from raycap.data.cache import Block, DatasetIndex, with_readers
from raycap.data.cache.counting import captions_among
from raycap.data.cache.index import joined
from raycap.data.samples import Entry
from raycap.data.shards import Shard
from raycap.data.splits import LEFT_OUT, LETTERS, among
from raycap.errors import RaycapError
from raycap.metrics.coco_eval import (
    JAVA_TOOLS,
    MIN_IMAGES,
    Counts,
    compute_metrics,
    mean_counts,
    quality_by_confidence,
    tag_counts,
)
from raycap.metrics.scorer import ONE_IMAGE_WARNING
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
from raycap.storage import fingerprint

_BLOCKS_A_TASK = 32


@dataclass(frozen=True)
class Captioned:
    entry: Entry
    caption: str
    confidence: float = 0.0
    calibrated: bool = False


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
        return number, [
            Captioned(row.entry, best["caption"], best["confidence"], best["calibrated"])
            for row, best in zip(rows.parsed, map(CaptionJob.best, jobs), strict=True)
        ]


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
    scores, counts = score_captions(captioned, seen, tags, settings, config, language)
    before = []
    family = model.config()
    if family.capabilities.pretrained:
        before = caption_blocks(model, blocks, cluster, family.untrained_decoding, trained=False)
        scores["before"] = _scores_before(before, family.untrained_decoding, config)
    run.scores.remove()
    ids = distinct_ids([row.entry for row in captioned])
    for file, rows in ((run.test_captions, captioned), (run.captions_before, before)):
        if rows:
            pairs = zip(ids, rows, strict=True)
            file.write_json([{"image_id": name, "caption": row.caption} for name, row in pairs])
    write_counts(run, [row.entry for row in captioned], counts)
    scores["key"] = key
    run.scores.write_json(scores)
    return scores


def distinct_ids(entries: list[Entry]) -> list[int | str]:
    """Shards and datasets may each number their images anew. Equal ids get #1, #2 and so on."""
    uses, so_far = Counter(str(entry.image_id) for entry in entries), Counter[str]()
    ids: list[int | str] = []
    for entry in entries:
        name = str(entry.image_id)
        so_far[name] += 1
        ids.append(entry.image_id if uses[name] == 1 else f"{name}#{so_far[name]}")
    return ids


def _scores_before(
    captioned: list[Captioned], decoding: DecodeConfig, config: EvaluateConfig
) -> dict[str, Any]:
    """The untrained model's scores: with the same tokenizer, but without slow METEOR and SPICE."""
    captions = [row.caption for row in captioned]
    references = [row.entry.captions for row in captioned]
    java_tools = ["PTB"] if config.java else []
    measures = compute_metrics(captions, references, java_tools, config.time_limit)
    sections = {name: measures.section(name) for name in ("test", "captions")}
    return sections | {"decoding": decoding.model_dump(mode="json")}


def caption_blocks(
    model: ModelFolder,
    blocks: list[Block],
    cluster: Cluster,
    settings: DecodeConfig,
    trained: bool = True,
) -> list[Captioned]:
    pool = pools.decoders(cluster.start(), cluster.resources, len(blocks))
    step = ActorStep(partial(CaptionBlocks, model, settings, trained, pool), pool)
    name = "evaluate" if trained else "evaluate-before"
    done = {}
    with Progress(name, sum(block.count for block in blocks), "images") as progress:
        for number, rows in cluster.actors(name, list(enumerate(blocks)), step):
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
) -> tuple[dict[str, Any], Counts]:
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
    return {
        "format_version": format_version("scores.json"),
        **{section: measures.section(section) for section in SECTIONS},
        "confidence": _by_confidence(captioned, measures.counts["test.CIDEr"][:, 0]),
        "missing": measures.missing,
        "images": len(captioned),
        "decoding": decoding.model_dump(mode="json"),
        "tokenizer": measures.tokenizer,
        "versions": {"raycap": raycap.__version__, **{p: version(p) for p in ("ray", "torch")}},
        "samples": [
            {"image": r.entry.file_name, "caption": r.caption, "reference": r.entry.captions[0]}
            for r in spread
        ],
    }, measures.counts


def _by_confidence(captioned: list[Captioned], ciders: np.ndarray) -> dict[str, Any] | None:
    if len(captioned) < MIN_IMAGES:
        return None
    quality = quality_by_confidence(np.array([x.confidence for x in captioned]), ciders)
    return {"calibrated": captioned[0].calibrated} | quality
