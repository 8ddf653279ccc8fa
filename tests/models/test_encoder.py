import shutil

import numpy as np
import pytest
import torch

from raycap.config import EncoderConfig
from raycap.errors import RaycapError
from raycap.models.vision.grid_encoder import GridEncoder
from raycap.storage import Location

PIXELS = np.random.default_rng(0).integers(0, 256, (3, 64, 64, 3), dtype=np.uint8)


@pytest.fixture(scope="module")
def tiny_dinov2(tmp_path_factory):
    from transformers import Dinov2Config, Dinov2Model

    folder = tmp_path_factory.mktemp("dinov2")
    config = Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, patch_size=8)
    Dinov2Model(config).save_pretrained(folder)
    return str(folder)


def build(name, **settings):
    defaults = {"pretrained": False, "size": 64, "grid": 2}
    return GridEncoder.from_config(EncoderConfig(name=name, **defaults | settings))


@pytest.mark.parametrize(
    ("name", "settings", "shape"),
    [
        ("timm/test_resnet", {"stage": 2, "grid": 7}, (49, 48)),
        ("timm/test_vit", {}, (4, 64)),
        ("torchvision/resnet18", {"grid": 7}, (4, 512)),
        (None, {"pretrained": True, "grid": 4}, (16, 16)),
    ],
)
def test_a_saved_encoder_gives_the_same_features(name, settings, shape, tiny_dinov2, tmp_path):
    encoder = build(name or tiny_dinov2, **settings)
    identity = encoder.identity()
    for weights in encoder.parameters():
        weights.add_(0.01)  # As fine-tuning would: loading must not go back to the name.
    features = encoder.encode(PIXELS)
    assert (features.shape, features.dtype) == ((3, *shape), np.float16)
    encoder.save(Location.of(tmp_path))
    loaded = GridEncoder.load(Location.of(tmp_path))
    np.testing.assert_array_equal(loaded.encode(PIXELS), features)
    assert loaded.identity() == encoder.identity() != identity
    assert {file.suffix for file in tmp_path.iterdir()} == {".json", ".safetensors"}


def test_a_transformers_grid_is_its_patch_tokens_pooled_in_place(tiny_dinov2):
    encoder = build(tiny_dinov2, pretrained=True, grid=2)
    images = torch.from_numpy(PIXELS).permute(0, 3, 1, 2) / 255
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in encoder.backbone.statistics)
    patches = encoder.backbone.network((images - mean) / std).last_hidden_state[:, 1:]
    top_right = patches.view(3, 8, 8, 16)[:, :4, 4:].mean((1, 2))
    np.testing.assert_allclose(encoder.encode(PIXELS)[:, 1], top_right, atol=2e-3)


def test_the_cache_key_is_stable_and_follows_the_settings():
    identity = build("timm/test_resnet").identity()
    torch.manual_seed(123)
    assert build("timm/test_resnet").identity() == identity
    assert build("timm/test_resnet", size=96).identity() != identity


@pytest.mark.parametrize("name", ["timm/nothing", "torchvision/nothing", "nobody/nothing"])
def test_an_unknown_name_is_explained(name):
    with pytest.raises(RaycapError, match=f"(?s)encoder.name: {name}.*raycap fetch"):
        build(name)


@pytest.mark.parametrize("name", ["timm/test_resnet", "torchvision/shufflenet_v2_x0_5"])
def test_a_classifiers_output_is_one_vector_and_survives_saving(tmp_path, name):
    config = EncoderConfig(name=name, pretrained=False, size=32, output="classifier")
    encoder, images = GridEncoder.from_config(config), np.full((1, 32, 32, 3), 99, np.uint8)
    assert encoder.shape() == (1, 1000)
    encoder.save(Location.of(tmp_path))
    np.testing.assert_array_equal(
        GridEncoder.load(Location.of(tmp_path)).encode(images), encoder.encode(images)
    )


@pytest.fixture(scope="module", params=["Siglip", "CLIP"])
def two_towers(request, tmp_path_factory):
    import transformers

    folder = tmp_path_factory.mktemp("towers")
    sizes = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    vision = sizes | {"image_size": 64, "patch_size": 16}
    config = getattr(transformers, f"{request.param}Config")(
        text_config=sizes, vision_config=vision
    )
    getattr(transformers, f"{request.param}Model")(config).save_pretrained(folder)
    return str(folder)


def test_the_vision_tower_alone_gives_the_features_of_a_stored_whole_model(two_towers, tmp_path):
    alone = build(two_towers, pretrained=True)
    alone.save(folder := Location.of(tmp_path))
    np.testing.assert_array_equal(GridEncoder.load(folder).encode(PIXELS), alone.encode(PIXELS))
    shutil.copytree(two_towers, tmp_path, dirs_exist_ok=True)
    stored = (folder / "encoder.json").read_json() | {"format_version": 1, "sha256": {}}
    stored["config"] |= {"vision_only": False, "as_published": False}
    (folder / "encoder.json").write_json(stored)
    whole = GridEncoder.load(folder)
    assert alone.disk_size() < whole.disk_size() / 10
    np.testing.assert_array_equal(whole.encode(PIXELS), alone.encode(PIXELS))
    assert build(two_towers, pretrained=True, size=96).shape() == (4, 16)


def test_the_embedding_of_the_whole_image_follows_the_grid(two_towers):
    grid, both = (build(two_towers, pretrained=True, pooled=x) for x in (False, True))
    features, images = both.encode(PIXELS), torch.from_numpy(PIXELS).permute(0, 3, 1, 2)
    np.testing.assert_array_equal(features[:, :4], grid.encode(PIXELS))
    embedding = both.backbone.network((images - both.mean) / both.std).pooler_output
    np.testing.assert_allclose(features[:, 4], embedding, atol=2e-3)
    assert grid.identity() != both.identity()


def test_the_embedding_alone_is_the_last_of_the_pooled_features(two_towers):
    for name, pretrained in ((two_towers, True), ("timm/test_resnet", False)):
        alone = build(name, pretrained=pretrained, output="embedding").encode(PIXELS)
        both = build(name, pretrained=pretrained, pooled=True).encode(PIXELS)
        np.testing.assert_array_equal(alone, both[:, -1:])


def test_a_network_without_such_an_embedding_gives_its_mean():
    features = build("timm/test_vit", pooled=True).encode(PIXELS).astype(float)
    np.testing.assert_allclose(features[:, 4], features[:, :4].mean(1), atol=2e-3)


def test_bf16_gives_nearly_the_same_features_and_only_where_the_cpu_has_it(two_towers, monkeypatch):
    def features(has_bf16, **settings):
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_bf16})
        encoder = build(two_towers, pretrained=True, pooled=True, **settings)
        assert encoder.to_inference("cpu").identity()
        return encoder.encode(PIXELS)

    exact, halved = features(True), features(True, bf16=True)
    np.testing.assert_array_equal(features(False, bf16=True), exact)
    np.testing.assert_allclose(halved, exact, atol=0.1)
    assert (halved != exact).any()
