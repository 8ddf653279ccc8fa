import pyarrow as pa
import pyarrow.parquet as pq

from raycap.batch_captioner import ShardCaptioner
from raycap.config import DecodeConfig
from raycap.data.shards import Shard
from raycap.storage import Location
from tests.served import tiny_model


def test_a_resumed_folder_gives_its_earlier_files_the_newer_columns(tmp_path):
    row = {"shard": "a.tar", "key": "1", "image": "1.png", "caption": "a dog", "error": None}
    row |= {"skeleton": ["dog"], "attributes": [["a"]]}
    pq.write_table(pa.Table.from_pylist([row]), file := tmp_path / "a.parquet")
    model = str(tiny_model("sentence", tmp_path / "model"))
    part = Shard(Location.of(tmp_path / "a.tar")), Location.of(file)
    assert ShardCaptioner(model, DecodeConfig(), False, 1)(part) == {"captioned": 1, "failed": 0}
    added = dict.fromkeys(("confidence", "calibrated", "keywords"))
    assert pq.read_table(file).to_pylist() == [row | added]
