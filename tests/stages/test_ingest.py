import json
import os
from types import SimpleNamespace

import pytest
import webdataset

from raycap.config import DataConfig
from raycap.data.readers import open_source
from raycap.data.shards.shard_set import find_shards
from raycap.errors import RaycapError
from raycap.recipes import load_config
from raycap.runs import RunFolder
from raycap.stages.dry_run import describe_run
from raycap.stages.prepare import ingest as stage
from raycap.stages.prepare import ingest_dataset
from raycap.stages.prepare.shard_store import ShardStore
from raycap.stages.prepare.sources import ensure_shards
from raycap.storage import Location, fingerprint
from tests.datasets import TINY_RUN, write_files, write_table

PIXEL = b"P1 1 1 0"


@pytest.fixture
def data(tmp_path):
    return write_table(tmp_path / "data", 30, theme=lambda i: i % 3)


def ingest(data, out, overwrite=False, **config):
    return stage.ingest(str(data), Location.of(out), DataConfig(shard_size=8, **config), overwrite)


def test_the_webdataset_library_reads_back_every_image_and_caption(data, tmp_path):
    urls = [str(shard.location) for shard in ingest(data, tmp_path / "out").shards]
    samples = list(webdataset.WebDataset(urls, shardshuffle=False))
    assert len(samples) == 30
    for sample in samples:
        meta = json.loads(sample["json"])
        number = int(meta["file_name"][7:-4])
        assert sample["png"] == (data / meta["file_name"]).read_bytes()
        assert meta["captions"] == [f"A dog number {number}.", "a red boat"]
        assert (sample["txt"].decode(), meta["theme"]) == (meta["captions"][0], number % 3)
        assert f"/{meta['split']}/" in sample["__url__"]


def test_inspect_sees_the_same_before_and_after(data, tmp_path, cli):
    (data / "images/3.png").write_text("junk")
    (data / "images/4.png").unlink()
    assert cli("ingest", data, "--out", tmp_path / "out")[0] == 0
    before, after = (json.loads(cli("inspect", d, "--json")[1]) for d in (data, tmp_path / "out"))
    assert before | {"format": ""} == after | {"format": ""}
    assert (after["images"], after["captions"]) == (28, 56)
    assert after["splits"] == {"train": 22, "val": 3, "test": 3}
    assert sorted(problem["where"][-8:] for problem in after["problems"]) == [
        ".jsonl:4",
        ".jsonl:5",
    ]
    listed = [sorted(cli("inspect", d, "--list")[1].splitlines()) for d in (data, tmp_path / "out")]
    assert listed[0] == listed[1] and list(json.loads(listed[0][0])) == ["key", "split", "captions"]


def test_touched_files_give_the_same_shards(data, tmp_path):
    first = ingest(data, tmp_path / "a")
    os.utime(data / "images/0.png", (1, 1))
    second = ingest(data, tmp_path / "b")
    assert [s.identity() for s in first.shards] == [s.identity() for s in second.shards]


@pytest.mark.parametrize("harm", ["cut", "flip", "delete"])
def test_inspect_names_a_damaged_shard_and_fails(data, tmp_path, cli, harm):
    ingest(data, tmp_path / "out")
    tar = tmp_path / "out/val/000000.tar"
    content = tar.read_bytes()
    tar.write_bytes(content[:-512] if harm == "cut" else content.replace(b"red boat", b"red goat"))
    if harm == "delete":
        tar.unlink()
    status, printed, messages = cli("inspect", tmp_path / "out", "--json")
    assert status == 1 and f"{tar}: damaged shard" in messages
    assert [problem["where"] for problem in json.loads(printed)["problems"]] == [str(tar)]


def test_it_keeps_off_other_files_and_other_shards(data, tmp_path):
    with pytest.raises(RaycapError, match="is not empty"):
        ingest(data, data / "images", overwrite=True)
    assert ingest(data, tmp_path / "out") == ingest(data, tmp_path / "out")
    with pytest.raises(RaycapError, match="--overwrite"):
        ingest(data, tmp_path / "out", val=20)
    written = ingest(data, tmp_path / "out", overwrite=True, val=20)
    assert {str(tar) for tar in tmp_path.rglob("*.tar")} == {s.location.uri for s in written.shards}


def test_an_interrupted_ingest_is_no_dataset_and_can_be_repeated(data, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(stage.shard_set, "write_manifest", lambda *_, **__: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            ingest(data, tmp_path / "out")
    with pytest.raises(RaycapError, match="did not finish"):
        find_shards(str(tmp_path / "out"))
    assert ingest(data, tmp_path / "out") == find_shards(str(tmp_path / "out"))


def test_cached_shards_are_rewritten_when_lost_and_when_a_bad_row_is_added(data, tmp_path):
    def cached():
        source = open_source(str(data), DataConfig())
        return ensure_shards(source, ShardStore(Location.of(tmp_path / "cache")), DataConfig())

    first = cached()
    first.shards[0].location.remove()
    assert cached() == first and first.shards[0].location.exists()
    with (data / "captions.jsonl").open("a") as file:
        file.write("{broken")
    assert [problem.where[-3:] for problem in cached().problems] == [":31"]


def test_too_many_rejects_stop_it_until_they_are_allowed(data, tmp_path, cli):
    for number in range(6):
        (data / f"images/{number}.png").write_text("junk")
    out = tmp_path / "out"
    status, _, messages = cli("ingest", data, "--out", out)
    assert status == 1 and "12 of 60 captions" in messages and f"{out}/problems.json" in messages
    assert len(json.loads((out / "problems.json").read_text())) == 6 and not list(
        out.rglob("*.tar")
    )
    assert "A run would stop" in cli("inspect", data)[1]
    status, _, messages = cli("ingest", data, "--out", out, "--set", "data.max_rejected=0.2")
    assert status == 0 and "60 captions read = 48 used + 12 rejected" in messages
    assert cli("ingest", data, "--out", out)[0] == 1
    assert "A run would stop" not in cli("inspect", out)[1]


def test_the_fingerprint_is_as_stored_manifests_have_it(data, tmp_path):
    for image in data.glob("images/*"):
        image.write_bytes(PIXEL)
        os.utime(image, (1, 1))
    ingest(data, tmp_path / "out")
    assert json.loads((tmp_path / "out/manifest.json").read_text())["source"] == "012da7ca41bbd5a6"


def test_inspect_describes_the_captions_and_finds_a_leak(tmp_path, cli):
    rows = "pic,en,set\na.png,A red dog runs,train\nb.png,A cat,train\nc.png,A boat sails,test"
    write_files(tmp_path, {"t.csv": rows, "a.png": None} | dict.fromkeys(["b.png", "c.png"], PIXEL))
    flags = [
        "--split-column",
        "set",
        "--caption-column",
        "en",
        "--set",
        "text.skeleton_threshold=2",
    ]
    summary = json.loads(cli("inspect", tmp_path, "--json", *flags)[1])
    assert summary["account"] == {"unit": "captions", "read": 3, "used": 3, "rejected": 0}
    assert summary["caption_words"] == {"min": 3, "median": 4, "mean": 3.5, "p99": 4, "max": 4}
    assert summary["vocabulary"]["kept"] == 0 and summary["vocabulary"]["unknown_share"] == 1
    parse = {"caption": "A red dog runs", "skeleton": ["dog", "runs"]}
    parse["attributes"] = [["a", "red"], []]
    assert parse in summary["decompositions"]
    assert summary["in_several_splits"] == [{"train": ["b.png"], "test": ["c.png"]}]
    assert (summary["images"], summary["copies"]["left_out"]) == (2, 1)
    printed = cli("inspect", tmp_path, *flags)[1]
    assert (
        "[a red dog]" in printed
        and "1 of them are left out" in printed
        and "unknown" not in printed
    )
    printed = cli("inspect", tmp_path, *flags, "--set", "text.rare_words=false")[1]
    assert "100% of the words in the training captions are unknown" in printed


def test_inspect_can_skip_damage_and_look_at_a_sample(data, tmp_path, cli, monkeypatch):
    shards = ingest(data, tmp_path / "out").shards
    (tmp_path / "out/train/000001.tar").write_bytes(b"")
    status, printed, _ = cli("inspect", tmp_path / "out", "--skip-damaged", "--json")
    assert (status, json.loads(printed)["images"]) == (0, 30 - shards[1].samples)
    monkeypatch.setattr("raycap.cli.inspect.QUICK_IMAGES", 10)
    assert "10 of 30 images were opened" in cli("inspect", data, "--quick")[1]
    printed = cli("inspect", tmp_path / "out", "--quick", "--json")[1]
    assert json.loads(printed)["images"] == (len(shards) - 1) * (10 // len(shards))


def test_a_datasets_key_and_shards_are_as_stored_caches_have_them(tmp_path, monkeypatch):
    """One batch in this process stands for Ray's tasks."""
    batch = {
        "key": [f"{n % 12}.pbm" for n in range(20)],
        "image": [PIXEL] * 20,
        "captions": [f"dog {n}" for n in range(20)],
    }
    monkeypatch.setattr(ingest_dataset, "over_batches", lambda rows, check, _: [check(rows)])
    cluster = SimpleNamespace(
        start=lambda: None, tasks=lambda _, jobs, work: [x for job in jobs for x in work(job)]
    )
    run = RunFolder(Location.of(tmp_path / "run"))
    run.record.write_json({"format_version": 1, "dataset": "of a run that has lost its cache"})
    store, config = ShardStore(run.cache, run), DataConfig(shard_size=4)
    shards = ingest_dataset.ingest_dataset(batch, store, run.spool, config, cluster).shards
    key = shards[0].location.parent.parent.name
    assert (key, fingerprint([shard.sha256 for shard in shards])) == (
        "c3e7cb9f19845209",
        "7444644026298113",
    )


@pytest.mark.parametrize("settings", [{}, {"data.group": "theme"}, {"data.val": 9}])
def test_a_dry_run_plans_the_shards_that_ingest_writes(tmp_path, settings):
    data = write_table(tmp_path / "data", 30, theme=lambda i: i % 5 if i else None)
    config = load_config("default", TINY_RUN | {"data.shard_size": 4} | settings)
    run = RunFolder.named(Location.of(tmp_path / "runs"), "run")
    described = describe_run(str(data), config, run, overwrite=False)
    written = ensure_shards(open_source(str(data), config.data), ShardStore(run.cache), config.data)
    assert described["plan"]["shards"] == len(written.shards)
    assert described["plan"]["images"] == sum(shard.samples for shard in written.shards)
    assert described["problems"] == len(written.problems)


def test_a_dry_run_says_that_a_group_which_no_image_has_would_stop_the_run(data, tmp_path):
    config = load_config("default", TINY_RUN | {"data.group": "absent"})
    run = RunFolder.named(Location.of(tmp_path / "runs"), "run")
    cause, outcome = describe_run(str(data), config, run, overwrite=False)["warnings"]
    assert cause.startswith("An image has no field") and outcome.startswith("The run would stop")
