"""The two sides of each row must compute the same thing. Nothing here asserts a time."""

import json
import subprocess
import sys
from statistics import fmean

import pytest
import torch

from benchmarks import gpu_check
from benchmarks.speed import beam_search, large_step, refinement, train_step, workload
from benchmarks.speed.__main__ import main
from benchmarks.speed.textbook import Textbook
from benchmarks.speed.timing import Options

QUICK = Options(torch.device("cpu"), quick=True)


@pytest.fixture
def small(monkeypatch):
    for name, value in {"WORDS": 1500, "SHAPE": (4, 24), "SIZE": 32}.items():
        monkeypatch.setattr(workload, name, value)
    monkeypatch.setattr(large_step, "WORDS", 50)
    monkeypatch.setattr(large_step, "SIZES", {"embedding": 8, "hidden": 16, "attribute_hidden": 8})


def results_of_both_sides(row, monkeypatch):
    monkeypatch.setattr(row, "compare_models", lambda _, __, ours, theirs, *___: (ours(), theirs()))
    return row.measure(QUICK)


def test_both_sides_train_alike_without_dropout(small):
    decoder, lstm = workload.new_decoder(QUICK.device)
    batch, textbook = workload.new_batch(3), Textbook(lstm.eval())
    steps = train_step.our_step(decoder, batch), train_step.textbook_step(textbook, batch)
    ours, theirs = ([step() for _ in range(4)] for step in steps)
    assert ours == pytest.approx(theirs, rel=1e-5)
    assert ours[-1] < ours[0] - 0.01


def test_larges_step_trains_as_the_padded_one(small):
    model = large_step.new_model(QUICK.device, dropout=0.0)
    batch, padded = large_step.new_batch(model, 5), large_step.PaddedDecoder(model)
    steps = large_step.our_step(model, batch), large_step.padded_step(padded, batch)
    ours, theirs = ([step() for _ in range(4)] for step in steps)
    assert ours == pytest.approx(theirs, rel=1e-5)
    assert ours[-1] < ours[0] - 0.001


def test_the_gpu_check_runs_its_parts_and_goes_on_after_a_failure(small, monkeypatch, capsys):
    tower = {"hidden_size": 12, "intermediate_size": 8, "num_hidden_layers": 1, "patch_size": 56}
    monkeypatch.setattr(gpu_check, "VISION_TOWER", tower)
    monkeypatch.setattr(gpu_check.Check, "waits", lambda _: 1 / 0)
    assert gpu_check.main(["--device", "cpu", "--seconds", "0", "--batch", "4"]) == 1
    printed = capsys.readouterr().out
    assert printed.count("FAILED") == printed.count("skipped") == 1
    assert printed.count("images/s") == 4


def test_the_gpu_check_needs_no_ray(pytestconfig):
    code = "import sys; sys.modules['ray'] = None; import benchmarks.gpu_check"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=pytestconfig.rootpath)


def test_both_searches_find_the_same_captions_of_realistic_length(monkeypatch):
    monkeypatch.setattr(beam_search, "new_batch", lambda _: workload.new_batch(6))
    ours, theirs = results_of_both_sides(beam_search, monkeypatch)
    assert ours == theirs
    assert 8 < fmean(map(len, ours)) < 13


def test_both_forms_of_eq_6_give_the_same_maps(small, monkeypatch):
    ours, theirs = results_of_both_sides(refinement, monkeypatch)
    torch.testing.assert_close(ours, theirs)
    assert ours.std() > 0.01


def test_the_rows_asked_for_are_printed_and_written(small, tmp_path, capsys):
    out = tmp_path / "runs" / "bench.json"
    main(["refinement", "rescore", "--quick", "--out", str(out)])
    assert list(json.loads(out.read_text())) == ["refinement", "rescore"]
    assert "| `rescore` | images/s |" in capsys.readouterr().out


def test_an_unknown_row_is_refused(capsys):
    with pytest.raises(SystemExit):
        main(["beam"])
    assert "there is no row beam" in capsys.readouterr().err


def test_the_model_rows_need_none_of_the_data_libraries(pytestconfig):
    code = (
        "import sys; from benchmarks.speed import __main__, beam_search, refinement, train_step;"
        "print({'ray', 'PIL', 'boto3', 'pycocoevalcap'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", code]
    assert subprocess.check_output(command, text=True, cwd=pytestconfig.rootpath) == "set()\n"
