import json
import shutil
from pathlib import Path

from raycap.runs import RunFolder
from tests.datasets import TINY_RUN, as_flags
from tests.tiny_siglip import build_siglip


def test_prepare_drops_a_share_of_the_training_captions(tmp_path, finished, scenes, cli):
    def counts(run):
        blocks = [run.load_index().blocks(split) for split in ("train", "val", "test")]
        return [sum(len(x.parses) for b in some for x in b.read_parsed()) for some in blocks]

    whole = RunFolder.existing(str(finished.path))
    shutil.copytree(Path(whole.cache.path), tmp_path / "cache")
    audit = {"model": str(build_siglip(tmp_path / "siglip", by_hand=False)), "drop": 0.25}
    flags = as_flags(TINY_RUN | {"audit": audit, "resources.encoders": 1})
    status, _, messages = cli("prepare", scenes, "--storage", tmp_path, *flags)
    assert status == 0 and "encoding" not in messages

    run = RunFolder.existing(str(tmp_path / "default"))
    (before, *held_out), (after, *still_held_out) = counts(whole), counts(run)
    assert held_out == still_held_out and 0.2 < 1 - after / before < 0.26
    assert f"data: {before - after} of {before} training captions were dropped" in messages
    assert len(json.loads(run.problems.read_bytes())) == 1 + before - after
