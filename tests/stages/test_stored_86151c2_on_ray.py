"""Runs that the release at commit 86151c2 stopped go on to the weights that it got from them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.stored_runs import assert_holds, read, stamps
from tests.test_stored_86151c2 import STORED, same_command

pytestmark = pytest.mark.usefixtures("shared_ray")
MARK = 123.0


@pytest.mark.parametrize(
    ("name", "phase", "weights"), [("skeleton", "joint", "decoder"), ("vlm", "lora", "adapter")]
)
def test_a_stopped_run_resumes_to_the_same_weights(
    tmp_path, monkeypatch, cli, name, phase, weights
):
    project = shutil.copytree(STORED, tmp_path / "project")
    monkeypatch.chdir(project)
    run, finished = project / "storage" / name, STORED / "storage" / name
    shutil.rmtree(run)
    shutil.move(project / "stopped" / name, run)
    # Starting over would reach the same weights, but would lose this mark.
    state_file = Path("checkpoints", phase, "state.json")
    state = read(run / state_file)
    assert state["position"]["step"] == 3
    state["position"]["history"][0]["learning_rate"] = MARK
    (run / state_file).write_text(json.dumps(state))
    cache = stamps(project / "storage/cache")

    status, _, messages = cli("train", *same_command(name))

    assert status == 0, messages
    assert stamps(project / "storage/cache") == cache
    expected = read(finished / state_file)["position"]["history"]
    expected[0]["learning_rate"] = MARK
    assert_holds(read(run / state_file)["position"]["history"], expected)
    found, stored = (load_file(x / f"model/{weights}.safetensors") for x in (run, finished))
    assert found.keys() == stored.keys()
    for key in stored:
        # A softmax ignores its keys' bias. That gradient is rounding noise, which Adam magnifies.
        tolerance = 0.05 if key.endswith(".bias") else 2e-3
        np.testing.assert_allclose(found[key], stored[key], atol=tolerance, err_msg=key)
