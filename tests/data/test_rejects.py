import json

import pytest

from raycap.data.rejects import ReadStats, save_rejects_to
from raycap.data.samples import NO_WORDS, Ambiguous, Problem
from raycap.data.shards.shard_set import drop_damaged_shards, find_shards
from raycap.errors import RaycapError
from raycap.storage import Location
from tests.datasets import plain_samples, write_tar

BAD = Problem("0.tar: 7", "has no image")


@pytest.mark.parametrize(
    ("used", "rejected", "limit", "stops"),
    [
        (990, 10, None, False),
        (989, 11, None, True),
        (20, 5, None, False),
        (20, 6, None, True),
        (2, 2, None, True),
        (999, 1, 0, True),
        (50, 50, 0.5, False),
    ],
)
def test_the_limit_and_its_grace(used, rejected, limit, stops):
    problems = [BAD] * rejected + [Problem("0.tar: 8", NO_WORDS)] * 9
    stats = ReadStats.of_shards(used, problems)
    assert (stats.read, bool(stats.limit_error(problems, limit))) == (used + rejected, stops)


def test_a_sample_that_needs_a_flag_stops_unless_a_limit_is_set():
    problems = [Ambiguous("Choose with --flag").at("row 3")]
    ReadStats.of_shards(999, problems).check_limit("data", problems, 0.01)
    with pytest.raises(RaycapError, match="row 3: Choose with --flag"):
        ReadStats.of_shards(999, problems).check_limit("data", problems, None)


def test_a_stop_gives_examples_from_all_through_the_rejects():
    problems = [BAD] * 20 + [Problem("0.tar: 9", "cannot be decoded")] * 10
    with pytest.raises(RaycapError, match=r"(?s)has no image.*cannot be decoded"):
        ReadStats.of_shards(70, problems).check_limit("data", problems, None)


def test_a_stop_says_why_and_lists_the_rejects(tmp_path):
    message = (
        r"(?s)data: 7 of 100 samples \(7\.0%\).*max_rejected=0\.07\..*has no image.*list\.json"
    )
    with (
        pytest.raises(RaycapError, match=message),
        save_rejects_to(Location.of(tmp_path / "list.json")),
    ):
        ReadStats.of_shards(93, [BAD] * 7).check_limit("data", [BAD] * 7, None)
    assert json.loads((tmp_path / "list.json").read_text()) == [vars(BAD)] * 7


def test_damaged_shards_are_left_out_and_whole_ones_read_once(tmp_path, monkeypatch):
    tars = [write_tar(tmp_path / f"data/{key}.tar", plain_samples(key)) for key in "abc"]
    tars[1].write_bytes(tars[1].read_bytes()[:2048])
    found, cache = find_shards(str(tmp_path / "data")), Location.of(tmp_path / "cache")
    kept = drop_damaged_shards(found, cache)
    assert kept.shards == found.shards[::2] and [p.where for p in kept.problems] == [str(tars[1])]
    with pytest.raises(RaycapError, match="no other shard is whole"):
        drop_damaged_shards(find_shards(str(tars[1])), cache)
    monkeypatch.setattr("raycap.data.shards.shard_set.read_shard", None)
    assert drop_damaged_shards(kept, cache) == kept
