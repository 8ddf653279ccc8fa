from raycap.runs import RunFolder
from raycap.runs.pruning import keeping_cache, prune_cache
from raycap.storage import Location
from tests.test_stored_86151c2 import STORED


def test_pruning_on_s3_leaves_what_a_run_uses_and_yields_to_a_start(bucket, monkeypatch):
    monkeypatch.setattr("raycap.storage.lock.HEARTBEAT_SECONDS", 0.2)
    stored, storage = Location.of(STORED / "storage"), bucket / "runs"
    (stored / "cache").copy_folder(storage / "cache")
    for name in ("run.json", "config.yaml"):
        (stored / "skeleton" / name).copy_to(storage / "skeleton" / name)
    with keeping_cache(storage / "cache"):
        assert prune_cache(storage) is None
    assert prune_cache(storage)
    index = RunFolder(storage / "skeleton").load_index()
    assert index.blocks("val")[0].read().parsed
    assert (storage / "cache/encoders").children() == [index.encoder]
