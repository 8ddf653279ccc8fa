"""int8 layers and encoders, each against its plain form."""

import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from torch import nn

from raycap.config import EncoderConfig
from raycap.models.vision import int8
from raycap.models.vision.grid_encoder import GridEncoder
from raycap.models.vision.int8 import Int8Linear, RoundedLinear, int8_trouble
from raycap.storage import Location

needs_int8 = pytest.mark.skipif(bool(int8_trouble()), reason="this CPU has no int8 kernels")
PIXELS = np.random.default_rng(0).integers(0, 256, (3, 64, 64, 3), dtype=np.uint8)
SIZES = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2, "patch_size": 8}


@pytest.fixture(scope="module", params=["Dinov2", "SiglipVision"])
def name(request, tmp_path_factory):
    torch.manual_seed(0)
    config = getattr(transformers, f"{request.param}Config")(
        **SIZES, image_size=64, intermediate_size=32, initializer_range=0.2
    )
    folder = tmp_path_factory.mktemp("vit")
    getattr(transformers, f"{request.param}Model")(config).save_pretrained(folder)
    return str(folder)


def build(name, **settings):
    config = EncoderConfig(name=name, size=64, grid=4, pooled=True, **settings)
    return GridEncoder.from_config(config)


@needs_int8
@pytest.mark.parametrize("bias", [True, False])
def test_an_int8_layer_is_the_float_layer_on_rounded_numbers(bias):
    torch.manual_seed(0)
    linear = nn.Linear(96, 40, bias).requires_grad_(False)
    # Tokens of very different sizes, and a constant one.
    inputs = torch.randn(2, 7, 96) * torch.logspace(-3, 3, 7)[:, None] + 1
    inputs[0, 0] = 5
    scale = linear.weight.abs().amax(1, keepdim=True) / 63
    low, high = inputs.aminmax(dim=-1, keepdim=True)
    step = ((high - low) / 255).clamp(min=1e-12)
    rounded = low + step * ((inputs - low) / step).round()
    expected = nn.functional.linear(rounded, (linear.weight / scale).round() * scale, linear.bias)
    found, size = Int8Linear(linear)(inputs), expected.abs().amax(-1, keepdim=True)
    torch.testing.assert_close(found / size, expected / size, atol=2e-3, rtol=0)
    assert ((found - linear(inputs)) / size).abs().max() < 0.03
    torch.testing.assert_close(RoundedLinear(linear)(inputs) / size, expected / size)
    assert found[1].equal(Int8Linear(linear)(inputs[1]))


@needs_int8
def test_an_int8_encoder_is_nearly_the_same_has_its_own_key_and_is_stored(name, tmp_path):
    plain, faster = build(name).to_inference("cpu"), build(name, int8=True)
    faster.save(Location.of(tmp_path))
    key, loaded = faster.identity(), GridEncoder.load(Location.of(tmp_path)).to_inference("cpu")
    assert loaded.identity() == key != plain.identity()
    exact, found = plain.encode(PIXELS), loaded.encode(PIXELS)
    np.testing.assert_array_equal(found, faster.to_inference("cpu").encode(PIXELS))
    assert 0.99 < np.corrcoef(found.ravel(), exact.ravel())[0, 1] < 1 - 1e-6
    np.testing.assert_array_equal(found, pickle.loads(pickle.dumps(loaded)).encode(PIXELS))
    floats = [x for x in loaded.backbone.network.encoder.modules() if isinstance(x, nn.Linear)]
    assert len(floats) == (loaded.backbone.network.config.model_type != "dinov2")


def test_an_int8_encoder_is_fine_tuned_in_floats(name):
    encoder = build(name, int8=True)
    encoder.unfreeze()
    encoder(torch.from_numpy(PIXELS)).square().sum().backward()
    first = next(x for x in encoder.modules() if isinstance(x, nn.Linear))
    assert first.weight.grad.abs().sum() > 0


def test_without_the_kernels_it_says_so_and_uses_floats(name, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"neon": True})
    monkeypatch.setattr(int8, "int8_trouble", int8_trouble.__wrapped__)
    int8._say_once.cache_clear()
    features = build(name, int8=True).to_inference("cpu").encode(PIXELS)
    assert "without int8, as the CPU has no AVX2" in capsys.readouterr().err
    np.testing.assert_array_equal(features, build(name).to_inference("cpu").encode(PIXELS))
    assert build(name, int8=True).identity() == build(name).identity()


@needs_int8
def test_an_int8_encoder_gives_int8_features_on_a_machine_without_the_kernels(name, monkeypatch):
    here, elsewhere = build(name, int8=True), build(name, int8=True)
    expected = here.to_inference("cpu").encode(PIXELS).astype(float)
    monkeypatch.setattr(int8, "int8_trouble", lambda: "no kernels")
    found = elsewhere.to_inference("cpu").encode(PIXELS)
    assert not any(isinstance(x, Int8Linear) for x in elsewhere.modules())
    floats = build(name).encode(PIXELS)
    assert np.abs(found - expected).mean() < np.abs(floats - expected).mean() / 5


@needs_int8
@pytest.mark.parametrize(
    "kernels",
    [
        {},
        {"qlinear_prepack": lambda weights: weights, "qlinear_pointwise": None},
        {"qlinear_prepack": lambda *_: None, "qlinear_pointwise": lambda *_: torch.zeros(8, 16)},
    ],
    ids=["removed", "other arguments", "other results"],
)
def test_a_torch_whose_kernels_have_changed_uses_floats(name, kernels, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.ops, "onednn", SimpleNamespace(**kernels))
    monkeypatch.setattr(int8, "int8_trouble", int8_trouble.__wrapped__)
    int8._say_once.cache_clear()
    features = build(name, int8=True).to_inference("cpu").encode(PIXELS)
    assert "without int8, as this torch" in capsys.readouterr().err
    np.testing.assert_array_equal(features, build(name).to_inference("cpu").encode(PIXELS))


def test_another_network_says_that_it_stays_as_it_is(capsys):
    int8._say_once.cache_clear()
    plain = build("timm/test_resnet", pretrained=False).to_inference("cpu")
    assert not capsys.readouterr().err
    asked = build("timm/test_resnet", pretrained=False, int8=True).to_inference("cpu")
    assert "runs in plain PyTorch" in capsys.readouterr().err
    np.testing.assert_array_equal(asked.encode(PIXELS), plain.encode(PIXELS))
