import json

import pytest

from raycap.config import DecodeConfig
from raycap.errors import RaycapError
from raycap.models.folder import ModelFolder
from raycap.models.skeleton_key.model import SkeletonKeyModel
from raycap.storage import Location
from tests.datasets import prepared_index, small_config


@pytest.fixture
def saved(tmp_path):
    index, config = prepared_index(tmp_path / "cache"), small_config()
    original = SkeletonKeyModel.from_data(config.model, config.text, index).eval()
    original.decoder.post_word = True
    folder = ModelFolder(Location.of(tmp_path / "model"))
    folder.save(original, index.encoder, DecodeConfig(skeleton_gamma=0.7))
    return folder, original, index.blocks("test")[0].read().features


def test_a_loaded_model_decodes_as_the_saved_one(saved, tmp_path):
    _, original, features = saved
    folder = ModelFolder.find(Location.of(tmp_path))
    assert folder.decoding().skeleton_gamma == 0.7
    both = (
        model.generate_best(features, folder.decoding())
        for model in (original, folder.load_model())
    )
    before, after = ([(found.parts, found.score) for found in captions] for captions in both)
    assert before == after


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("model.json", {"format_version": 99}, "model.json: has format version 99.*Upgrade"),
        ("vocabularies.json", {"words": {"skeleton": ["dog"]}}, "do not belong together"),
        ("model.json", {"family": "os:system"}, "model.json: model: no family 'os:system'"),
        ("decoding.json", {"skeleton_beam": 0}, "decoding.json: skeleton_beam"),
    ],
)
def test_altered_files_are_named(saved, tmp_path, name, change, message):
    file = tmp_path / "model" / name
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(RaycapError, match=message):
        saved[0].load_model(), saved[0].decoding()


def test_cut_weights_are_named(saved, tmp_path):
    file = tmp_path / "model" / "decoder.safetensors"
    file.write_bytes(file.read_bytes()[:-10])
    with pytest.raises(RaycapError, match=r"decoder\.safetensors: damaged"):
        saved[0].load_model()
