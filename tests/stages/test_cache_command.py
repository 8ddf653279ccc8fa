"""`raycap cache`: pruning deletes all that no run uses, and nothing else."""

import shutil
import threading

import pytest

from raycap.models.base import model_class
from raycap.runs import RunFolder
from raycap.runs.cache_entries import list_entries
from raycap.runs.pruning import keeping_cache, prune_cache
from raycap.stages.prepare import stage
from raycap.stages.prepare.indexing import held_out
from raycap.stages.prepare.plan import plan_prepare
from raycap.storage import Location
from tests.stages.test_growth import prepare, without_ray, write_photos  # noqa: F401
from tests.stages.test_shared_cache import InProcess
from tests.stored_runs import stamps
from tests.test_stored_86151c2 import STORED
from tests.tiny_siglip import build_siglip


def files_in(storage):
    """Without their endings: a shard keeps its small files of word counts, of whichever run."""
    found = (file.relative_to(storage) for file in stamps(storage / "cache"))
    return {str(file).partition(".")[0] for file in found if "locks" not in file.parts}


@pytest.fixture
def stored(tmp_path):
    """Two runs of 86151c2, and the entries of two more that are gone."""
    return shutil.copytree(STORED / "storage", tmp_path / "storage")


def test_what_is_left_is_what_the_remaining_run_would_have_cached(tmp_path, prepare, cli):  # noqa: F811
    storage, data = tmp_path / "runs", write_photos(tmp_path / "data", 30)
    prepare("kept", data)
    alone = files_in(storage)
    write_photos(data, 33, captions={2: "a green boat"})
    prepare("gone", data, "--set", "encoder.size=48")
    listed = cli("cache", "--storage", storage)[1]
    assert "gone, kept" in listed and "unknown" not in listed and "would delete 0 B" in listed
    shutil.rmtree(storage / "gone")
    assert cli("cache", "--storage", storage, "--prune")[0] == 0
    assert files_in(storage) == alone
    write_photos(data, 30)
    assert not prepare("kept", data)[1]
    shutil.rmtree(storage / "kept")
    cli("cache", "--storage", storage, "--prune")
    assert not files_in(storage)


def test_pruning_keeps_the_scores_and_both_indexes_of_audit_drop(tmp_path, prepare):  # noqa: F811
    storage, siglip = tmp_path / "runs", build_siglip(tmp_path / "siglip")
    command = write_photos(tmp_path / "data", 30), "--set", f"audit.model={siglip}", "--set"
    prepare("kept", *command, "audit.drop=0.2")
    alone = files_in(storage)
    assert prune_cache(Location.of(storage)) == []
    assert all(entry.is_known for entry in list_entries(Location.of(storage))[0])
    prepare("gone", *command, "audit.drop=0.4")
    shutil.rmtree(storage / "gone")
    assert prune_cache(Location.of(storage))
    assert alone <= files_in(storage) and len(list(storage.glob("cache/captions/*kept*"))) == 1
    assert not prepare("kept", *command, "audit.drop=0.2")[1]


def test_pruning_keeps_a_tuned_encoder_and_its_gathered_images(tmp_path, prepare, monkeypatch):  # noqa: F811
    monkeypatch.setattr("raycap.data.cache.index._MIN_BLOCKS_TO_COMPACT", 1)
    phases = "train.phases=[{trains: [skeleton, attributes, encoder], features: live}]"
    run, _ = prepare("run", write_photos(tmp_path / "data", 20), "--set", phases)
    config = run.load_config()
    other = config.encoder.model_copy(update={"size": 48})  # As if fine-tuned.
    tuned = model_class(config.model).encoder_class.from_config(other, config.model)
    sections = config.data, config.text, config.model
    encoder = stage.publish_encoder(tuned, run.cache)
    work = plan_prepare(run.shards(), encoder, run.cache, *sections, run)
    index = stage.prepare(work, InProcess())
    assert held_out(index, "val", InProcess()) != index.blocks("val")
    assert prune_cache(run.place.parent) == []
    run.record_final_dataset(index.key)
    assert prune_cache(run.place.parent) == []
    assert all(entry.is_known for entry in list_entries(run.place.parent)[0])


def test_a_run_that_is_starting_loses_nothing(tmp_path, prepare, monkeypatch):  # noqa: F811
    storage, answers, fill = Location.of(tmp_path / "runs"), [], stage.prepare

    def fill_and_prune(work, cluster):
        index = fill(work, cluster)
        answers.append(prune_cache(storage))
        return index

    monkeypatch.setattr(stage, "prepare", fill_and_prune)
    prepare("run", write_photos(tmp_path / "data", 20))
    prepare("run", write_photos(tmp_path / "data", 22), "--overwrite")
    assert answers == [None, None] and prune_cache(storage)
    assert not prepare("run", tmp_path / "data")[1] and answers[2] == []


def test_a_command_waits_until_pruning_has_ended(stored, monkeypatch):
    storage, waiting, events = Location.of(stored), threading.Event(), []

    def start():
        with keeping_cache(storage / "cache"):
            events.append("started")

    def list_slowly(storage):
        starter.start()
        assert waiting.wait(60)
        events.append("listed")
        return list_entries(storage)

    starter = threading.Thread(target=start)
    monkeypatch.setattr("raycap.runs.pruning.say", lambda _: waiting.set())
    monkeypatch.setattr("raycap.runs.pruning.list_entries", list_slowly)
    prune_cache(storage)
    starter.join()
    assert events == ["listed", "started"]


def test_an_older_release_that_is_starting_holds_only_its_runs_lock(stored):
    storage = Location.of(stored)
    with RunFolder(storage / "new").locked():
        assert prune_cache(storage) is None
    assert prune_cache(storage)


def test_stored_runs_count_and_a_users_files_stay(stored, cli):
    encoder = stored / "cache/encoders/0a285a54253d0d39"
    mine = [stored / "cache/notes.txt", stored / "cache/shards/holiday/train/000000.tar"]
    mine += [folder / "notes.txt" for folder in (stored / "cache").glob("[ef]*/*")]
    mine += [encoder.parent / "mine/model.safetensors", stored / "cache/future/0123456789abcdef"]
    for file in mine:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("mine")
    assert cli("cache", "--storage", stored, "--prune")[0] == 0
    assert all(file.exists() for file in mine)
    for name in ("skeleton", "vlm"):
        index = RunFolder(Location.of(stored / name)).load_index()
        assert index.blocks("val")[0].read().parsed and (index.encoder / "encoder.json").exists()
    assert len(list(stored.glob("cache/datasets/*"))) == 2
    assert not list(stored.glob("cache/captions/*paragraph*"))


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("vlm/run.json", "{"),
        ("vlm/run.json", None),
        ("vlm/run.json", '{"format_version": 99}'),
        ("vlm/run.json", '{"format_version": 1}'),
        ("vlm/run.json", '{"format_version": 1, "dataset": "lost"}'),
        ("vlm/config.yaml", "a: ["),
    ],
)
def test_a_run_that_is_not_understood_stops_the_pruning(stored, cli, file, content):
    (stored / file).write_text(content) if content else (stored / file).unlink()
    before = stamps(stored)
    status, _, messages = cli("cache", "--storage", stored, "--prune")
    assert status == 1 and str(stored / "vlm") in messages and stamps(stored) == before
    assert cli("cache", "--storage", stored)[0] == 0
