"""Phases that read photos from the shards, and fine-tune the encoder."""

import io
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from raycap.config import EncoderConfig
from raycap.data.cache import NO_CACHE
from raycap.data.images import pixels
from raycap.data.loader import EpochSampler, PixelLoader, TableReader
from raycap.errors import RaycapError
from raycap.models.vision.grid_encoder import GridEncoder
from raycap.storage import Location
from raycap.training.feed import read_locally
from tests.datasets import noise_bytes, photo_training
from tests.training.runner import Killed, run

STEPS = 3
TUNING = {"trains": ["scaffold", "encoder"], "features": "live", "encoder_learning_rate": 1e-3}
PHASES = [
    {"name": "fixed", "trains": ["scaffold"], "epochs": 1},
    {"name": "tuned", "epochs": 2} | TUNING,
    {"name": "joint"},
]


@pytest.fixture(scope="module")
def training(tmp_path_factory):
    return photo_training(tmp_path_factory.mktemp("photos"), {"train.phases": PHASES})


def elsewhere(training, folder):
    return replace(training, folder=Location.of(folder))


def test_crops_are_windows_of_the_resized_image_and_central_by_default():
    content, crop = noise_bytes(0), EncoderConfig(size=16, resize=20)
    whole, random = pixels(content, EncoderConfig(size=20)), np.random.default_rng(0)
    windows = {whole[y : y + 16, x : x + 16].tobytes(): (y, x) for y in range(5) for x in range(5)}
    assert windows[pixels(content, crop).tobytes()] == (2, 2)
    assert len({windows[pixels(content, crop, random).tobytes()] for _ in range(300)}) == 25


def test_photos_are_those_of_their_rows_in_plain_and_compressed_shards(training):
    photos, blocks = (
        PixelLoader(training.shards, training.encoder_before(0).transform),
        training.data.blocks("train"),
    )
    assert {row.extent is None for block in blocks for row in block.read_parsed()} == {True, False}
    for block in blocks:
        rows = photos.read(block, [2, 0])
        assert rows.parsed == [block.read().parsed[row] for row in (2, 0)]
        for row, image in zip(rows.parsed, rows.features, strict=True):
            original = Image.open(io.BytesIO(noise_bytes(int(row.key))))
            np.testing.assert_array_equal(image, photos.transform(original))


def test_crops_change_with_the_epoch_and_not_with_the_workers(training):
    def crops(epoch, workers):
        photos = PixelLoader(training.shards, training.encoder_before(0).transform, (0, epoch))
        reader = TableReader.of(list, training.data.shape, NO_CACHE, photos)
        order = EpochSampler.of(training.data.blocks("train"), 4, 0, epoch)
        tasks = [task for rank in range(workers) for task in order.tasks(rank, workers)]
        batches = [x for table in read_locally(tasks, reader) for x in reader.batches(table, list)]
        return {pixels.tobytes() for batch in batches if batch.weight for pixels in batch.features}

    assert crops(0, 1) == crops(0, 3) != crops(1, 1)
    assert len(crops(1, 1)) == training.data.size("train")


def test_a_shard_that_changed_under_the_run_is_named(training, tmp_path):
    block = training.data.blocks("train")[0]
    (tmp_path / "other.tar").write_bytes(bytes(100_000))
    moved = replace(
        training.shards[block.files.captions], location=Location.of(tmp_path / "other.tar")
    )
    with pytest.raises(RaycapError, match=r"other\.tar: has changed"):
        PixelLoader({block.files.captions: moved}, training.encoder_before(0).transform).read(
            block, [0]
        )


@pytest.mark.parametrize("kill_after", [STEPS + 1, 2 * STEPS + 1])
def test_fine_tuning_moves_the_encoder_and_resumes_exactly(training, tmp_path, kill_after):
    whole, broken = (elsewhere(training, tmp_path / name) for name in "ab")
    assert whole.rounds() == [range(2), range(2, 3)]
    assert run(whole) == 3 * STEPS
    with pytest.raises(Killed):
        run(broken, kill_after)
    assert run(broken) == 3 * STEPS - kill_after
    tuned, original = whole.encoder_before(2), GridEncoder.load(training.data.encoder)
    torch.testing.assert_close(broken.encoder_before(2).state_dict(), tuned.state_dict())
    torch.testing.assert_close(list(tuned.buffers()), list(original.buffers()), rtol=0, atol=0)
    first = next(tuned.parameters()) - next(original.parameters())
    assert 0 < first.abs().max() < 2 * STEPS * 2e-3, "at its own learning rate"


def test_live_features_without_a_crop_train_as_cached_ones_do(tmp_path):
    weights = []
    for features in ("cached", "live"):
        phase = {"features": features, "epochs": 1, "optimizer": "sgd", "learning_rate": 0.1}
        settings = {"train.phases": [phase], "encoder.resize": None}
        run(training := photo_training(tmp_path / features, settings))
        weights.append(training.best_model().decoder.state_dict())
    torch.testing.assert_close(*weights, rtol=1e-3, atol=1e-4)


def test_a_scaffolds_key_ignores_the_decoder_and_follows_its_settings(training):
    def keys(**model):
        args = replace(training.args, model=training.args.model.model_copy(update=model))
        return list(map(replace(training, args=args).key, range(3)))

    def same(other):
        return [one == two for one, two in zip(keys(), other, strict=True)]

    assert same(keys(decoder="flat")) == [True, True, False]
    assert same(keys(hidden=7)) == [False, False, False]
