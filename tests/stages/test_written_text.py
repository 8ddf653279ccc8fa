"""A new model writes its captions as they were written, whatever their language."""

import json
from pathlib import Path

import pytest
import requests
from PIL import ImageColor

import raycap
from raycap.text.tokens import normalise
from tests.datasets import TINY_RUN, image_bytes
from tests.served import serving

CAPTIONS = {
    "red": "Zürich bei -10°C.",
    "blue": "Zürich bei 10°C.",
    "green": "Ein Hund läuft über die Straße, mit McAvoy's iPad!",
    "yellow": "一只狗在草地上跑\uff0c很开心。",
}
SETTINGS = TINY_RUN | {
    "text": {"skeleton_threshold": 12},  # Most words are rarer.
    "model.hidden": 48,
    "train.phases": [{"epochs": 25, "patience": 25, "learning_rate": 0.02, "decay": 0.95}],
    "tune": {"skeleton_beam": [2], "skeleton_gamma": [0]},
    "resources.workers": 1,
}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("photos"), []
    for number, split in enumerate(["train"] * 8 + ["val", "test"]):
        for colour, caption in CAPTIONS.items():
            name = f"{colour}{number}.png"
            (folder / name).write_bytes(
                image_bytes(ImageColor.getrgb(colour), size=(20 + number, 20))
            )
            rows.append({"image": name, "caption": caption, "split": split})
    (folder / "captions.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder


def test_from_captions_to_the_same_captions(shared_ray, photos, tmp_path, cli, capsys):
    run = raycap.run(photos, storage=tmp_path, settings=SETTINGS)
    assert "trains a flat model" in capsys.readouterr().err
    images, texts = [photos / f"{colour}9.png" for colour in CAPTIONS], list(CAPTIONS.values())
    found = raycap.Captioner.load(run.path).caption(images)
    assert [x.caption for x in found] == texts
    assert [x.skeleton for x in found] == list(map(normalise, texts))
    assert run.scores["test"]["ROUGE_L"] == 1 and run.scores["captions"]["seen_in_training"] == 1
    assert "McAvoy" in Path(run.path, "report.html").read_text()

    plain = [
        line.split("\t")[1] for line in cli("caption", run.path, *images, "--plain")[1].splitlines()
    ]
    assert plain == [" ".join(normalise(text)) for text in texts]
    with serving(run.model) as (url, _):
        for form, expected in (({}, texts[0]), ({"plain": "true"}, plain[0])):
            files = {"image": images[0].read_bytes()}
            assert (
                requests.post(f"{url}/caption", form, files=files, timeout=30).json()["caption"]
                == expected
            )

    assert raycap.run(photos, storage=tmp_path, settings=SETTINGS).scores == run.scores
