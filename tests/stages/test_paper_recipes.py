"""The paper's staged training on Ray, shrunk to a tiny CNN."""

import json
from pathlib import Path

import pytest

import raycap
from raycap.models.vision.grid_encoder import GridEncoder
from raycap.recipes import load_config
from raycap.runs.folder import RunFolder
from raycap.storage import Location
from tests.datasets import SMALL_MODEL, TINY_RUN

TINY = SMALL_MODEL | {
    "encoder": TINY_RUN["encoder"] | {"resize": 36},
    "data": {"val": None, "test": None, "shard_size": 16},
    "text.parser": "chunker",
    "train.batch_size": 8,
    **{f"train.phases.{number}.epochs": 1 for number in range(4)},
    "tune": {"skeleton_beam": [2], "skeleton_gamma": [0], "attribute_gamma": [0]},
    "evaluate.java": False,
}


@pytest.fixture(scope="module")
def coco(shared_ray, scenes, tmp_path_factory):
    return raycap.run(scenes, recipe="coco", storage=tmp_path_factory.mktemp("runs"), settings=TINY)


def identity(run):
    return GridEncoder.load(Location.of(run.model) / "encoder").identity()


def test_the_tuned_encoder_ships_and_made_the_features_that_were_scored(coco, scenes, cli):
    phases = {folder.name for folder in Path(coco.path, "checkpoints").iterdir()}
    assert phases == {"fixed-cnn", "fine-tune", "skeleton", "attributes"}
    assert identity(coco) != GridEncoder.from_config(load_config("coco", TINY).encoder).identity()
    record = json.loads(Path(coco.path, "run.json").read_text())
    index = json.loads(Path(coco.path, f"../cache/datasets/{record['final']}.json").read_text())
    assert index["encoder"] == f"encoders/{identity(coco)}"
    results = json.loads(Path(coco.path, "captions-test.json").read_text())
    captions = raycap.Captioner.load(coco.path).caption(scenes / row["image_id"] for row in results)
    assert [found.caption for found in captions] == [row["caption"] for row in results]
    again = raycap.run(scenes, recipe="coco", storage=Path(coco.path).parent, settings=TINY)
    assert again.scores == coco.scores


def test_the_baseline_takes_the_same_tuned_encoder(coco, scenes, cli, capsys):
    flat = raycap.run(scenes, recipe="coco-flat", storage=Path(coco.path).parent, settings=TINY)
    assert capsys.readouterr().err.count(f"taken from {coco.path}") == 2
    assert identity(flat) == identity(coco)
    cider = json.loads(cli("compare", flat.path, coco.path, "--json")[1])["test"]["CIDEr"]
    assert [cell["value"] for cell in cider] == [
        run.scores["test"]["CIDEr"] for run in (flat, coco)
    ]


def test_a_run_starts_from_another_models_weights_and_encoder(coco, scenes):
    still = {"train.start_from": coco.path, "train.phases": [{"epochs": 1, "learning_rate": 1e-9}]}
    where = {"recipe": "coco", "storage": Path(coco.path).parent}
    with pytest.raises(raycap.RaycapError, match=r"add --set model\.hidden=24\Z"):
        raycap.run(scenes, settings=TINY | still | {"model.hidden": 9}, name="next", **where)
    with pytest.raises(raycap.RaycapError, match="this run's own"):
        raycap.run(scenes, settings=TINY | still, overwrite=True, **where)
    result = raycap.run(scenes, settings=TINY | still | {"seed": 1}, name="next", **where)
    assert identity(result) == identity(coco)
    images = sorted((scenes / "images").iterdir())[:8]
    before, after = (raycap.Captioner.load(run.path).caption(images) for run in (coco, result))
    assert [found.skeleton for found in after] == [found.skeleton for found in before]
    with pytest.raises(raycap.RaycapError, match="began from other weights"):
        RunFolder.existing(result.path).refuse_other_start("retrained")
