"""The whole job on Ray with a tiny model, and what can be done with its result."""

import io
import json
import shlex
import shutil
from pathlib import Path

import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import raycap
from raycap.data.cache.index import DatasetIndex
from raycap.metrics.scorer import Scorer
from raycap.runs.folder import RunFolder
from raycap.runtime.cluster import Cluster
from raycap.stages.evaluate import Captioned, seen_in_training
from raycap.text.tokens import normalise
from tests.datasets import TINY_RUN, as_flags, plain_samples, write_table, write_tar


def load(result, name):
    return json.loads(Path(result.path, name).read_text())


def references(scenes, split):
    rows = map(json.loads, (scenes / "captions.jsonl").read_text().splitlines())
    return {row["file_name"]: row["captions"] for row in rows if row["split"] == split}


def modified(folder, pattern):
    return {file: file.stat().st_mtime_ns for file in Path(folder).rglob(pattern)}


@pytest.fixture
def no_ray(monkeypatch):
    monkeypatch.setattr(Cluster, "start", lambda _: pytest.fail("this needs no Ray"))


def test_the_scores_are_of_the_stored_captions_of_every_test_image(finished, scenes):
    results, truths = load(finished, "captions-test.json"), references(scenes, "test")
    assert sorted(row["image_id"] for row in results) == sorted(truths)
    scorer = Scorer.of_texts([truths[row["image_id"]] for row in results])
    expected = scorer.score([normalise(row["caption"]) for row in results])
    assert (
        load(finished, "scores.json")["test"] == finished.scores["test"] == pytest.approx(expected)
    )


def test_captions_seen_in_training_are_found(finished, scenes, cluster):
    run = RunFolder.existing(finished.path)
    known = {
        split: {
            " ".join(normalise(t)) for texts in references(scenes, split).values() for t in texts
        }
        for split in ("train", "test")
    }
    rows = [Captioned(None, text) for text in [*known["test"], *sorted(known["train"])[::7]]]
    seen = seen_in_training(rows, DatasetIndex.load(run.cache, run.dataset_key()), cluster)
    assert seen == {row.caption for row in rows} & known["train"] and 0 < len(seen) < len(rows)


def test_tune_tries_every_setting_on_validation_and_stores_the_best(finished, scenes):
    trials, stored = (
        load(finished, "tune/results.json")["all"],
        load(finished, "model/decoding.json"),
    )
    names = ["skeleton_beam", "skeleton_gamma", "attribute_beam", "attribute_gamma"]
    by_setting = {tuple(row[name] for name in names): row["CIDEr+Pairs"] for row in trials}
    assert len(by_setting) == len(trials) == 16
    assert by_setting[tuple(stored[name] for name in names)] == max(by_setting.values())
    captioner, truths = raycap.Captioner.load(finished.model), references(scenes, "val")
    for row in trials:
        chosen = {name: row[name] for name in names}
        captions = captioner.caption([scenes / name for name in truths], **chosen, plain=True)
        scores = Scorer.of_texts(list(truths.values())).score([c.caption.split() for c in captions])
        assert scores["CIDEr"] == pytest.approx(row["CIDEr"])


def test_curves_hold_each_epochs_validation_score(finished):
    events = EventAccumulator(f"{finished.path}/tensorboard/joint").Reload()
    history = load(finished, "checkpoints/joint/state.json")["position"]["history"]
    drawn = [event.value for event in events.Scalars("val/CIDEr")]
    assert drawn == pytest.approx([row["CIDEr"] for row in history]) and len(drawn) == 3
    assert events.Scalars("train/skeleton_loss")


def test_trials_reach_tensorboard_with_their_settings(finished):
    trials = [folder for folder in Path(finished.path, "tune/trials").iterdir() if folder.is_dir()]
    assert len(trials) == 4
    for folder in trials:
        events = EventAccumulator(str(folder)).Reload()
        start = events.PluginTagToContent("hparams")["_hparams_/session_start_info"]
        assert b"skeleton_gamma" in start and b"skeleton_beam" in start
        tried, best = (events.Scalars(f"ray/tune/{kind}CIDEr_Pairs") for kind in ("", "best_"))
        assert best[-1].value == max(event.value for event in tried)


def test_every_run_has_its_report_and_card(finished):
    cider = f"{finished.scores['test']['CIDEr']:.3f}"
    assert cider in Path(finished.path, "report.html").read_text()
    assert cider in Path(finished.model, "README.md").read_text()


def test_the_caption_command_draws_attention(finished, scenes, tmp_path, cli, no_ray):
    photo = scenes / "images/000000.png"
    line = json.loads(cli("caption", finished.path, photo, "--attention", tmp_path, "--json")[1])
    assert list(tmp_path.iterdir()) == [Path(line["attention"])]
    assert Image.open(line["attention"]).format == "PNG"


def test_shards_are_captioned_once_with_a_row_for_each_bad_image(finished, tmp_path, cli):
    for name in "ab":
        members = [*plain_samples([f"{name}1", f"{name}2"]), (f"{name}3.jpg", b"no image")]
        write_tar(tmp_path / f"{name}.tar", members)
    out = tmp_path / "out"
    command = ["caption-shards", finished.path, tmp_path / "*.tar", "--out", out, "--workers", 1]
    whole = (tmp_path / "b.tar").read_bytes()
    (tmp_path / "b.tar").write_bytes(whole[:2000])
    status, _, message = cli(*command, "--format", "jsonl")
    assert status == 1 and "1 of 2 shards are damaged" in message and "b.tar" in message
    first = modified(out, "*.jsonl")
    (tmp_path / "b.tar").write_bytes(whole)
    assert cli(*command, "--format", "jsonl")[:2] == (0, f"4 captions in {out}\n")
    assert len(first) == 1 and first.items() < modified(out, "*.jsonl").items()
    rows = [json.loads(x) for f in sorted(out.glob("*.jsonl")) for x in f.read_text().splitlines()]
    assert [row["key"] for row in rows] == ["a1", "a2", "a3", "b1", "b2", "b3"]
    [alone] = raycap.Captioner.load(finished.path).caption(dict(plain_samples(["a1"]))["a1.png"])
    assert rows[0]["caption"] == alone.caption
    assert rows[2]["caption"] is None and rows[2]["error"].startswith("not an image")
    before = modified(out, "*")
    assert cli(*command, "--format", "jsonl")[0] == 0 and modified(out, "*") == before
    assert "by another model, or with other settings" in cli(*command)[2]


def test_the_model_stands_alone_and_captions_as_evaluation_did(finished, scenes, tmp_path, no_ray):
    shutil.copytree(finished.model, tmp_path / "moved")
    assert {file.suffix for file in tmp_path.rglob("*.*")} == {".json", ".md", ".safetensors"}
    captioner, results = (
        raycap.Captioner.load(tmp_path / "moved"),
        load(finished, "captions-test.json"),
    )
    files = [scenes / row["image_id"] for row in results]
    captions = captioner.caption(files)
    assert [c.caption for c in captions] == [row["caption"] for row in results]
    content = files[0].read_bytes()
    assert captioner.caption([content, Image.open(io.BytesIO(content))]) == captions[:1] * 2
    assert captioner.caption(str(files[0])) == captions[:1]
    with pytest.raises(raycap.RaycapError, match="Did you mean 'skeleton_gamma'"):
        captioner.caption(files, skeleton_gama=1)


def test_the_caption_command_goes_on_past_a_bad_image(finished, scenes, tmp_path, cli, no_ray):
    photos, out = tmp_path / "photos", tmp_path / "results.json"
    photos.mkdir()
    shutil.copy(scenes / "images/000000.png", photos / "good.png")
    (photos / "broken.jpg").write_text("no image")
    flags = ["--json", "--out", out, "--skeleton-gamma", "-50", "--attribute-gamma", "50"]
    status, printed, messages = cli("caption", finished.path, photos, *flags)
    assert status == 1 and "broken.jpg: not an image" in messages
    line = json.loads(printed)
    assert line["image"] == f"{photos}/good.png"
    assert line["caption"].split() == [*line["attributes"][0], *line["skeleton"]]
    assert len(line["attributes"][0]) == finished.scores["decoding"]["attribute_words"]
    assert json.loads(out.read_text()) == [{"image_id": "good.png", "caption": line["caption"]}]


def test_the_caption_command_reads_shards(finished, cli, no_ray):
    shards = Path(finished.path).parent / "cache/shards/*.tar"
    lines = cli("caption", finished.path, shards)[1].splitlines()
    expected = {f"{r['image_id']}\t{r['caption']}" for r in load(finished, "captions-test.json")}
    assert expected <= set(lines)


def test_the_same_command_again_does_no_work(finished, scenes, cli, no_ray):
    storage = Path(finished.path).parent
    before = modified(storage, "*.safetensors")
    flags = as_flags(TINY_RUN | {"resources.workers": 1})
    status, printed, _ = cli("run", scenes, "--storage", storage, *flags)
    assert status == 0 and f"{finished.scores['test']['CIDEr']:.3f}" in printed
    assert modified(storage, "*.safetensors") == before


def test_other_settings_or_data_under_its_name_are_refused(finished, scenes, tmp_path, no_ray):
    storage = Path(finished.path).parent
    with pytest.raises(raycap.RaycapError, match=r"seed was 0, now 1.*--overwrite"):
        raycap.run(scenes, storage=storage, settings=TINY_RUN | {"seed": 1})
    with pytest.raises(raycap.RaycapError, match=r"other data.*--overwrite"):
        raycap.run(write_table(tmp_path, 12), storage=storage, settings=TINY_RUN)


def test_a_run_whose_data_has_changed_goes_on_with_its_recorded_shards(shared_ray, tmp_path, cli):
    data = write_table(tmp_path / "my data", 30, words=lambda n: f"a red boat number {n}")
    flags = ["--caption-column", "words", "--format", "jsonl", "--storage", tmp_path / "my runs"]
    command = ["prepare", data, *flags, "--name", "mine", *as_flags(TINY_RUN)]
    assert cli(*command)[0] == 0
    write_table(data, 30, words=lambda n: f"a blue boat number {n}")
    status, _, messages = cli(*command)
    assert status == 1 and "other data" in messages
    raycap_, run, *arguments = shlex.split(messages.splitlines()[-1])
    assert (raycap_, run) == ("raycap", "run")
    status, _, messages = cli("prepare", *arguments)
    assert status == 0, messages


def test_a_live_run_is_not_entered_twice(finished, scenes, no_ray):
    held = RunFolder.existing(finished.path).locked()
    with held, pytest.raises(raycap.RaycapError, match="another raycap process"):
        raycap.run(scenes, storage=Path(finished.path).parent, settings=TINY_RUN)


def test_overwrite_replaces_a_run_and_a_new_model_reuses_the_features(finished, scenes):
    storage = Path(finished.path).parent
    shutil.copytree(finished.path, storage / "copy")
    before = modified(storage / "cache/features", "*.parquet")
    where = {"storage": storage, "name": "copy", "overwrite": True}
    no_words = {"text.skeleton_threshold": 9999, "text.rare_words": False}
    with pytest.raises(raycap.RaycapError, match="skeleton_threshold"):
        raycap.run(scenes, settings=TINY_RUN | no_words, **where)
    assert (storage / "copy/scores.json").exists(), "a mistake must not cost the old run"

    flat = raycap.run(scenes, recipe="flat", settings=TINY_RUN | {"seed": 1}, **where)
    assert modified(storage / "cache/features", "*.parquet") == before
    assert len(load(flat, "tune/results.json")["all"]) == 4
    [caption] = raycap.Captioner.load(flat.path).caption(scenes / "images/000000.png")
    assert caption.skeleton == caption.caption.split() and not any(caption.attributes)


def test_evaluating_other_data_scores_every_image_and_leaves_the_run(finished, tmp_path, cli):
    before = modified(finished.path, "*.json")
    status, printed, _ = cli(
        "evaluate", finished.path, "--data", write_table(tmp_path, 7), "--json"
    )
    assert status == 0 and json.loads(printed)["images"] == 7
    assert modified(finished.path, "*.json") == before


def test_evaluating_other_data_has_the_usual_limit_on_rejects(finished, tmp_path, cli):
    bad = [(f"bad{n}.{kind}", b"a caption") for n in range(6) for kind in ("jpg", "txt")]
    command = ["evaluate", finished.path, "--json", "--data"]
    shard = write_tar(tmp_path / "0.tar", [*plain_samples("abcdefg"), *bad])
    status, _, messages = cli(*command, shard)
    assert status == 1 and "--set data.max_rejected=0.47" in messages
    assert json.loads(cli(*command, shard, "--set", "data.max_rejected=0.47")[1])["images"] == 7


def test_single_stages_again_give_the_same_results(finished, cli):
    assert json.loads(cli("tune", finished.path)[1]) == finished.scores["decoding"]
    assert json.loads(cli("evaluate", finished.path, "--json")[1]) == finished.scores
