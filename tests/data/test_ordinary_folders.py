"""What lies in ordinary datasets, and must neither stop raycap nor change what it reads."""

import json

import pytest

from raycap.config import DataConfig
from raycap.data.readers import open_source
from tests.datasets import image_bytes, plain_samples, write_files, write_tar

CAPTIONS = "image,caption\n1.jpg,A dog runs.\n2.jpg,A cat sleeps.\n"


def entries(folder, files):
    write_files(folder, {"1.jpg": image_bytes(), "2.jpg": image_bytes(), **files})
    return [record.entry for record in open_source(str(folder), DataConfig()).records.values()]


@pytest.mark.parametrize(
    "other",
    [
        {"ExpertAnnotations.txt": "1.jpg\t2.jpg#2\t1\t1\t1\n2.jpg\t1.jpg#0\t1\t2\t1\n"},
        {"results.json": json.dumps([{"image_id": "1.jpg", "caption": "a brown dog"}])},
    ],
)
def test_ratings_and_results_are_no_other_captions(tmp_path, other):
    found = entries(tmp_path, {"captions.csv": CAPTIONS, **other})
    assert [entry.captions for entry in found] == [["A dog runs."], ["A cat sleeps."]]


def test_a_caption_may_be_a_question(tmp_path):
    table = "image,caption\n1.jpg,Who is a good dog?\n2.jpg,Is it Friday yet?\n"
    assert len(entries(tmp_path, {"captions.csv": table})) == 2


def test_a_train_station_is_no_split(tmp_path):
    table = "image,caption,scene\n1.jpg,A dog runs.,train station\n2.jpg,A car.,test track\n"
    assert [entry.split for entry in entries(tmp_path, {"captions.csv": table})] == [None, None]


def test_a_hashtag_is_no_folder_of_thumbnails(tmp_path):
    write_files(tmp_path, {"#thumbsup/1.jpg": image_bytes(), "#thumbsup/1.txt": "A dog runs."})
    assert list(open_source(str(tmp_path), DataConfig()).records) == ["#thumbsup/1.jpg"]


def test_the_files_of_a_run_state_no_splits(tmp_path):
    write_tar(tmp_path / "0.tar", plain_samples("ab"))
    write_tar(tmp_path / "1.tar", plain_samples("cd"))
    write_files(tmp_path, {"train_config.yaml": "data: 0.tar", "val_log.txt": "loss 2"})
    assert [shard.split for shard in open_source(str(tmp_path), DataConfig()).shards] == [None] * 2
