"""A transformers encoder gets its pixels as its own image processor would give them."""

import json

import numpy as np
import pytest
import torch
import transformers as t

from raycap.config import EncoderConfig
from raycap.errors import RaycapError
from raycap.models.vision.grid_encoder import GridEncoder
from raycap.storage import Location
from tests.servers import Server, use_hub

PIXELS = np.random.default_rng(0).integers(0, 256, (2, 32, 32, 3), dtype=np.uint8)
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "image_size": 32, "patch_size": 8}
VIT = {"image_processor_type": "ViTImageProcessor"}
EFFICIENT = {"image_processor_type": "EfficientNetImageProcessor"}
ODD = VIT | {"image_mean": [0.1, 0.2, 0.3], "image_std": [0.5, 0.6, 0.7]}


def build(folder):
    config = EncoderConfig(name=str(folder), size=32, grid=4)
    return GridEncoder.from_config(config)


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("preprocessor_config.json", ODD),
        ("preprocessor_config.json", VIT),
        ("preprocessor_config.json", ODD | {"do_normalize": False}),
        ("preprocessor_config.json", ODD | {"do_rescale": False, "image_std": [60, 60, 60]}),
        ("preprocessor_config.json", {"image_processor_type": "MobileViTImageProcessor"}),
        ("preprocessor_config.json", ODD | EFFICIENT),
        ("preprocessor_config.json", ODD | EFFICIENT | {"rescale_offset": True}),
        ("processor_config.json", {"image_processor": ODD}),
    ],
)
def test_features_are_those_of_the_models_own_processor(tmp_path, file, content):
    (network := t.ViTModel(t.ViTConfig(**SIZES)).eval()).save_pretrained(tmp_path)
    (tmp_path / file).write_text(json.dumps(content))
    processor = t.AutoImageProcessor.from_pretrained(tmp_path)
    inputs = processor(list(PIXELS), do_resize=False, do_center_crop=False, return_tensors="pt")
    expected = network(**inputs).last_hidden_state[:, 1:].detach()
    (encoder := build(tmp_path)).save(saved := Location.of(tmp_path / "saved"))
    for one in (encoder, GridEncoder.load(saved)):
        np.testing.assert_allclose(one.encode(PIXELS), expected, atol=3e-3)


def test_vit_mae_gives_every_patch_in_its_place(tmp_path):
    (network := t.ViTMAEModel(t.ViTMAEConfig(**SIZES)).eval()).save_pretrained(tmp_path)
    (encoder := build(tmp_path)).save(saved := Location.of(tmp_path / "saved"))
    network.config.mask_ratio = 0.0
    found = network((torch.from_numpy(PIXELS).permute(0, 3, 1, 2) - encoder.mean) / encoder.std)
    shuffled = found.last_hidden_state[:, 1:].detach()
    expected = shuffled.take_along_dim(found.ids_restore[..., None], 1)
    for one in (encoder, GridEncoder.load(saved)):
        np.testing.assert_allclose(one.encode(PIXELS), expected, atol=3e-3)


def test_a_hub_that_fails_is_not_taken_for_a_missing_file(tmp_path, monkeypatch):
    t.ViTModel(t.ViTConfig(**SIZES)).save_pretrained(tmp_path)

    def respond(request):
        if not (file := tmp_path / request.path.rpartition("/")[2]).exists():
            return 503, {}, b""
        return 200, {"ETag": file.stem, "X-Repo-Commit": "c" * 40}, file.read_bytes()

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("time.sleep", lambda _: None)
    with Server(respond) as hub, pytest.raises(RaycapError, match="did not answer for preproc"):
        use_hub(monkeypatch, hub.url)
        build("owner/name")
