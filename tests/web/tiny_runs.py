"""Whole run folders, made in this process. Only the steps that need Ray are stood in for."""

import json
from dataclasses import replace
from unittest import mock

from raycap.data.cache import DatasetIndex
from raycap.models.base import model_class
from raycap.models.folder import ModelFolder
from raycap.recipes import load_config
from raycap.runs.folder import RunFolder
from raycap.runtime.cluster import Cluster
from raycap.runtime.pools import Pool
from raycap.stages import evaluate
from raycap.stages.context import Context, StageProfiler
from raycap.stages.prepare import stage as prepare
from raycap.stages.prepare.actors import EncodeImages, ParseCaptions
from raycap.stages.prepare.plan import plan_prepare
from raycap.stages.prepare.shard_store import ShardStore
from raycap.stages.prepare.sources import gather_shards, open_sources
from raycap.stages.tune import stage as tune
from raycap.storage import Location
from raycap.text.parsers import load_parser
from tests.datasets import COLOURS, NOUNS, TINY_RUN, InProcess, image_bytes, plan_of
from tests.training import runner

MARKUP = '<img src=x onerror="alert(1)">'
_AS_WRITTEN = {"data.shard_size": 8, "data.clean": False}  # So that markup reaches the pages.
POOL = Pool(1, 1, 0, 1)
KINDS = {
    "skeleton": {},
    "flat": {"model.decoder": "flat"},
    "post-word": {
        "train.phases": [
            {"epochs": 2},
            {"name": "post", "trains": ["attributes"], "post_word": True, "epochs": 1},
        ]
    },
    "no-attention": {"model.attention": None},
    "one-location": {"encoder.grid": 1},
    "paragraph": {"model.level": "paragraph"},
    "transformer": {
        "model.sequence": "transformer",
        "train.phases": [
            {"epochs": 2},
            {"name": "more", "objective": "self_critical", "epochs": 2},
        ],
    },
}


def colour_of(number):
    return (8 * number % 256, (250 - 4 * number) % 256, 90)


def write_data(folder, test_images=30, val_images=4):
    """Each image has a colour of its own, and markup in its name and in a reference."""
    splits, lines = ["test"] * test_images + ["train"] * 16 + ["val"] * val_images, []
    folder.mkdir()
    for number, split in enumerate(splits):
        name = f"{number} {MARKUP}{'long' * 20}.png"
        (folder / name).write_bytes(image_bytes(colour_of(number), size=(48, 32)))
        caption = f"a {COLOURS[number % 3]} {NOUNS[number % 4]} is on the grass"
        texts = [caption, f"picture {number} {MARKUP}"] if split == "test" else [caption]
        row = {"file_name": name, "captions": texts, "split": split}
        lines.append(row | {"paragraphs": [f"{caption}. The sky is blue.", *texts[1:]]})
    lines.append({"file_name": f"lost {MARKUP}.png", "captions": ["a dog"]})
    (folder / "captions.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return folder


def make_run(data, storage, name, settings=None, scored=True):
    config = load_config("default", TINY_RUN | _AS_WRITTEN | (settings or {}))
    run, usage = RunFolder.named(Location.of(storage), name), StageProfiler()
    index = prepared(data, config, run)
    run.claim(config, str(data), index.key, None, overwrite=False)
    training = plan_of(config, index, run.checkpoints)
    with usage.of("train"):
        runner.run(training)
    usage.add_to(run.stages)
    ModelFolder(run.model).save(training.best_model(), index.encoder, config.decode)
    if scored:
        context = Context(run, Cluster(None, run.ray_log), None)
        with mock.patch("raycap.stages.tune.trials.run_trials", _invented_trials):
            tune.tune(context, config.tune, config.training, index)
        stand_ins = {"caption_blocks": _captioned, "seen_in_training": lambda *_: set()}
        with mock.patch.multiple(evaluate, **stand_ins):
            evaluate.evaluate(context, config.evaluate, index)
    return run


def prepared(data, config, run):
    sources = open_sources(str(data), config.data)
    found = gather_shards(sources, ShardStore(run.cache), run.spool, config.data, InProcess())
    run.record_shards(found.shards)
    run.problems.write_json(list(map(vars, found.problems)))
    kind = model_class(config.model).encoder_class
    encoder = prepare.publish_encoder(kind.from_config(config.encoder, config.model), run.cache)
    work = plan_prepare(found.shards, encoder, run.cache, config.data, config.text, config.model)
    parse = ParseCaptions(lambda: load_parser("chunker"), config.model.level)
    encode = EncodeImages(lambda: kind.load(encoder), POOL)
    for job in work.jobs:
        encode(parse(job))
    index = DatasetIndex.of("key", [job.files for job in work.jobs], encoder, encode.shape)
    index = replace(index, key=work.key, word_counts=index.word_counts | {"tags": {}})
    index.save(run.cache)
    return index


def _invented_trials(*_):
    return [
        {"skeleton_beam": beam, "skeleton_gamma": gamma, "words": 5 + gamma}
        | {"CIDEr+Pairs": beam - gamma}
        for beam in (1, 2)
        for gamma in (0.0, 0.5, 1.0)
    ]


def _captioned(model, blocks, *_, **__):
    step = evaluate.CaptionBlocks(model, model.decoding(), True, POOL)
    return [row for numbered in enumerate(blocks) for row in step(numbered)[1]]
