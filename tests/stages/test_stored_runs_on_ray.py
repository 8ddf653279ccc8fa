"""Runs that release 0.1.0 wrote go on to the results that it got from them."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

import raycap
from tests.stored_runs import (
    PROJECT,
    V1,
    assert_holds,
    enter_project,
    n_best,
    read,
    same_command,
    stamps,
)

pytestmark = pytest.mark.usefixtures("shared_ray")
MARK = 123.0


def assert_same_weights(file, stored):
    found, expected = load_file(file), load_file(stored)
    assert found.keys() == expected.keys()
    for name, weights in expected.items():
        # A softmax ignores its keys' bias. That gradient is rounding noise, which Adam magnifies.
        tolerance = 0.05 if name.endswith(".bias") else 1e-3
        np.testing.assert_allclose(found[name], weights, atol=tolerance, err_msg=name)


@pytest.mark.parametrize(
    ("name", "phase", "ending"),
    [
        ("stopped-joint", "joint", "finished"),
        ("stopped-frozen", "attributes", "finished"),
        ("stopped-transformer", "joint", "transformer"),
    ],
)
def test_a_stopped_run_resumes_to_the_same_end(tmp_path, monkeypatch, cli, name, phase, ending):
    run, ended = enter_project(tmp_path, monkeypatch, name), PROJECT / "storage" / ending
    # Starting over would reach the same weights, but would lose this mark.
    state = read(file := run / "checkpoints" / phase / "state.json")
    assert state["position"]["step"] == 4
    state["position"]["history"][0]["learning_rate"] = MARK
    file.write_text(json.dumps(state))
    cache = stamps(run.parent / "cache")

    status, _, messages = cli("train", *same_command(run))

    assert status == 0, messages
    assert stamps(run.parent / "cache") == cache
    for folder in (ended / "checkpoints").iterdir():
        expected, mine = read(folder / "state.json")["position"], run / "checkpoints" / folder.name
        if folder.name == phase:
            expected["history"][0]["learning_rate"] = MARK
        if raycap.__version__ != "0.1.0":  # A phase's key includes the version.
            del expected["key"]
        assert_holds(read(mine / "state.json")["position"], expected, folder.name)
        [best] = folder.glob("best-*")
        assert_same_weights(mine / best.name, best)
    assert_same_weights(run / "model/decoder.safetensors", ended / "model/decoder.safetensors")
    # The stored run went on to tune its decoding.
    (run / "model/decoding.json").write_bytes((ended / "model/decoding.json").read_bytes())
    assert_holds(n_best(run), read(V1 / "n-best.json")[ending])


def test_tuning_and_scoring_again_give_the_same_results_and_keys(tmp_path, monkeypatch, cli):
    run, stored = enter_project(tmp_path, monkeypatch, "finished"), PROJECT / "storage/finished"
    tuned, scored = "tune/results.json", "scores.json"
    outputs = [tuned, scored, "scores-by-image.json", "captions-test.json"]
    for name in outputs:
        (run / name).unlink()
    cli("prepare", *same_command(run))  # Records where the shards lie now, for the report.
    for command in ("tune", "evaluate"):
        status, _, messages = cli(command, run)
        assert status == 0, messages
    for name in [*outputs, "model/decoding.json"]:
        expected = read(stored / name)
        if name == "model/decoding.json":
            expected["format_version"] = 3
        if name == scored:
            del expected["versions"], expected["missing"]
        assert_holds(read(run / name), expected, name)
