"""Small generated datasets, and a prepared one that needs neither Ray nor an encoder."""

import io
import json
import tarfile

import numpy as np
from PIL import Image

from raycap.config import ResourceConfig
from raycap.data.cache.files import CachedSample, ShardFiles, write_captions, write_features
from raycap.data.cache.index import DatasetIndex
from raycap.data.samples import Entry
from raycap.data.shards.shard import Shard
from raycap.models.base import model_class
from raycap.recipes import load_config
from raycap.runtime.pools import Capacity, Nodes, Pool
from raycap.stages.prepare.actors import EncodeImages, ParseCaptions, ShardJob
from raycap.stages.prepare.stage import publish_encoder
from raycap.storage import Location, stable_hash
from raycap.text.decompose import Decomposition
from raycap.text.parsers import load_parser
from raycap.training.plan import TrainingPlan

SHAPE = (4, 12)
NOUNS = ["dog", "cat", "boat", "tree"]
COLOURS = ["red", "blue", "green"]
SMALL_MODEL = {
    "model": {
        "projection": 16,
        "embedding": 16,
        "hidden": 24,
        "attention": 8,
        "attribute_hidden": 16,
        "dropout": 0.0,
    },
    "text": {"skeleton_threshold": 1, "attribute_threshold": 1},
}
TINY_RUN = SMALL_MODEL | {
    "encoder": {"name": "timm/test_resnet", "pretrained": False, "size": 32, "stage": 2, "grid": 2},
    "data.shard_size": 16,
    "train": {"batch_size": 8, "phases": [{"epochs": 3, "learning_rate": 0.02}]},
    "tune": {"skeleton_beam": [1, 2], "skeleton_gamma": [0, 1], "attribute_gamma": [0, 1]},
    "evaluate.java": False,
}


class InProcess:
    """A cluster whose tasks and actors run in this process."""

    resources, one_node = ResourceConfig(), False

    def start(self):
        return Capacity((Nodes(1),))

    def require_shared(self, *places):
        pass

    def tasks(self, name, items, work):
        return (result for item in items for result in work(item))

    def map(self, name, work, items):
        return map(work, items)

    def actors(self, name, items, *steps):
        for step in steps:
            items = map(step.build(), items)
        return items


def as_flags(settings):
    return [
        part for key, value in settings.items() for part in ("--set", f"{key}={json.dumps(value)}")
    ]


def small_config(recipe="paper", **overrides):
    return load_config(recipe, SMALL_MODEL | overrides)


def plan_of(config, index, folder, **more):
    seconds = config.resources.checkpoint_seconds
    return TrainingPlan(
        config.training, index, Location.of(folder), checkpoint_seconds=seconds, **more
    )


def image_bytes(colour="red", kind="PNG", size=(24, 16)):
    file = io.BytesIO()
    Image.new("RGB", size, colour).save(file, kind)
    return file.getvalue()


def noise_bytes(seed):
    file = io.BytesIO()
    noise = np.random.default_rng(seed).integers(256, size=(30, 50, 3), dtype=np.uint8)
    Image.fromarray(noise).save(file, "PNG")
    return file.getvalue()


def photo(seed, size=(320, 240)):
    """Smooth patches of colour, which survive shrinking as a photo does."""
    cells = np.random.default_rng(seed).integers(256, size=(6, 8, 3), dtype=np.uint8)
    return Image.fromarray(cells).resize(size, Image.Resampling.BICUBIC)


def saved(image, kind="JPEG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def write_images(folder, names):
    for number, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(image_bytes((number % 256, 40, 90)))


def write_table(folder, count, **fields):
    rows = [
        {"file_name": f"images/{i}.png", "captions": [f"A dog number {i}.", "a red boat"]}
        | {name: make(i) for name, make in fields.items()}
        for i in range(count)
    ]
    write_images(folder, [row["file_name"] for row in rows])
    (folder / "captions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def write_tar(path, members, mode="w"):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode, format=tarfile.USTAR_FORMAT) as archive:
        for name, content in members:
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return path


def plain_samples(keys):
    """Members as img2dataset writes them. Each key has a colour, so that no image is a copy."""
    for key in keys:
        yield f"{key}.png", image_bytes(tuple(stable_hash(ascii(key)).to_bytes(8)[-3:]))
        yield f"{key}.txt", f"a picture of {key}".encode()


def prepared_index(folder, sizes=(9, 14, 6, 11), held_out=8, paragraphs=False):
    """Training shards of those sizes. The features say which noun and colour an image shows."""
    rng, cache, files = np.random.default_rng(0), Location.of(folder), []
    splits = [("train", size) for size in sizes] + [("val", held_out), ("test", held_out)]
    for shard, (split, size) in enumerate(splits):
        made = [_image(rng, f"{shard}-{i}", split, paragraphs) for i in range(size)]
        files.append(ShardFiles(cache / f"c{shard}.parquet", cache / f"f{shard}.parquet"))
        write_captions(files[-1].captions, [row for row, _ in made], [])
        write_features(files[-1].features, [(row.key, grid) for row, grid in made], SHAPE, [])
    return DatasetIndex.of("key", files, cache / "enc", SHAPE)


def photo_training(folder, settings, recipe="default"):
    """A plain and a compressed training shard of 12 photos in all, prepared in this process."""
    more = {"train.batch_size": 4, "resources.checkpoint_seconds": 0}
    more = TINY_RUN | {"encoder.resize": 40} | more if recipe == "default" else more
    config, cache = load_config(recipe, more | settings), Location.of(folder)
    kind = model_class(config.model).encoder_class
    encoder = publish_encoder(kind.from_config(config.encoder, config.model), cache)
    steps = (
        ParseCaptions(lambda: load_parser("chunker"), "sentence"),
        EncodeImages(lambda: kind.load(encoder), Pool(1, 1, 0, 1)),
    )
    jobs = []
    for shard, (split, mode) in enumerate([("train", "w"), ("train", "w:gz"), ("val", "w")]):
        members = [
            member
            for n in range(6 * shard, 6 * shard + 6)
            for member in [(f"{n}.png", noise_bytes(n)), (f"{n}.txt", f"a {NOUNS[n % 4]}".encode())]
        ]
        tar = Location.of(write_tar(folder / f"{shard}.tar", members, mode))
        jobs.append(
            ShardJob(Shard(tar, split), ShardFiles(cache / f"c{shard}", cache / f"f{shard}"))
        )
        for step in steps:
            step(jobs[-1])
    index = DatasetIndex.of("key", [job.files for job in jobs], encoder, steps[1].shape)
    shards = {job.files.captions: job.shard for job in jobs}
    return plan_of(config, index, cache / "checkpoints", shards=shards)


def _image(rng, key, split, paragraphs):
    noun, colour = rng.integers(len(NOUNS)), rng.integers(len(COLOURS))
    features = rng.normal(0, 0.1, SHAPE)
    features[:, [noun, len(NOUNS) + colour]] += 2
    parses = [
        Decomposition([NOUNS[noun], "is", "here"], [["a", COLOURS[colour]], [], []]),
        Decomposition([NOUNS[noun], "is", "here", "today"], [["a", COLOURS[colour]], [], [], []]),
        Decomposition([NOUNS[noun]], [[f"{split}word"]]),
    ][: rng.integers(1, 4)]
    if paragraphs:
        parses = [Decomposition.paragraph(parses), Decomposition.paragraph(parses[-1:])]
    entry = Entry(key, f"{key}.png", [parse.text() for parse in parses], split)
    return CachedSample(key, entry, parses), features.astype(np.float16)


def write_files(folder, files):
    """Text, bytes, or None for an image that differs from the others."""
    for number, (name, content) in enumerate(files.items()):
        content = image_bytes((number, 9, 200)) if content is None else content
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def random_caption(rng, signs=",;|\t\"'\n\\#"):
    pieces = [*signs, " ", " ", "NA", "null", "007", "1e5", "é", "猫", "\u2028", "dog"]
    return "a" + "".join(rng.choices(pieces, k=rng.randint(0, 8))) + rng.choice('z."')
