"""Evaluate: caption every image on Ray Data, then score them all at once."""

from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from typing import Any

import raycap
from raycap.config import DecodeConfig, ResourceConfig
from raycap.data.index import Block, DatasetIndex
from raycap.data.samples import Entry
from raycap.metrics.scorer import ONE_IMAGE_WARNING, Scorer
from raycap.models.devices import claim_device
from raycap.models.folder import ModelFolder
from raycap.progress import Progress, say
from raycap.stages.cluster import Cluster, Pool
from raycap.stages.run_folder import RunFolder
from raycap.stages.streaming import Actors, through_actors
from raycap.storage import fingerprint
from raycap.text.tokens import NORMALISER_VERSION

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Captioned:
    entry: Entry
    words: list[str]


class CaptionBlocks:
    def __init__(self, model: ModelFolder, settings: DecodeConfig, pool: Pool) -> None:
        self.decoder = model.decoder().to(claim_device(pool.gpus > 0, pool.threads))
        self.settings = settings

    def __call__(self, numbered: tuple[int, Block]) -> tuple[int, list[Captioned]]:
        number, block = numbered
        rows = block.read()
        pairs = zip(rows.parsed, self.decoder.decode(rows.features, self.settings), strict=True)
        return number, [Captioned(row.entry, caption.parts.words()) for row, caption in pairs]


def evaluate(
    run: RunFolder,
    data: DatasetIndex,
    resources: ResourceConfig,
    cluster: Cluster,
    again: bool = False,
) -> dict[str, Any]:
    """Write `captions-test.json` and `scores.json`, and return the latter."""
    model = ModelFolder(run.model)
    settings = model.decoding()
    key = fingerprint(data.key, settings.model_dump())
    if (
        not again
        and run.scores.exists()
        and run.scores.read_versioned(FORMAT_VERSION)["key"] == key
    ):
        return dict(run.scores.read_json())
    captioned = caption_blocks(model, data.blocks("test"), resources, cluster)
    if len({row.entry.image_id for row in captioned}) < len(captioned):
        say(
            f"Warning: test images share ids, so other tools cannot score {run.test_captions.name}."
        )
    run.scores.remove()
    run.test_captions.write_json(
        [{"image_id": row.entry.image_id, "caption": " ".join(row.words)} for row in captioned]
    )
    scores = describe("test", captioned, settings) | {"key": key}
    run.scores.write_json(scores)
    return scores


def caption_blocks(
    model: ModelFolder, blocks: list[Block], resources: ResourceConfig, cluster: Cluster
) -> list[Captioned]:
    pool = cluster.start().pool(None, len(blocks), resources.gpu)
    step = Actors(partial(CaptionBlocks, model, model.decoding(), pool), pool)
    done = {}
    with Progress("evaluate", sum(block.count for block in blocks), "images") as progress:
        for number, rows in through_actors(list(enumerate(blocks)), step):
            done[number] = rows
            progress.advance(len(rows))
    return [row for number in range(len(blocks)) for row in done[number]]


def describe(split: str, captioned: list[Captioned], settings: DecodeConfig) -> dict[str, Any]:
    if len(captioned) == 1:
        say(f"Warning: {ONE_IMAGE_WARNING}")
    scorer = Scorer.of_texts([row.entry.captions for row in captioned])
    spread = captioned[:: max(len(captioned) // 4, 1)][:4]
    return {
        "format_version": FORMAT_VERSION,
        split: scorer.score([row.words for row in captioned]),
        "images": len(captioned),
        "decoding": settings.model_dump(),
        "tokenizer": f"raycap-{NORMALISER_VERSION}",
        "versions": {"raycap": raycap.__version__, **{p: version(p) for p in ("ray", "torch")}},
        "samples": [
            {
                "image": row.entry.file_name,
                "caption": " ".join(row.words),
                "reference": row.entry.captions[0],
            }
            for row in spread
        ],
    }
