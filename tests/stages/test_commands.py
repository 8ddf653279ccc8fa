"""The commands that need no trained model."""

import json
import os
import subprocess
import sys
import tracemalloc

import pillow_heif
import pytest
import typer
from PIL import Image

from raycap.cli import app
from raycap.config import DecodeConfig
from raycap.data import batching
from tests.datasets import TINY_RUN, as_flags, image_bytes, write_files, write_table, write_tar
from tests.permissions import closed
from tests.served import tiny_model


def test_help_and_parsing_load_neither_torch_nor_ray():
    for arguments in (["--help"], ["parse"]):
        command = [sys.executable, "-X", "importtime", "-m", "raycap", *arguments]
        done = subprocess.run(command, input="", capture_output=True, text=True, check=True)
        imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
        assert "raycap.cli" in imported and not {"torch", "ray", "numpy"} & imported


def test_no_command_loads_torch_or_ray_to_read_its_flags():
    code = (
        "import sys, typer, raycap.cli;"
        "commands = typer.main.get_command(raycap.cli.app).commands.values();"
        "print(all(command.help for command in commands), {'torch', 'ray'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "True set()\n"


def test_each_decoding_setting_is_a_flag_with_its_description(cli):
    for command in ("caption", "caption-shards"):
        shown = " ".join(cli(command, "--help")[1].split())
        assert all(f"--{name.replace('_', '-')} " in shown for name in DecodeConfig.model_fields)
        assert "Beam size for the skeleton." in shown and "](" not in shown


def test_the_list_of_commands_has_the_first_line_of_each_ones_help(cli):
    listed = " ".join(cli("--help")[1].split())
    for name, command in typer.main.get_command(app).commands.items():
        assert f" {name} {command.help.splitlines()[0]}" in listed


def test_the_commands_are_listed_in_groups(cli):
    blocks = (block.splitlines() for block in cli("--help")[1].split("\n\n"))
    groups = {title: [line.split()[0] for line in lines] for title, *lines in blocks}
    assert groups["Train:"][:2] == ["run", "recipes"] and "serve" in groups["Caption:"]


def test_a_mistyped_command_gets_a_suggestion(cli):
    status, _, message = cli("captoin")
    assert status == 2 and "'caption'" in message


def test_parse_answers_each_line_of_standard_input():
    command = [sys.executable, "-m", "raycap", "parse"]
    done = subprocess.run(
        command, input=b"A red car.\r\n\nthe dog", capture_output=True, check=True
    )
    assert list(map(json.loads, done.stdout.splitlines())) == [
        {"skeleton": ["car"], "attributes": [["a", "red"]]},
        {"skeleton": [], "attributes": []},
        {"skeleton": ["dog"], "attributes": [["the"]]},
    ]


@pytest.fixture
def results(tmp_path):
    write_table(tmp_path / "data", 5)
    rows = [{"image_id": f"{i}.png", "caption": f"a DOG, number {i}"} for i in range(4)]
    (tmp_path / "results.json").write_text(json.dumps(rows))
    return tmp_path / "results.json"


def test_score_works_without_java(results, cli, monkeypatch):
    monkeypatch.setenv("PATH", "")
    scores = json.loads(cli("score", results, results.parent / "data", "--json")[1])
    assert list(scores) == ["Bleu_1", "Bleu_2", "Bleu_3", "Bleu_4", "ROUGE_L", "CIDEr"]
    assert [scores["Bleu_4"], scores["ROUGE_L"], scores["CIDEr"]] == pytest.approx([1, 1, 5])
    status, _, message = cli("score", results, results.parent / "data", "--metrics", "meteor")
    assert status == 1 and "METEOR needs Java" in message


@pytest.mark.jars
def test_score_uses_ptb_tokens_with_java(results, cli):
    flags = ["--json", "--metrics", "cider,Bleu_4"]
    _, printed, messages = cli("score", results, results.parent / "data", *flags)
    assert "PTB" in messages and json.loads(printed) == pytest.approx({"Bleu_4": 1, "CIDEr": 5})


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"image_id": "9.png", "caption": "x"}], "such as 9.png, have no caption"),
        ([{"image_id": "1.png", "caption": "x"}] * 2, "two captions"),
        ([{"id": 1}], "no column clearly holds captions"),
        ({}, "holds no list of rows"),
    ],
)
def test_score_refuses_results_that_it_cannot_pair(results, cli, rows, message):
    results.write_text(json.dumps(rows))
    status, printed, messages = cli("score", results, results.parent / "data")
    assert (status, printed) == (1, "") and message in messages


def test_inspect_warns_of_captions_that_are_not_english(tmp_path, cli):
    german = "Ein kleiner Hund läuft mit einem Ball über die Wiese und der Mann schaut zu"
    assert not json.loads(cli("inspect", write_table(tmp_path, 20), "--json")[1])["warnings"]
    write_table(tmp_path, 20, captions=lambda _: [german])
    assert "English" in json.loads(cli("inspect", tmp_path, "--json")[1])["warnings"][0]


@pytest.mark.parametrize(
    ("flags", "status", "text"),
    [
        (["--dry-run"], 0, "JSON Lines, 5 images"),
        (["--dry-run", *as_flags(TINY_RUN)], 0, "of features, 4 x 48 an image"),
        (["--dry-run", "--set", "resources.workers=999"], 1, "workers are asked for"),
        (["--set", "tracking.mlflow=https://me:pw@host"], 1, "MLFLOW_TRACKING_PASSWORD"),
        (["--recipe", "demmo"], 1, "Did you mean 'demo'"),
        (["--set", "model.hiden=3"], 1, "Did you mean 'hidden'"),
        (["--set", "text.parser=stanza", "--set", "text.parser_model=none"], 1, "fetch stanza"),
        (["--name", "cache"], 1, "other than 'cache'"),
    ],
)
def test_dry_runs_and_mistakes_write_nothing(tmp_path, cli, flags, status, text):
    data = write_table(tmp_path / "data", 5)
    result = cli("run", data, "--storage", tmp_path / "runs", *flags)
    assert result[0] == status and text in result[1] + result[2]
    assert not (tmp_path / "runs").exists()


def test_a_folder_that_is_no_run_is_never_overwritten(tmp_path, cli):
    data = write_table(tmp_path / "data", 5)
    status, _, message = cli("run", data, "--storage", tmp_path, "--name", "data", "--overwrite")
    assert status == 1 and "is not a raycap run" in message


def test_caption_results_never_replace_another_kind_of_file(tmp_path, cli):
    photo = write_table(tmp_path, 2) / "images/0.png"
    before = photo.read_bytes()
    status, _, message = cli("caption", "model", "--out", *sorted(photo.parent.iterdir()))
    assert status == 1 and "is no results file" in message and photo.read_bytes() == before


def test_names_cannot_steer_the_terminal_and_keep_their_spaces(tmp_path, cli):
    model, out = tiny_model("sentence", tmp_path / "model"), tmp_path / "results.json"
    for name, content in [
        ("a/x  y.png", image_bytes()),
        ("b/x  y.png", image_bytes()),
        ("b/\x1b[2J.png", b""),
    ]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    _, printed, messages = cli("caption", model, tmp_path / "a", tmp_path / "b", "--out", out)
    paths = [f"{tmp_path}/{folder}/x  y.png" for folder in "ab"]
    assert [line.partition("\t")[0] for line in printed.splitlines()] == paths
    assert [row["image_id"] for row in json.loads(out.read_text())] == paths
    assert "[2J.png" in messages and "\x1b" not in messages + cli("inspect", "\x1b[2J")[2]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model("sentence", tmp_path_factory.mktemp("run") / "model")


def captioned(out):
    return [row["image_id"] for row in json.loads(out.read_text())]


def test_caption_reports_what_it_cannot_read_and_does_the_rest(tmp_path, cli, model):
    photos = write_files(tmp_path / "photos", {f"{n}.png": image_bytes() for n in "abcd"})
    os.truncate(photos / "c.png", 600 << 20)
    tars = [write_tar(tmp_path / f"tars/{n}.tar", [(f"{n}.png", image_bytes())]) for n in "xyz"]
    tars[0].write_bytes(tars[0].read_bytes()[:600])
    out = tmp_path / "results.json"
    with closed(photos / "b.png", tars[1]):
        status, _, messages = cli("caption", model, photos, tmp_path / "tars", "--out", out)
    assert status == 1 and captioned(out) == ["a.png", "d.png", "z.png"]
    for cause in ("b.png: cannot be read: Permission denied.", "c.png: the file is over 512 MiB"):
        assert cause in messages
    assert "x.tar: damaged shard" in messages and "y.tar: cannot be read" in messages


def test_caption_reads_heic_and_names_that_are_not_utf8(tmp_path, cli, model):
    name, out = os.fsdecode(b"caf\xe9.png"), tmp_path / "results.json"
    photos = write_files(tmp_path / "photos", {name: image_bytes()})
    pillow_heif.from_pillow(Image.new("RGB", (64, 64))).save(photos / "IMG_0001.HEIC")
    status, printed, _ = cli("caption", model, photos / name)
    assert status == 0 and printed.startswith(f"{photos}/caf?.png\t")
    assert cli("caption", model, photos, "--out", out)[0] == 0
    assert captioned(out) == ["IMG_0001.HEIC", name]


def test_caption_holds_few_large_files_at_once(tmp_path, cli, model, monkeypatch):
    monkeypatch.setattr(batching, "MAX_BATCH_BYTES", size := 1 << 20)
    write_files(tmp_path, {f"{n}.png": image_bytes().ljust(size) for n in range(32)})
    cli("caption", model, tmp_path / "0.png")  # So that no import is counted.
    tracemalloc.start()
    (_, printed, _), (_, peak) = cli("caption", model, tmp_path), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(printed.splitlines()) == 32 and peak < 16 * size
