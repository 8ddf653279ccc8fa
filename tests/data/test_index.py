import shutil
from collections import Counter

import pyarrow.parquet as pq
import pytest

from raycap.data.cache.index import DatasetIndex, first_images, plan_compaction
from raycap.errors import RaycapError
from raycap.models.generation.config import PAD
from raycap.models.skeleton_key.vocabulary import END, UNKNOWN, WordCollator, build_vocabularies
from raycap.storage import Location
from raycap.text.decompose import Decomposition
from tests.datasets import prepared_index, small_config


def vocabularies_of(index, **settings):
    config = small_config(**settings)
    return build_vocabularies(index.word_counts, config.text, config.model.is_flat)


def test_vocabularies_come_from_the_training_split_alone(tmp_path):
    index = prepared_index(tmp_path, held_out=30)
    assert "testword" in str([row.entry for row in index.blocks("test")[0].read().parsed])
    for decoder, part in [("skeleton", "attributes"), ("flat", "skeleton")]:
        words = vocabularies_of(index, **{"model.decoder": decoder})[part].words
        assert [word for word in words if word.endswith("word")] == ["trainword"]


def test_a_threshold_that_leaves_no_word_is_refused(tmp_path):
    with pytest.raises(RaycapError, match="skeleton_threshold"):
        vocabularies_of(prepared_index(tmp_path), **{"text.skeleton_threshold": 999})


def test_an_index_reads_after_its_cache_has_moved(tmp_path):
    prepared_index(tmp_path / "a", sizes=[300]).save(Location.of(tmp_path / "a"))
    shutil.move(tmp_path / "a", tmp_path / "b")
    blocks = DatasetIndex.load(Location.of(tmp_path / "b"), "key").blocks("train")
    assert [len(block.read().parsed) for block in blocks] == [256, 44]
    assert [len(block.read().features) for block in first_images(blocks, 260)] == [256, 4]


def test_a_cut_caption_gets_no_end_token(tmp_path):
    index = prepared_index(tmp_path)
    vocabularies, rows = vocabularies_of(index), index.blocks("val")[0].read()
    rows.parsed = rows.parsed[:1]
    rows.parsed[0].entry.captions = ["a dog new here", "dog"]
    rows.parsed[0].parses = [
        Decomposition(["dog", "new", "here"], [["a"], [], []]),
        Decomposition(["dog"], [[]]),
    ]
    batch = WordCollator(vocabularies, max_words=2)(rows.captions)
    (dog,), (a,) = vocabularies["skeleton"].encode(["dog"]), vocabularies["attributes"].encode("a")
    assert batch.skeleton.tolist() == [[dog, UNKNOWN], [dog, END]]
    assert batch.attributes.tolist() == [[a, END], [END, PAD], [END, PAD]]


@pytest.mark.parametrize("paragraphs", [False, True])
def test_columns_give_the_rows_and_counts_that_plain_reading_gives(tmp_path, paragraphs):
    index = prepared_index(tmp_path, sizes=[300, 9], paragraphs=paragraphs)
    stored = [
        row for files in index.shards for row in pq.read_table(files.captions.path).to_pylist()
    ]
    stored = [row for row in stored if row["split"] == "train"]
    read = [row for block in index.blocks("train") for row in block.read().parsed]
    assert [[row.key, row.entry.captions, row.extent] for row in read] == [
        [row["key"], row["captions"], row["extent"]] for row in stored
    ]
    parses = [p for row in stored for p in map(Decomposition, row["skeletons"], row["attributes"])]
    assert [parse for row in read for parse in row.parses] == parses
    sentences = [sentence for parse in parses for sentence in parse.sentences()]
    assert index.word_counts["skeleton"] == Counter(w for s in sentences for w in s.skeleton)
    described = (words for sentence in sentences for words in sentence.attributes)
    assert index.word_counts["attributes"] == Counter(w for words in described for w in words)


def test_gathered_images_are_the_scattered_ones_in_their_order(tmp_path):
    index = prepared_index(tmp_path, sizes=[5] * 70)
    assert plan_compaction(index, "val") == []
    planned = plan_compaction(index, "train")
    assert [one.block.count for one in planned] == [255, 95]
    for one in planned:
        one.write()

    def content(blocks):
        read = [block.read() for block in blocks]
        rows = [(row.entry, row.parses) for some in read for row in some.parsed]
        return rows, b"".join(some.features.tobytes() for some in read)

    assert content(one.block for one in planned) == content(index.blocks("train"))
