import json
from collections import Counter

import numpy as np
import pytest

from raycap.cli.inspect import inspect_dataset as inspect
from raycap.data.images import pixels
from raycap.data.samples import SPLITS
from raycap.data.shards.shard_set import find_shards
from raycap.errors import RaycapError
from raycap.models.vision.grid_encoder import GridEncoder
from raycap.recipes import load_config
from raycap.stages.prepare.actors import read_labels
from raycap.stages.prepare.plan import plan_prepare
from raycap.stages.prepare.stage import prepare, publish_encoder
from raycap.storage import Location
from raycap.storage.remote import RemoteStore
from tests.datasets import TINY_RUN, as_flags, image_bytes, plain_samples, write_tar
from tests.text.samples import show
from tests.text.tiny_stanza import build_tiny_stanza


def prepared(folder, cluster, **settings):
    config, cache = load_config("default", TINY_RUN | settings), Location.of(folder / "cache")
    encoder = publish_encoder(GridEncoder.from_config(config.encoder), cache)
    shards = find_shards(str(folder / "shards")).shards
    cluster.resources = config.resources
    return prepare(
        plan_prepare(shards, encoder, cache, config.data, config.text, config.model), cluster
    )


def rows_of(index, split):
    blocks = [block.read() for block in index.blocks(split)]
    return [pair for rows in blocks for pair in zip(rows.parsed, rows.features, strict=True)]


def test_foreign_shards_are_prepared_in_place_and_a_new_parser_encodes_nothing(tmp_path, cluster):
    blue = image_bytes("blue")
    odd = [("bad.png", b"junk"), ("bad.txt", b"lost"), ("blue.png", blue), ("blue.txt", b"A dog.")]
    write_tar(tmp_path / "shards/0.tar", [*odd, *plain_samples(f"a{i}" for i in range(9))])
    write_tar(tmp_path / "shards/1.tar", plain_samples(f"b{i}" for i in range(10)))
    index = prepared(tmp_path, cluster)

    assert [problem.where for problem in index.problems] == [f"{tmp_path}/shards/0.tar: bad"]
    splits = {row.entry.file_name: split for split in SPLITS for row, _ in rows_of(index, split)}
    assert Counter(splits.values()) == {"train": 16, "val": 2, "test": 2}
    inspected = inspect(str(tmp_path / "shards"), load_config().data).entries
    assert splits == {entry.file_name: entry.split for entry in inspected}
    [(row, features)] = [pair for pair in rows_of(index, None) if pair[0].key == "blue"]
    assert (row.parses[0].skeleton, row.parses[0].attributes) == (["dog"], [["a"]])
    encoder = GridEncoder.load(index.encoder)
    direct = encoder.encode(np.stack([pixels(blue, encoder.config)]))[0]
    np.testing.assert_allclose(features, direct, rtol=2e-3, atol=1e-4)

    stamps = [files.features.info().mtime_ns for files in index.shards]
    build_tiny_stanza(tmp_path / "stanza")
    parser = {"text.parser": "stanza", "text.parser_model": str(tmp_path / "stanza")}
    again = prepared(tmp_path, cluster, **parser, **{"resources.parsers": 1})
    assert [files.features.info().mtime_ns for files in again.shards] == stamps
    assert again.shards[0].captions != index.shards[0].captions
    assert again.all_words() == index.all_words()


def test_a_teacher_parses_a_sample_and_its_chunker_the_rest(tmp_path, cluster, capsys):
    for shard in "ab":
        members = [
            member
            for i in range(70)
            for member in [
                (f"{shard}{i}.png", image_bytes()),
                (f"{shard}{i}.txt", b"a red dog runs."),
            ]
        ]
        write_tar(tmp_path / f"shards/{shard}.tar", members)
    teacher = {"parser": "stanza", "parser_model": str(build_tiny_stanza(tmp_path / "stanza"))}
    index = prepared(
        tmp_path,
        cluster,
        **{f"text.{k}": v for k, v in (teacher | {"distill": 130}).items()},
        **{"resources.parsers": 1},
    )
    assert "100.0% of 13 held-out captions exactly as stanza does" in capsys.readouterr().err
    lessons = [read_labels(Location.of(file)) for file in tmp_path.rglob("lessons/*.json")]
    assert list(map(len, lessons)) == [65, 65]
    assert Counter(show(row.parses[0]) for row, _ in rows_of(index, None)) == {
        "[a red dog] runs": 140
    }


def test_a_damaged_shard_stops_the_stage_by_name_and_commits_nothing_of_it(tmp_path, cluster):
    tar = write_tar(tmp_path / "shards/cut.tar", plain_samples("abcd"))
    tar.write_bytes(tar.read_bytes()[:4096])
    with pytest.raises(RaycapError, match=r"\A\S*cut\.tar: damaged shard"):
        prepared(tmp_path, cluster)
    assert not list((tmp_path / "cache").rglob("*.parquet"))


def test_a_run_on_shards_limits_rejects_and_skips_damage_if_asked(shared_ray, tmp_path, cli):
    bad = [(f"bad{n}.{kind}", b"a caption") for n in range(6) for kind in ("jpg", "txt")]
    write_tar(tmp_path / "data/0.tar", [*plain_samples(range(30)), *bad])
    cut = write_tar(tmp_path / "data/1.tar", plain_samples(range(30, 40)))
    cut.write_bytes(cut.read_bytes()[:3000])
    command = ["prepare", tmp_path / "data", "--storage", tmp_path / "runs", *as_flags(TINY_RUN)]
    status, _, message = cli(*command, "--skip-damaged")
    assert status == 1 and "6 of 36 samples (16.7%) were rejected" in message
    assert len(json.loads((tmp_path / "runs/default/problems.json").read_text())) == 7
    lenient = [*command, "--set", "data.max_rejected=0.2"]
    assert "36 samples read = 30 used + 6 rejected" in cli(*lenient, "--skip-damaged")[2]
    status, _, message = cli(*lenient, "--name", "strict")
    assert status == 1 and "1.tar: damaged shard" in message


def test_only_a_driver_gives_up_early_on_a_server_that_it_never_reached(cluster):
    def is_patient(_):
        return RemoteStore("http://127.0.0.1")._known_to_answer

    assert list(cluster.map("ask", is_patient, [None])) == [True] and not is_patient(None)
