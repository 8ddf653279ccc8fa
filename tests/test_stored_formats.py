"""Files that earlier releases wrote must keep opening. Never regenerate those in `stored/`.

`stored/v1` has shards of three generated images, and tiny models with random weights. To save
space, the models' common `encoder/` is stored once.
"""

import json
import shutil
from pathlib import Path

import pytest

import raycap
from raycap.data.shards.shard import read_shard
from raycap.data.shards.shard_set import find_shards

V1 = Path(__file__).parent / "stored" / "v1"


@pytest.mark.parametrize("name", ["sentence", "paragraph", "plain"])
def test_a_version_1_model_gives_its_captions_for_version_1_shards(tmp_path, name):
    samples = [one for shard in find_shards(str(V1 / "shards")).shards for one in read_shard(shard)]
    assert [sample.entry.split for sample in samples] == ["train", "val", "test"]
    assert (samples[0].entry.paragraphs, samples[0].entry.tags) == (
        ["A square. It is red."],
        ["square"],
    )
    shutil.copytree(V1 / name, tmp_path / "model")
    shutil.copytree(V1 / "encoder", tmp_path / "model" / "encoder")
    captions = raycap.Captioner.load(tmp_path, device="cpu").caption(one.image for one in samples)
    assert [one.caption for one in captions] == json.loads((V1 / "captions.json").read_text())[name]
