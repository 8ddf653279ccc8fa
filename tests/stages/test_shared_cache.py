"""Two runs that fill one cache at once. Threads stand for them: each has its own `flock`."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from raycap.config import DataConfig, ResourceConfig
from raycap.data.readers import open_source
from raycap.data.shards import read_shard
from raycap.models.vision.grid_encoder import GridEncoder
from raycap.recipes import load_config
from raycap.runs import RunFolder
from raycap.runtime.pools import Capacity, Nodes
from raycap.stages.prepare import actors, distill, pieces
from raycap.stages.prepare import stage as prepare
from raycap.stages.prepare.indexing import held_out
from raycap.stages.prepare.plan import plan_prepare
from raycap.stages.prepare.shard_store import ShardStore
from raycap.stages.prepare.sources import ensure_shards
from raycap.stages.train.stage import reuse_phases
from raycap.storage import Location
from raycap.storage.lock import cached_folder
from raycap.text.distill import Example
from tests.datasets import TINY_RUN, plan_of, prepared_index, small_config, write_table
from tests.stored_runs import stamps
from tests.training.runner import run

DATA = DataConfig(shard_size=8)


class InProcess:
    """A Cluster that does the same work without Ray."""

    resources = ResourceConfig()

    def start(self):
        return Capacity((Nodes(2, 0, 1),))

    def require_shared(self, *_):
        pass

    def map(self, _, work, items):
        return map(work, items)

    def tasks(self, _, items, work):
        return [result for item in items for result in work(item)]

    def actors(self, _, items, *steps):
        for step in steps:
            items = map(step.build(), items)
        return items


@pytest.fixture
def race(monkeypatch):
    """Start `second` while `first` is about to commit its file number `at`.

    Returns both results, and the name of each file that was committed.
    """

    def start(first, second, at):
        store, committed, later = type(Location.of("/").store), [], []
        commit, waits_or_ended = store.commit, threading.Event()

        def commit_late(self, finished, path):
            committed.append(path)
            if len(committed) == at + 1:
                later.append(threads.submit(second))
                later[0].add_done_callback(lambda _: waits_or_ended.set())
                assert waits_or_ended.wait(120)
            commit(self, finished, path)

        monkeypatch.setattr(store, "commit", commit_late)
        monkeypatch.setattr("raycap.storage.lock.say", lambda _: waits_or_ended.set())
        with ThreadPoolExecutor(1) as threads:
            return first(), later[0].result(), committed

    return start


def ingested(folder):
    source = open_source(str(folder / "data"), DATA)
    return ensure_shards(source, ShardStore(Location.of(folder / "cache")), DATA)


def once_each(committed):
    return len(set(committed)) == len(committed)


@pytest.mark.parametrize("at", [0, 3, 5])
def test_shards_are_written_once(tmp_path, race, at):
    write_table(tmp_path / "data", 30)
    first, second, committed = race(*[lambda: ingested(tmp_path)] * 2, at)
    assert first == second and once_each(committed)
    assert sum(len(list(read_shard(shard))) for shard in first.shards) == 30


def test_replacing_a_lost_shard_never_takes_the_others_away(tmp_path, monkeypatch):
    write_table(tmp_path / "data", 30)
    lost, *others = ingested(tmp_path).shards
    lost.location.remove()

    def write_shard(*arguments, write=pieces.write_shard):
        assert all(shard.location.exists() for shard in others)
        return write(*arguments)

    monkeypatch.setattr(pieces, "write_shard", write_shard)
    assert ingested(tmp_path).shards == [lost, *others]


@pytest.fixture
def encoder():
    return GridEncoder.from_config(load_config("default", TINY_RUN).encoder)


def test_an_encoder_is_written_once_whether_new_or_a_models_own(tmp_path, race, encoder):
    encoder.save(own := Location.of(tmp_path / "own"))
    cache = Location.of(tmp_path / "cache")
    first, second, committed = race(
        lambda: prepare.publish_encoder(encoder, cache),
        lambda: prepare.adopt_encoder(own, cache),
        at=1,
    )
    assert first == second and once_each(committed)
    assert GridEncoder.load(first).identity() == encoder.identity()


@pytest.fixture
def prepared(tmp_path, encoder):
    write_table(tmp_path / "data", 30)
    cache, shards = Location.of(tmp_path / "cache"), ingested(tmp_path).shards
    published = prepare.publish_encoder(encoder, cache)

    def call(settings, shards=shards):
        config = load_config("default", TINY_RUN | settings)
        work = plan_prepare(shards, published, cache, config.data, config.text, config.model)
        return prepare.prepare(work, InProcess())

    call.shards = shards
    return call


@pytest.mark.parametrize("other", [{}, {"model.level": "paragraph"}])
def test_parses_features_and_the_index_are_written_once(race, prepared, other):
    first, second, committed = race(lambda: prepared({}), lambda: prepared(other), at=1)
    assert [x.features for x in first.shards] == [x.features for x in second.shards]
    assert first.size(None) == second.size(None) == 30 and once_each(committed)


def test_a_full_cache_is_only_read(tmp_path, prepared):
    index = prepared({})
    Location.of(tmp_path / "cache/locks").remove()
    before = stamps(tmp_path / "cache")
    assert ingested(tmp_path) and prepared({}) == index and stamps(tmp_path / "cache") == before


def test_an_index_without_spellings_gets_them_when_a_run_needs_them(tmp_path, prepared):
    index = prepared({})
    older = {part: counts for part, counts in index.word_counts.items() if part != "forms"}
    replace(index, word_counts=older).save(cache := Location.of(tmp_path / "cache"))
    assert prepared({"text.written": False}).word_counts == older
    assert prepared({"text.written": True}) == index == index.load(cache, index.key)


def test_a_chunker_is_distilled_once_for_two_sets_with_the_same_sample(race, prepared, monkeypatch):
    def teach(_, captions):  # stanza's part, which is not under test.
        return [Example(image, words, words, [(0, 3)]) for image, words in captions]

    load = distill.load_parser
    monkeypatch.setattr(distill, "parser_identity", lambda *_: "teacher")
    monkeypatch.setattr(distill, "load_parser", lambda x, *rest: x == "chunker" and load(x, *rest))
    monkeypatch.setattr(actors, "label_with_teacher", teach)
    settings = {"text.parser": "stanza", "text.distill": 300}
    *training, last = prepared.shards
    with_test = [*training, replace(last, split="test")]
    first, second, committed = race(
        lambda: prepared(settings, with_test), lambda: prepared(settings, training), at=3
    )
    assert first.shards[0] == second.shards[0]
    assert once_each([path for path in committed if "/chunkers/" in path])


def test_scattered_images_are_gathered_once(tmp_path, race):
    index = prepared_index(tmp_path, sizes=[1] * 64)
    first, second, committed = race(*[lambda: held_out(index, "train", InProcess())] * 2, 1)
    assert first == second and len(first[0].read().parsed) == 64 and once_each(committed)


def test_a_local_mirror_is_written_once():
    writers, all_here = [], threading.Barrier(4)

    def write(folder):
        writers.append(folder)
        for number in range(50):
            (folder / str(number)).touch()

    def mirrored(_):
        all_here.wait()
        return len(list(cached_folder("raced", write).iterdir()))

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(mirrored, range(4))) == [50] * 4
    assert len(writers) == 1


def test_a_phase_is_taken_from_a_run_that_is_still_clearing_up_after_it(tmp_path, monkeypatch):
    config = small_config(**{"train.phases": [{"name": x, "epochs": 1} for x in ("first", "last")]})
    index, runs = (
        prepared_index(tmp_path / "cache"),
        [RunFolder(Location.of(tmp_path / x)) for x in "ab"],
    )
    theirs, own = (plan_of(config, index, folder.checkpoints) for folder in runs)
    run(theirs)
    (outdated := runs[0].checkpoints / "first/epoch-1-step-3.safetensors").write_bytes(b"")
    write = Location.writing
    monkeypatch.setattr(Location, "writing", lambda file: outdated.remove() or write(file))
    reuse_phases(runs[1], own, range(2))
    weights = (plan.model_before(1).state_dict() for plan in (own, theirs))
    torch.testing.assert_close(*weights, rtol=0, atol=0)
