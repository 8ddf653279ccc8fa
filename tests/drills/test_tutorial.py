"""The tutorial's commands, taken from its page and run in order, as its reader would run them.

A hub on loopback gives a tiny random model in place of the published ones, so the captions are
nonsense. Everything else is real.
"""

import csv
import json
import os
import re
import signal
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest

from raycap.machine import total_memory
from raycap.recipes import load_config
from tests.hub import files_of, hub_environment, mock_hub
from tests.manual import shell_blocks
from tests.models.vlm.tiny import saved

pytestmark = [
    pytest.mark.drill,
    pytest.mark.skipif(total_memory() < 9e9, reason="The default would train from scratch."),
]

PAGE = Path(__file__).parents[2] / "docs/tutorial.md"
PRETRAINED = [load_config(recipe).model.name for recipe in ("vlm", "vlm-500m")]
CORRECTION = "Two kites, drawn by hand."


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts a block of shell commands, in the test's folder."""
    (tools := tmp_path / "bin").mkdir()
    (tools / "java").symlink_to("/usr/bin/false")  # METEOR is optional, and slow to start.
    folders = [str(tools), str(Path(sys.executable).parent), os.environ["PATH"]]
    monkeypatch.setenv("PATH", os.pathsep.join(folders))
    monkeypatch.setenv("PYTHONPATH", str(PAGE.parents[1]))
    monkeypatch.chdir(tmp_path)
    with mock_hub(dict.fromkeys(PRETRAINED, files_of(saved("idefics3")))) as hub:
        options = {"env": hub_environment(hub, tmp_path / "hub"), "encoding": "utf-8"}
        options |= {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        yield lambda block: subprocess.Popen(["bash", "-ec", block], **options)


def finish(process):
    printed, log = process.communicate()
    assert process.returncode == 0, log
    return printed, log


def captions_in(printed):
    return dict(line.split("\t") for line in printed.rstrip("\n").split("\n"))


def page_of(start, command):
    """On a free port, as another program may have the tutorial's."""
    with start(f"exec {command.strip()} --port 0") as server:
        try:
            line = next(line for line in server.stderr if line.startswith("Serving at"))
            url = re.search(r"http://127\.0\.0\.1:\d+", line)[0]
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as answer:
                return answer.read().decode()
        finally:
            server.send_signal(signal.SIGINT)


def review(table):
    """Approve the least confident caption, correct the next and reject the third."""
    with table.open(encoding="utf-8-sig", newline="") as file:
        rows = sorted(csv.DictReader(file), key=lambda row: float(row["confidence"]))
    assert {"approved", "rejected"} <= rows[0].keys()
    rows[0]["approved"], rows[1]["caption"], rows[2]["rejected"] = "yes", CORRECTION, "yes"
    with table.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return [table.parent / row["image"] for row in rows]


def test_the_tutorial_leads_from_photos_to_reviewed_captions(start):
    scenes, inspect, train, caption, dial, serve, table, deliver, retrain = shell_blocks(PAGE)

    finish(start(scenes))
    photos = {file: file.read_bytes() for file in Path("new").iterdir()}
    printed, _ = finish(start(inspect))
    for line in ("images:   40 (32 train, 4 val, 4 test)", "captions: 200", "problems: 0"):
        assert line in printed

    printed, log = finish(start(train))
    assert re.search(r"^model: .* raycap chose `vlm.*should take about", log, re.MULTILINE)
    assert "The test set is too small to tell how good the model is." in printed
    assert "a caption that ignores the image" in " ".join(printed.split())
    assert Path("runs/default/report.html").is_file()

    usual, detailed = (captions_in(finish(start(block))[0]) for block in (caption, dial))
    assert usual.keys() == detailed.keys() == set(map(str, photos))
    assert usual != detailed
    assert set(Path("new").iterdir()) == photos.keys()

    in_a_browser = PAGE.read_text().partition("### In a browser")[2].partition("###")[0]
    labels, page = re.findall(r"\*(.+?)\*", in_a_browser), page_of(start, serve)
    assert labels and [label for label in labels if f">{label}<" not in page] == []

    finish(start(table))
    approved, corrected, rejected, *unreviewed = review(Path("new/reviewed.csv"))
    finish(start(deliver))
    delivered = {file.with_suffix(".png") for file in Path("new").glob("*.xmp")}
    assert delivered == photos.keys() - {rejected}
    assert f">{CORRECTION}<" in corrected.with_suffix(".xmp").read_text()
    assert Path("new/.raycap").is_dir()
    assert {file: file.read_bytes() for file in photos} == photos

    printed, _ = finish(start("raycap inspect new/reviewed.csv --list"))
    splits = {row["key"]: row["split"] for row in map(json.loads, printed.splitlines())}
    assert splits.keys() == {file.name for file in (approved, corrected, *unreviewed)}
    assert {name for name in splits if splits[name] == "draft"} == {x.name for x in unreviewed}
    printed, log = finish(start(retrain))
    assert "For 39 training images" in log
    assert "The model is in" in printed and Path("runs/second/model").is_dir()


def test_a_reader_without_captions_starts_with_the_pretrained_model(start):
    assert f"`{PRETRAINED[0]}`" in PAGE.read_text()
    scenes, *_, table, deliver, _ = shell_blocks(PAGE)
    finish(start(scenes + table.replace("runs/default", PRETRAINED[0]) + deliver))
    assert len(list(Path("new").glob("*.xmp"))) == 8
