"""Files that earlier releases wrote must keep opening. Never regenerate those in `stored/`.

`stored/README.md` says what is there. `test_stored_runs.py` has the runs and their cache.
"""

import json
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

import raycap
from raycap.cli import app
from raycap.data.shards.shard import read_shard
from raycap.data.shards.shard_set import find_shards
from tests.served import tiny_model
from tests.stored_runs import PROJECT, assert_holds, n_best, read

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


@pytest.mark.parametrize("name", ["sentence", "paragraph", "plain", "finished", "transformer"])
def test_a_version_1_model_gives_its_n_best_with_their_parts_and_scores(tmp_path, name):
    trained = PROJECT / "storage" / name
    model = trained if trained.exists() else tiny_model(name, tmp_path / "model")
    assert_holds(n_best(model), read(V1 / "n-best.json")[name])


def test_a_version_1_chunker_gives_its_parses():
    folder = V1 / "chunker"
    command = ["parse", f"{folder}/captions.txt", "--parser-model", f"{folder}/tiny.chunker"]
    lines = CliRunner().invoke(app, command, catch_exceptions=False).stdout.splitlines()
    stored = (folder / "parses.jsonl").read_text().splitlines()
    assert_holds(list(map(json.loads, lines)), list(map(json.loads, stored)))
