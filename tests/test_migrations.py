"""Files of version 1 read as they were meant, and keys follow values rather than defaults."""

import copy
import json

import pytest
import yaml
from pydantic import create_model

from raycap.config import Config, DecodeConfig, EncoderConfig
from raycap.errors import RaycapError
from raycap.migrations import WHEN_ABSENT, format_version, migrate, read_stored, write_stored
from raycap.recipes import load_config
from raycap.storage import Location
from tests.stored_runs import V1, assert_holds

STORED = V1.parent
MIGRATED = ("config.yaml", "run.json", "model.json", "decoding.json", "encoder.json")
MIGRATED += ("vocabularies.json", "state.json", "confidence.json")


@pytest.mark.parametrize("name", MIGRATED)
def test_a_migration_is_pure_and_its_result_is_of_the_newest_version(name):
    files = list(STORED.rglob(name))
    assert files
    for file in files:
        stored = (json.loads if name.endswith(".json") else yaml.safe_load)(file.read_text())
        untouched = copy.deepcopy(stored)
        migrated = migrate(name, stored, file)
        assert stored == untouched and "format_version" not in migrated
        assert migrate(name, migrated | {"format_version": format_version(name)}, file) == migrated


@pytest.mark.parametrize(
    "file", sorted(STORED.rglob("config.yaml")), ids=lambda file: str(file.relative_to(STORED))
)
def test_a_stored_config_keeps_every_value_but_the_removed_switches(file):
    stored = yaml.safe_load(file.read_text())
    del stored["format_version"]
    for section, name in [
        ("data", "heic"),
        ("encoder", "vision_only"),
        ("encoder", "as_published"),
    ]:
        stored[section].pop(name, None)
    assert_holds(load_config(str(file)).model_dump(mode="json"), stored)


def test_a_setting_that_a_stored_config_lacks_is_off_whatever_its_default():
    config = load_config(str(V1 / "project/storage/finished/config.yaml"))
    for name, section in config:
        if name in ("data", "text", "encoder"):
            assert WHEN_ABSENT[name].items() <= dict(section).items()
    assert not (config.model.attribute_context or config.decode.repeat_penalty)
    assert Config().model.attribute_context and Config().decode.repeat_penalty


def test_a_key_has_a_setting_that_is_in_use_even_at_its_default():
    assert EncoderConfig().for_key()["int8"] is True
    assert "int8" not in EncoderConfig(int8=False).for_key()
    assert DecodeConfig().for_key()["no_repeat"] == 3


@pytest.mark.parametrize("int8", [False, True])
def test_another_default_changes_no_key(int8):
    later = create_model("Later", __base__=EncoderConfig, int8=(bool, False), bf16=(bool, True))
    values = EncoderConfig(int8=int8).model_dump()
    assert later(**values).for_key() == EncoderConfig(**values).for_key()


def test_a_file_is_written_in_the_newest_version_and_a_later_one_is_refused(tmp_path):
    file = Location.of(tmp_path / "run.json")
    write_stored(file, {"data": "photos"})
    assert file.read_json() == {"format_version": 2, "data": "photos"}
    assert read_stored(file) == {"data": "photos"}
    for content, message in [({"format_version": 3}, "Upgrade raycap"), ([], "did not write it")]:
        file.write_json(content)
        with pytest.raises(RaycapError, match=rf"run\.json: .*{message}"):
            read_stored(file)
