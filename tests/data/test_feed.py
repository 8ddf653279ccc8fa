"""The readers' tables and their batches, against a plain loop over single images."""

import itertools
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow.parquet as pq
import pytest

from raycap.config import TextConfig
from raycap.data.cache import NO_CACHE, NodeCache
from raycap.data.cache.files import ShardReader
from raycap.data.loader import Batch, EpochSampler, TableReader
from raycap.models.generation.config import PAD
from raycap.models.skeleton_key.vocabulary import END, WordCollator, build_vocabularies
from tests.datasets import SHAPE, prepared_index

SIZES = (300, 7, 40, 1, 64, 33)


@pytest.fixture(scope="module", params=[False, True], ids=["sentences", "paragraphs"])
def index(request, tmp_path_factory):
    return prepared_index(tmp_path_factory.mktemp("cache"), SIZES, paragraphs=request.param)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYCAP_NODE_CACHE", str(tmp_path / "node"))
    with (cache := NodeCache.new()).held():
        yield cache


def word_collator(index, flat=False, max_words=3):
    return WordCollator(build_vocabularies(index.word_counts, TextConfig(), flat), max_words)


def plain_batches(blocks, size, seed, epoch):
    """The order that stored runs resume in: lists of (captions, features)."""
    shards = [list(group) for _, group in itertools.groupby(blocks, lambda block: block.files)]
    permutation = np.random.default_rng([seed, epoch]).permutation(len(shards))
    sequence = []
    for number, block in enumerate((x for n in permutation for x in shards[n]), 1):
        stored = pq.read_table(block.files.features.path).to_pydict()
        features = dict(zip(stored["key"], stored["features"], strict=True))
        rows = block.read_parsed()
        for n in np.random.default_rng([seed, epoch, number]).permutation(block.count):
            sequence.append((rows[n].captions, features[rows[n].key]))
    batches = [[None] * len(sequence[n : n + size]) for n in range(0, len(sequence), size)]
    for partition in range(8):
        for batch in batches:
            for slot in range(partition * size // 8, min((partition + 1) * size // 8, len(batch))):
                batch[slot] = sequence.pop(0)
    return batches


def plain_targets(collator, captions):
    def ids(words, part):
        ended = len(words) <= collator.max_words
        return collator.vocabularies[part].encode(words[: collator.max_words]) + [END] * ended

    def padded(rows):
        return [row + [PAD] * (max(map(len, rows)) - len(row)) for row in rows]

    image, sentence, skeleton, attributes = [], [], [], []
    for number, of_image in enumerate(captions):
        for caption in of_image:
            for place, parse in enumerate(caption.parts.sentences()):
                image.append(number)
                sentence.append(place)
                if "attributes" in collator.vocabularies:
                    skeleton.append(ids(parse.skeleton, "skeleton"))
                    phrases = parse.attributes[: collator.max_words]
                    attributes += [ids(words, "attributes") for words in phrases]
                else:
                    skeleton.append(ids(parse.words(), "skeleton"))
    return [image, sentence, padded(skeleton), padded(attributes)]


def as_lists(targets):
    return [array.tolist() for array in vars(targets).values()]


def fed(reader, collator, order, rank=0, workers=1, first_step=0):
    tables = (x for task in order.tasks(rank, workers, first_step, 50) for x in reader(task))
    # Ray Data cuts a large table between its rows.
    pieces = (piece for table in tables for piece in (table[:1], table[1:]))
    return [batch for piece in pieces for batch in reader.batches(piece, collator)]


@pytest.mark.parametrize(
    ("size", "workers", "flat"), [(13, 1, False), (64, 3, True), (148, 32, False), (1000, 2, False)]
)
def test_batches_are_those_of_a_plain_loop(index, cache, size, workers, flat):
    blocks, collator = index.blocks("train"), word_collator(index, flat)
    reader = TableReader.of(collator, SHAPE, cache, references=True)
    for epoch, first_step in [(0, 0), (1, 200 // size)]:
        order = EpochSampler.of(blocks, size, 5, epoch)
        expected = plain_batches(blocks, size, 5, epoch)[first_step:]
        for rank, slots in enumerate(np.array_split(range(size), workers)):
            batches = fed(reader, collator, order, rank, workers, first_step)
            for batch, whole in zip(batches, expected, strict=True):
                share = whole[slots[0] : slots[-1] + 1]
                assert batch.weight == bool(share) and batch.features.shape[1:] == SHAPE
                if share:
                    captions, features = map(list, zip(*share, strict=True))
                    assert [x.tobytes() for x in batch.features] == features
                    assert batch.references == captions
                    assert as_lists(batch.targets) == plain_targets(collator, captions)


def test_any_function_collates_and_splits_may_share_a_block(tmp_path):
    blocks = prepared_index(tmp_path, [40, 30]).blocks("train")
    blocks = [replace(x, letters=("tvv" * 20)[: x.count], count=8) for x in blocks]
    reader = TableReader.of(list, SHAPE, NO_CACHE)
    batches = fed(reader, list, EpochSampler.of(blocks, 6, 0, 0))
    found = [
        list(zip(x.targets, map(np.ndarray.tobytes, x.features), strict=True)) for x in batches
    ]
    assert found == plain_batches(blocks, 6, 0, 0) and batches[0].references is None


def test_captions_are_tokenised_once_for_each_vocabulary(index, cache, monkeypatch):
    counts, sentences = [], WordCollator.sentences
    monkeypatch.setattr(WordCollator, "sentences", lambda *x: counts.append(1) or sentences(*x))
    blocks = index.blocks("train")
    total = sum(len(row.captions) for block in blocks for row in block.read_parsed())
    for epoch, flat, expected in [(0, False, total), (1, False, total), (1, True, 2 * total)]:
        collator = word_collator(index, flat)
        reader = TableReader.of(collator, SHAPE, cache)
        fed(reader, collator, EpochSampler.of(blocks, 16, 0, epoch))
        assert len(counts) == expected


@pytest.mark.parametrize(
    "layout",
    [{"data_page_size": 1, "write_batch_size": 20}, {"compression": "snappy"}, {}],
    ids=["pages", "compressed", "older pages"],
)
def test_features_are_read_however_pyarrow_laid_them_out(tmp_path, layout):
    [block] = prepared_index(tmp_path, [40]).blocks("train")
    expected, path = block.read().features, block.files.features.path
    table, metadata = pq.read_table(path), pq.read_metadata(path).metadata[b"raycap"]
    plain = {"compression": "none", "use_dictionary": False, "write_statistics": False}
    with pq.ParquetWriter(path, table.schema, data_page_version="1.0", **plain | layout) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata({"raycap": metadata})
    np.testing.assert_array_equal(ShardReader(block.files).read_features(0), expected)


def test_micro_batches_are_the_batches_of_their_images(index):
    collator = word_collator(index)
    reader = TableReader.of(collator, SHAPE, NO_CACHE, references=True)
    batch = fed(reader, collator, EpochSampler.of(index.blocks("train"), 7, 0, 0))[1]
    numbers = np.arange(sum(map(len, batch.references)))
    weighted = partial(Batch.of, advantages=numbers, references=batch.references)
    for whole in (batch, weighted(batch.features, batch.references, collator)):
        parts = whole.split(3)
        assert [len(part.features) for part in parts] == [2, 2, 3] and len(whole.split(9)) == 7
        np.testing.assert_array_equal(np.concatenate([x.features for x in parts]), batch.features)
        assert [x for part in parts for x in part.references] == batch.references
        for part in parts:
            assert as_lists(part.targets) == plain_targets(collator, part.references)
    assert [len(x.advantages) for x in parts] == [sum(map(len, x.references)) for x in parts]
    np.testing.assert_array_equal(np.concatenate([x.advantages for x in parts]), numbers)
