"""Runs that the release at commit c31791f stopped go on to the models that it got from them."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.stored_runs import read, stamps
from tests.test_stored_c31791f import STORED


@pytest.mark.parametrize("name", ["default", "best"])
def test_it_resumes_to_the_same_weights_and_style(shared_ray, tmp_path, monkeypatch, cli, name):
    monkeypatch.chdir(project := shutil.copytree(STORED, tmp_path / "project"))
    run, finished = project / "storage" / name, STORED / "storage" / name
    shutil.rmtree(run)
    shutil.move(project / "stopped" / name, run)
    cache = stamps(project / "storage/cache")

    status, _, messages = cli("train", "shards", "--storage", "storage", "--recipe", name)

    assert status == 0 and "resuming epoch" in messages, messages
    assert stamps(project / "storage/cache") == cache
    styles = [read(x / "model/vocabularies.json")["style"] for x in (run, finished)]
    assert styles[0] == styles[1]
    # The first phase only, as the second of `best` draws random samples.
    found, stored = (
        load_file(next(x.glob("checkpoints/joint/best-epoch-*"))) for x in (run, finished)
    )
    assert found.keys() == stored.keys()
    for key in stored:
        # A softmax ignores its keys' bias. That gradient is rounding noise, which Adam magnifies.
        tolerance = 0.05 if key.endswith(".bias") else 2e-3
        np.testing.assert_allclose(found[key], stored[key], atol=tolerance, err_msg=key)
