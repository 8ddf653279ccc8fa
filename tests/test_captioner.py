import io
import json
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from PIL import Image
from typer.testing import CliRunner

import raycap
from raycap import Captioner, RaycapError
from raycap.captioner import CaptionJob, each_image, load_engine, to_pixels
from raycap.cli import app
from raycap.config import EncoderConfig
from raycap.data.images import pixels
from raycap.models.hub import is_on_hub
from raycap.models.out_of_memory import DeviceOutOfMemory
from tests.hub import files_of, hub_environment, mock_hub
from tests.models.vlm.tiny import saved
from tests.served import noise, png, tiny_model

RGB, GREY, RGBA = noise(0), noise(1, (40, 56)), noise(2, (40, 56, 4))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model("paragraph", tmp_path_factory.mktemp("run") / "model")


@pytest.fixture(scope="module")
def captioner(model):
    return Captioner.load(model, device="cpu")


def pixels_of(images):
    transforms = [partial(pixels, config=EncoderConfig(size=32))]
    return np.concatenate([to_pixels(image, transforms) for image in each_image(images)])


@pytest.mark.parametrize("array", [RGB, GREY, RGBA], ids=["rgb", "grey", "rgba"])
def test_every_form_of_an_image_gives_the_pixels_of_its_file(array, tmp_path):
    (file := tmp_path / "image.png").write_bytes(png(array))
    last = np.atleast_3d(array)
    first = torch.tensor(last).permute(2, 0, 1)
    forms = [file, str(file), bytearray(png(array)), Image.fromarray(array), array, last]
    forms += [io.BytesIO(png(array))]
    forms += [array / 255, first, first.numpy(), (first / 255).requires_grad_(), first[None]]
    for form in forms:
        assert np.array_equal(pixels_of(form), pixels_of(png(array))), type(form)


def test_masks_mirrored_views_and_bfloat16_are_read():
    mask = GREY > 127
    expected = pixels_of(mask.astype(np.uint8) * 255)
    assert np.array_equal(pixels_of(mask), expected)
    assert np.array_equal(pixels_of(torch.tensor(mask).bfloat16()), expected)
    assert np.array_equal(pixels_of(RGB[:, :, ::-1]), pixels_of(RGB[:, :, ::-1].copy()))


def test_a_batch_gives_each_image_its_own_caption(captioner):
    batch = np.stack([noise(seed) // (seed % 7 + 1) for seed in range(35)])
    alone = [captioner.caption(png(image))[0] for image in batch]
    assert len({found.caption for found in alone}) > 1
    assert captioner.caption(batch) == alone
    assert captioner.caption(torch.tensor(batch).permute(0, 3, 1, 2) / 255) == alone
    assert captioner.caption(iter([batch[0], png(batch[1])])) == alone[:2]
    assert captioner.caption(batch[:0]) == []


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        (RGB.astype(float), "from 0 to 255. Divide by 255"),
        (RGB / 128 - 1, "from -1 to .* undo any normalising"),
        (np.full((8, 8), np.nan), "floats must be from 0 to 1"),
        (RGB.astype(np.int64), "int64 has no known value for white"),
        (noise(0, (3, 20, 3)), "channels first or last"),
        (noise(0, (8, 20, 20)), r"shape \(8, 20, 20\) is no image"),
        (noise(0, (0, 20, 3)), "is no image"),
        (RGB[None], "A batch .* is not put in a list"),
        (None, "a NoneType is no path, bytes, PIL image or array"),
        (b"junk", "not an image"),
    ],
)
def test_what_is_no_image_or_is_ambiguous_is_named(captioner, image, cause):
    with pytest.raises(RaycapError, match=rf"^images\[1\]: .*{cause}"):
        captioner.caption([RGB, image])


def test_a_file_that_is_no_image_is_named_by_its_path(captioner, tmp_path):
    (tmp_path / "a.png").write_bytes(b"junk")
    with pytest.raises(RaycapError, match=r"a\.png: not an image"):
        captioner.caption([RGB, tmp_path / "a.png"])


def test_a_batch_of_jobs_equals_each_done_alone_and_a_failure_stays_with_its_job(model):
    engine = load_engine([model], "cpu")

    def jobs():
        return [
            engine.decode(noise(n), engine.settings(skeleton_words=1 + n % 3)) for n in range(7)
        ]

    alone, together = jobs(), jobs()
    for job in alone:
        engine.run([job])
    undecodable, unencodable = engine.decode(b"junk", engine.tuned), jobs()[0]
    unencodable.pixels = dict.fromkeys(unencodable.pixels, np.zeros(3, np.uint8))
    nans = np.full(engine.model.shape, np.nan, np.float16)
    failing = [undecodable, unencodable, CaptionJob(together[0].settings, features=[nans])]
    engine.run(failing + together)
    assert all(job.error and not job.captions for job in failing)
    assert [job.best()["caption"] for job in together] == [job.best()["caption"] for job in alone]


def test_a_batch_that_fails_only_together_is_done_singly_with_a_warning(model, monkeypatch, capsys):
    captioner = Captioner.load(model, device="cpu")
    expected, generate = captioner.caption([RGB, GREY]), captioner._engine.model.generate

    def one_at_most(features, *arguments):
        if len(features) > 1:
            raise torch.OutOfMemoryError("out of memory")
        return generate(features, *arguments)

    monkeypatch.setattr(captioner._engine.model, "generate", one_at_most)
    assert captioner.caption([RGB, GREY]) == expected
    assert not capsys.readouterr().err


@pytest.mark.parametrize("wrap", [dict, pa.table, pd.DataFrame])
def test_a_batch_keeps_the_captions_that_it_came_with(model, wrap):
    rows = {"image": [png(RGB)], "caption": ["a person's"], "original_caption": ["an older one"]}
    found = raycap.BatchCaptioner(model)(wrap(rows))
    columns = {x: np.asarray(found[x]).tolist() for x in ("caption", "original_caption")}
    assert columns["caption"] == [Captioner.load(model).caption(RGB)[0].caption]
    assert columns["original_caption"] == ["an older one"]
    assert np.asarray(found["original_original_caption"]).tolist() == ["a person's"]


@pytest.mark.parametrize(
    ("fault", "kind"), [(TypeError, TypeError), (torch.OutOfMemoryError, DeviceOutOfMemory)]
)
def test_no_caller_takes_a_fault_of_the_model_for_a_bad_image(
    model, tmp_path, monkeypatch, fault, kind
):
    def fail(*_):
        raise fault("no fault of the image")

    monkeypatch.setattr(type(load_engine([model], "cpu").model), "generate", fail)
    (file := tmp_path / "a.png").write_bytes(png(RGB))
    with pytest.raises(kind):
        Captioner.load(model).caption([RGB, GREY])
    with pytest.raises(kind):
        raycap.BatchCaptioner(model)({"image": [png(RGB), png(GREY)]})
    assert isinstance(CliRunner().invoke(app, ["caption", str(model), str(file)]).exception, kind)


def test_only_what_cannot_be_a_local_path_is_asked_of_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("here").mkdir()
    local = ["here/typo", "runs/demo", "./a/b", "../b", "/a/b", "~/b", "a/b/c", "a", "s3://a/b"]
    assert [name for name in [*local, Path("a/b"), "hf://a/b/folder"] if is_on_hub(name)] == []
    assert all(map(is_on_hub, ["a/b", "a-1/b.c@refs/pr/1", "hf://here/b"]))
    with pytest.raises(RaycapError, match="here/typo: holds no trained model"):
        Captioner.load("here/typo")


@pytest.fixture
def hub(model):
    files, base = files_of(model), files_of(saved("idefics3"))
    run = {f"model/{path}": content for path, content in files.items()}
    repositories = {
        "team/model": files,
        "team/run": run | {"checkpoints/joint/best.safetensors": b"large"},
        "team/other": {"notes.txt": b""},
        "local/model": files,
        "team/vlm": base | {"pytorch_model.bin": b"a pickle", "modeling.py": b"code"},
        "team/gated": base,
    }
    with mock_hub(repositories) as server:
        yield server


LOAD_EACH = """
import json, sys, huggingface_hub, raycap
def outcome(name):
    try:
        return raycap.Captioner.load(name).caption("image.png")[0].caption
    except raycap.RaycapError as error:
        return str(error)
online = {name: outcome(name) for name in sys.argv[1:]}
huggingface_hub.constants.HF_HUB_OFFLINE = True
print(json.dumps([online, {name: outcome(name) for name in ("team/model", "team/new")}]))
"""


def test_models_load_from_the_hub_and_then_from_its_cache(hub, captioner, tmp_path):
    (tmp_path / "image.png").write_bytes(png(RGB))
    shadow = Captioner.load(tiny_model("plain", tmp_path / "local" / "model"))
    ours, local = (one.caption(RGB)[0].caption for one in (captioner, shadow))
    assert ours != local
    expected = {
        "team/model": ours,
        "team/run@v1": ours,
        "local/model": local,
        "hf://local/model": ours,
        "team/other": "team/other: this Hugging Face repository holds no raycap model",
        "team/typo": f"no such folder in {tmp_path}, and the Hugging Face hub has no such repo",
        "team/vlm": Captioner.load(saved("idefics3")).caption(RGB)[0].caption,
        "team/gated": "team/gated: is gated. Accept its terms",
        "team/model@v9": "has no revision v9",
    }
    environment = hub_environment(hub, tmp_path / "cache")
    command = [sys.executable, "-c", LOAD_EACH, *expected]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    online, offline = json.loads(done.stdout)
    for name, outcome in expected.items():
        assert outcome in online[name]
    assert offline["team/model"] == ours and "hub cannot be reached" in offline["team/new"]
    assert not [path for path in hub.asked if re.search(r"checkpoints|\.bin|\.py", path)]


def test_a_pil_image_of_a_cut_file_is_named(captioner):
    with pytest.raises(RaycapError, match=r"images\[0\]: the image cannot be decoded"):
        captioner.caption(Image.open(io.BytesIO(png(RGB)[:500])))


def test_the_command_lists_the_n_best_as_python_does(model, captioner, tmp_path):
    (file := tmp_path / "a.png").write_bytes(png(RGB))
    (found,) = captioner.n_best(file, 3)
    command = ["caption", str(model), str(file), "--n-best", "3"]
    line = json.loads(CliRunner().invoke(app, [*command, "--json"]).stdout)
    assert line["n_best"] == list(map(vars, found)) and len(found) == 3
    assert line["caption"] == found[0].caption
    lines = [f"{file}\t{one.caption}\t{one.score:.3f}" for one in found]
    assert CliRunner().invoke(app, command).stdout.splitlines() == lines
    with pytest.raises(RaycapError, match="from 1 to 100"):
        captioner.n_best(file, 0)


def test_a_seed_repeats_the_samples(model, tmp_path):
    (file := tmp_path / "a.png").write_bytes(png(RGB))
    command = ["caption", str(model), str(file), "--top-p", "0.95", "--n-best", "4", "--seed"]
    first, again, other = (CliRunner().invoke(app, [*command, seed]).stdout for seed in "112")
    assert first == again != other
    drawn = CliRunner().invoke(app, [*command, "1", "--attention", str(tmp_path / "maps")])
    assert "--attention draws one model's best caption" in str(drawn.exception)


def test_an_ensemble_encodes_once_for_each_different_encoder(model, captioner, tmp_path):
    other = tiny_model("paragraph", tmp_path / "other")
    twins, (alone,) = Captioner.load(model, other), captioner.n_best(RGB, 1)[0]
    assert len(set(twins._engine.encoders)) == 1
    assert twins.n_best(RGB, 1)[0][0].score == pytest.approx(alone.score, abs=1e-5)

    description = json.loads((file := other / "encoder" / "encoder.json").read_text())
    description["config"]["size"] = 64
    file.write_text(json.dumps(description))
    assert Captioner.load(model, other).n_best(io.BytesIO(png(RGB)), 1)[0][0].score != alone.score
    with pytest.raises(RaycapError, match=r"plain: cannot join .* vocabulary"):
        Captioner.load(model, tiny_model("plain", tmp_path / "plain"))
