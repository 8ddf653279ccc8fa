import pyarrow as pa
import pyarrow.parquet as pq

from raycap.commands.caption_shards import CaptionShard, OutputPart
from raycap.data.shards import Shard
from raycap.models.folder import ModelFolder
from raycap.runtime import Pool
from raycap.storage import Location
from tests.served import tiny_model


def test_a_resumed_folder_gives_its_earlier_files_the_newer_columns(tmp_path):
    row = {"shard": "a.tar", "key": "1", "image": "1.png", "caption": "a dog", "error": None}
    row |= {"skeleton": ["dog"], "attributes": [["a"]]}
    pq.write_table(pa.Table.from_pylist([row]), file := tmp_path / "a.parquet")
    model = ModelFolder(Location.of(tiny_model("sentence", tmp_path / "model")))
    part = OutputPart(Shard(Location.of(tmp_path / "a.tar")), Location.of(file))
    assert CaptionShard(model, {}, Pool(1, 1, 0, 1))(part) == {"captioned": 1, "failed": 0}
    added = dict.fromkeys(("confidence", "calibrated", "keywords"))
    assert pq.read_table(file).to_pylist() == [row | added]
