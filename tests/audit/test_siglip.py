import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

from raycap.cli.tools import fetch_one
from raycap.errors import RaycapError
from raycap.models.vision.siglip import SiglipScorer, download_siglip, siglip_identity
from tests.tiny_siglip import COLOURS, POSITIONS, SIZE, build_siglip

CPU = torch.device("cpu")


def test_cosines_are_those_of_the_plain_model_on_lower_case_padded_text(tmp_path, siglip):
    folder = build_siglip(tmp_path, by_hand=False)
    pixels = np.random.default_rng(0).integers(256, size=(3, SIZE, SIZE, 3), dtype=np.uint8)
    found = SiglipScorer(folder, CPU).cosines(pixels, [["A RED dog", "Blue"], [], ["green x y"]])
    ids = transformers.AutoTokenizer.from_pretrained(folder)(
        ["a red dog", "blue", "green x y"], padding="max_length", max_length=POSITIONS
    )["input_ids"]
    values = torch.tensor(pixels).permute(0, 3, 1, 2) / 127.5 - 1
    plain = transformers.AutoModel.from_pretrained(folder)(torch.tensor(ids), values)
    cosines = (plain.image_embeds @ plain.text_embeds.T).tolist()
    assert found == [pytest.approx(x, abs=1e-5) for x in (cosines[0][:2], [], cosines[2][2:])]
    assert siglip_identity(folder) != siglip_identity(siglip)


def test_the_image_processors_class_is_not_needed(tmp_path):
    folder = build_siglip(tmp_path, by_hand=False)
    pixels = np.full((1, SIZE, SIZE, 3), 200, np.uint8)
    expected = SiglipScorer(folder, CPU).cosines(pixels, [["red"]])
    file = folder / "preprocessor_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"image_processor_type": "Unknown"}))
    assert SiglipScorer(folder, CPU).cosines(pixels, [["red"]]) == expected


def test_the_statistics_may_be_in_the_processors_file_or_be_left_out(tmp_path):
    folder = build_siglip(tmp_path, by_hand=False)
    (folder / "preprocessor_config.json").unlink()
    assert SiglipScorer(folder, CPU).std.tolist() == [0.5] * 3
    nested = {"image_processor": {"image_mean": [0.25] * 3, "image_std": [0.75] * 3}}
    (folder / "processor_config.json").write_text(json.dumps(nested))
    scorer = SiglipScorer(folder, CPU)
    assert (scorer.mean.tolist(), scorer.std.tolist()) == ([0.25] * 3, [0.75] * 3)


def test_every_part_of_a_long_text_counts(siglip):
    red = np.full((1, SIZE, SIZE, 3), COLOURS["red"], np.uint8)
    texts = ["blue " * 15 + "red " * 30, "red " * 15 + "blue " * 45, "red " * 16]
    [found] = SiglipScorer(siglip, CPU).cosines(red, [texts])
    assert found == pytest.approx([2 / 3, 1 / 4, 1], abs=1e-3)


def test_a_model_that_cannot_serve_is_named_with_the_cause(tmp_path, siglip):
    folder = shutil.copytree(siglip, tmp_path / "model")
    weights = safetensors.torch.load_file(file := folder / "model.safetensors")
    file.unlink()
    with pytest.raises(RaycapError, match="never unpickles"):
        download_siglip(str(folder))
    safetensors.torch.save_file({k: x for k, x in weights.items() if k != "logit_bias"}, file)
    with pytest.raises(RaycapError, match="its weights lack logit_bias"):
        SiglipScorer(folder, CPU)
    file.write_bytes(b"cut")
    with pytest.raises(RaycapError, match=f"{folder}: its weights cannot load"):
        SiglipScorer(folder, CPU)
    (folder / "config.json").write_text('{"model_type": "dinov2"}')
    with pytest.raises(RaycapError, match="is a dinov2 model"):
        download_siglip(str(folder))
    with pytest.raises(RaycapError, match="no folder with a config"):
        download_siglip(str(tmp_path))


def test_fetch_gets_the_weights_and_the_tokenizer(monkeypatch, siglip):
    asked = []
    monkeypatch.setattr("raycap.models.hub.download", lambda *x: asked.append(x) or siglip)
    assert fetch_one("siglip") == "google/siglip2-base-patch16-224 is ready"
    assert {"*.json", "model*.safetensors"} <= {x for _, patterns in asked for x in patterns}


def test_fetch_gets_the_tokenizer_for_a_recipe_with_word_cosines(monkeypatch, siglip, tmp_path):
    asked = []
    monkeypatch.setattr("raycap.models.hub.download", lambda *x: asked.append(x) or siglip)
    for module in ("hub", "vision.grid_encoder"):
        monkeypatch.setattr(f"raycap.models.{module}.hub_file", lambda _, name: siglip / name)
    (recipe := tmp_path / "mine.yaml").write_text(f"extends: best\nencoder.size: {SIZE}")
    fetch_one(str(recipe))
    assert "*.json" in {x for _, patterns in asked for x in patterns}
