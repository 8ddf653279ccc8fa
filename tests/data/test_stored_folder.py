"""A run that the release at commit 86151c2 began on a folder, which may now read differently."""

import json
import shlex
import shutil
from pathlib import Path

import pytest

import raycap
from raycap.data.shards import find_shards, read_shard
from raycap.errors import RaycapError
from tests.datasets import write_files
from tests.stored_runs import read
from tests.test_stored_86151c2 import STORED, cli, no_ray_or_gpu, project  # noqa: F401


@pytest.fixture
def rows(project):  # noqa: F811
    """The stored shards become those that the run ingested, and their samples its folder."""
    samples = [x for shard in find_shards("shards").shards for x in read_shard(shard)]
    files = {x.entry.file_name: x.image for x in samples}
    write_files(project / "photos", files | {"@eaDir/1.png/SYNOPHOTO_THUMB_M.png": None})
    shutil.move("shards", "storage/cache/shards/0123456789abcdef")
    kept = ("image_id", "file_name", "split", "captions", "paragraphs", "tags")
    return [{name: getattr(x.entry, name) for name in kept} | x.entry.fields for x in samples]


def resume(rows):
    Path("photos/captions.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return raycap.run("photos", recipe="recipes/skeleton.yaml", storage="storage")


def test_it_resumes_if_the_samples_are_the_same(rows):
    assert resume(rows).scores == read(STORED / "storage/skeleton/scores.json")


@pytest.mark.parametrize("rejected", [1, 12])
def test_otherwise_it_prints_a_command_that_goes_on(rows, rejected):
    for row in rows[:rejected]:
        row.update(captions=[], paragraphs=[])
    with pytest.raises(RaycapError, match="go on with the data that it recorded") as stop:
        resume(rows)
    cli(*shlex.split(str(stop.value).splitlines()[-1])[1:])
