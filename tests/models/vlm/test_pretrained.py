"""A model of transformers as it is: captions without training, and what is refused."""

import json
import shutil
from collections import namedtuple

import numpy as np
import pytest
import requests
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from raycap import Captioner, RaycapError
from raycap.cli import app
from raycap.cli.tools import export
from raycap.config import EncoderConfig
from raycap.models.vision import int8
from raycap.models.vlm.config import VLMConfig
from raycap.models.vlm.encoder import VLMEncoder
from raycap.models.vlm.inputs import pack, unpack
from raycap.recipes import load_config
from raycap.runtime.pools import Capacity, Nodes
from tests.models.vlm.tiny import build, encoded, photos, saved
from tests.served import png, serving, tiny_model


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(saved("idefics3"), tmp_path / "base")


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_the_command_python_and_the_server_caption_alike_with_a_prompt(tmp_path):
    base, file = str(saved("qwen")), tmp_path / "a.png"
    file.write_bytes(png(np.asarray(photos()[1])))
    settings = {"prompt": "A red ball", "max_tokens": 8}
    captioner = Captioner.load(base)
    [found] = captioner.caption(file, **settings)
    assert found != captioner.caption(file, max_tokens=8)[0] and found.caption.endswith(".")
    flags = ["--json", "--prompt", "A red ball", "--max-tokens", "8"]
    line = json.loads(CliRunner().invoke(app, ["caption", base, str(file), *flags]).stdout)
    assert line == {"image": str(file), "stamp": line["stamp"]} | vars(found)
    with serving(base) as (url, _):
        about, image = requests.get(f"{url}/model").json(), {"image": file.read_bytes()}
        served = requests.post(f"{url}/caption", settings, files=image).json()
        refused = requests.post(f"{url}/caption", {"prompt": "<image> Hi"}, files=image)
    assert about["dials"].keys() == {"skeleton_gamma", "attribute_gamma"}
    assert served["caption"] == found.caption
    assert refused.status_code == 422 and "own token <image>" in refused.text


def test_another_family_takes_no_prompt_and_is_not_exported(tmp_path):
    model = tiny_model("sentence", tmp_path / "model")
    with pytest.raises(RaycapError, match="prompt: a skeleton_key model takes none"):
        Captioner.load(model).caption([], prompt="Hello")
    with pytest.raises(RaycapError, match="Only vlm models are exported"):
        export(str(model), str(tmp_path / "out"))
    with pytest.raises(RaycapError, match="is not empty"):
        export(str(saved("qwen")), str(model))


@pytest.mark.parametrize("name", ["qwen", "gemma3"])
def test_images_of_any_size_are_encoded(name):
    encoder, _ = build(name)
    sizes = [(1, 1), (3, 3), (2000, 2), (3, 700), (1500, 1100), (129, 9)]
    features = encoder.encode([encoder.transform(Image.new("RGB", x, "red")) for x in sizes])
    assert features.shape == (len(sizes), *encoder.shape())
    assert features.view(np.uint16).any((1, 2)).all()


def test_pixels_survive_the_cache_of_the_plain_path():
    pixels = np.random.default_rng(0).integers(256, size=(5, 9, 3), dtype="u1")
    assert np.array_equal(unpack(pack(pixels, 7)), pixels)


def test_tiling_is_off_unless_asked_for():
    assert build("idefics3")[0].shape()[0] == 4
    assert build("idefics3", processor={"do_image_splitting": True})[0].shape()[0] > 20
    with pytest.raises(RaycapError, match="has no setting do_splitting"):
        build("idefics3", processor={"do_splitting": True})


@pytest.mark.parametrize(
    ("name", "tokens", "tiling"),
    [
        ("internvl", 4, {"crop_to_patches": True}),
        # The whole image and one tile, with a token after each of the tile's rows.
        ("onevision", 16 + 16 + 4, {"image_grid_pinpoints": [[32, 32], [64, 64]]}),
    ],
)
def test_tiling_is_also_off_where_no_switch_ends_it(name, tokens, tiling):
    assert build(name)[0].shape()[0] == tokens
    encoder, _ = build(name, processor=tiling)
    assert encoded(encoder)[:, :, -4].sum(1).max() > 2 * tokens


@pytest.mark.parametrize("trust", ["0", "1"])
def test_a_model_that_only_its_own_code_loads_is_refused_with_its_conversion(
    tmp_path, monkeypatch, trust
):
    """microsoft/Florence-2-base has the type of transformers' Florence-2, and other files."""
    monkeypatch.setenv("RAYCAP_TRUST_REMOTE_CODE", trust)
    own = {"AutoModelForCausalLM": "modeling_florence2.Florence2ForConditionalGeneration"}
    for kind in ("florence2", "internvl_chat"):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": kind, "auto_map": own}))
        with pytest.raises(RaycapError, match="Name a version that was converted for transformers"):
            Captioner.load(tmp_path)


def test_weights_published_in_bf16_run_in_it_where_the_cpu_can(copy, tmp_path, monkeypatch):
    def built(can, **settings):
        monkeypatch.setattr("torch.cpu.get_capabilities", lambda: {"avx512_bf16": can})
        return build("idefics3", **{"name": str(copy)} | settings)

    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    assert built(True)[1].decoder.dtype == torch.float32
    auto = transformers.AutoModelForImageTextToText
    auto.from_pretrained(copy, dtype=torch.bfloat16).save_pretrained(tmp_path / "half")
    shutil.copytree(tmp_path / "half", copy, dirs_exist_ok=True)
    exact, model = built(True, dtype="float32")
    assert model.decoder.dtype == torch.float32
    results = []
    for can, dtype in ((False, torch.float32), (True, torch.bfloat16)):
        encoder, model = built(can)
        assert model.decoder.dtype == dtype
        results.append((encoder.identity(), encoded(encoder)))
    assert results[0][0] == results[1][0] != exact.identity(), "A run may move to another CPU."
    np.testing.assert_allclose(results[0][1], results[1][1], atol=0.05 * abs(results[0][1]).max())
    export(str(copy), str(tmp_path / "out"))
    assert auto.from_pretrained(tmp_path / "out").dtype == torch.float32


def test_remote_code_runs_only_when_asked_for(copy, tmp_path, monkeypatch):
    ran = tmp_path / "ran"
    (copy / "own.py").write_text(
        f"import pathlib, transformers as t\npathlib.Path({str(ran)!r}).touch()\n"
        "class Config(t.Idefics3Config):\n    model_type = 'own'\n"
        "class Model(t.Idefics3ForConditionalGeneration):\n    config_class = Config\n"
    )
    classes = {"AutoConfig": "own.Config", "AutoModelForImageTextToText": "own.Model"}
    edit(copy / "config.json", auto_map=classes)
    settings = {"max_tokens": 4, "prefix": "A"}  # Its first random tokens are only punctuation.
    expected = Captioner.load(copy).caption(photos(), **settings)
    edit(copy / "config.json", model_type="own")
    with pytest.raises(RaycapError, match=r"Python code of its own.*RAYCAP_TRUST_REMOTE_CODE=1"):
        Captioner.load(copy)
    assert not ran.exists()
    monkeypatch.setenv("RAYCAP_TRUST_REMOTE_CODE", "1")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "py"))
    assert Captioner.load(copy).caption(photos(), **settings) == expected and ran.exists()


def test_a_model_too_large_for_the_memory_is_refused_by_its_config_alone(copy):
    text = json.loads((copy / "config.json").read_text())["text_config"]
    edit(copy / "config.json", text_config=text | {"intermediate_size": 10**11})
    with pytest.raises(RaycapError, match=r"need 38,400.0 GB of memory, and this machine has"):
        Captioner.load(copy)


def test_a_download_too_large_for_the_disk_is_not_begun(copy, monkeypatch):
    asked = []
    (copy / "model.safetensors").unlink()
    monkeypatch.setattr("raycap.models.hub.download", lambda _, files: asked.extend(files) or copy)
    monkeypatch.setattr("shutil.disk_usage", lambda _: namedtuple("Usage", "free")(1000))
    with pytest.raises(RaycapError, match=r"team/vlm's download needs .* of disk"):
        VLMEncoder.from_config(EncoderConfig(), VLMConfig(name="team/vlm"))
    assert "*.json" in asked and not any("safetensors" in pattern for pattern in asked)


def test_what_is_no_whole_vision_language_model_is_named(copy):
    weights = load_file(file := copy / "model.safetensors")
    save_file({k: x for k, x in weights.items() if "connector" not in k}, file)
    with pytest.raises(RaycapError, match=r"base: its weights lack .*connector"):
        Captioner.load(copy)
    file.rename(copy / "pytorch_model.bin")
    with pytest.raises(RaycapError, match="never unpickles"):
        Captioner.load(copy)
    transformers.BertConfig().save_pretrained(copy)
    with pytest.raises(RaycapError, match="is a bert model, which writes no text about images"):
        Captioner.load(copy)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"train.phases.0.features": "live"}, "features: does not apply to the vlm family"),
        ({"model.rank": 0}, "nothing would learn"),
        ({"search.space": {"model.name": ["a/b", "c/d"]}}, "cannot be searched"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, cause):
    with pytest.raises(RaycapError, match=cause):
        load_config("vlm", settings)


def test_no_more_cpu_workers_start_than_can_hold_the_model():
    laptop = Capacity((Nodes(16, memory=7 * 10**9),), worker_memory=2 * 10**9)
    pool = laptop.pool(None, 100)
    assert (pool.size, pool.threads) == (3, 5)
    assert laptop.pool(None, 100, threaded=False).size == 16


@pytest.mark.skipif(bool(int8.int8_trouble()), reason="this CPU has no int8 kernels")
@pytest.mark.parametrize(("name", "applies"), [("idefics3", True), ("qwen", False)])
def test_an_int8_vision_tower_has_its_own_key_or_says_that_it_is_none(name, applies, capsys):
    int8._say_once.cache_clear()
    config = VLMConfig(family="vlm", name=str(saved(name)))
    plain, faster = (
        VLMEncoder.from_config(EncoderConfig(size=64, **settings), config)
        for settings in ({"int8": False}, {"int8": True})
    )
    assert ("without int8" in capsys.readouterr().err) != applies
    assert (faster.identity() != plain.identity()) == applies
    exact, found = (encoded(x)[..., :-4].ravel() for x in (plain, faster))
    assert (exact != found).any() == applies and np.corrcoef(exact, found)[0, 1] > 0.9
