import pyarrow as pa
import pyarrow.parquet as pq

from tests.datasets import image_bytes, plain_samples, write_table, write_tar
from tests.delivery.photos import snapshot, write, xmp_of

FROM_THE_PAGE = (
    "\ufeffimage,caption,confidence\r\n1.png,A brown dog runs on the grass.,0.5\r\n"
    "'=2.png,'-A cat.,0.1\r\n"
).encode()


def test_the_pages_table_becomes_sidecars(tmp_path, cli, photos):
    table = write(tmp_path / "downloads", {"captions.csv": FROM_THE_PAGE}) / "captions.csv"
    write(photos, {"1.txt": b"Mine"})
    command = "deliver", table, "--images", photos, "--sidecar"
    status, printed, said = cli(*command, "txt")
    assert status == 0 and "of 1 image" in printed and "other words for 1 image," in said
    assert [(photos / x).read_text() for x in ("1.txt", "=2.txt")] == ["Mine", "-A cat.\n"]
    cli(*command, "txt", "--overwrite")
    assert (photos / "1.txt").read_text() == "A brown dog runs on the grass.\n"
    cli(*command, "xmp")
    assert xmp_of(photos / "1.xmp")["subject"] == ["dog", "grass"]


def test_a_corrected_table_becomes_copies(tmp_path, cli, model, photos, script):
    script.captions = ["A dog with a red ball."]
    cli("caption", model, photos, "--out", table := tmp_path / "a.csv")
    table.write_bytes(table.read_bytes().replace(b"A dog", b"A cat", 1))
    copies = tmp_path / "copies"
    status, _, _ = cli("deliver", table, "--images", photos, "--copy-to", copies)
    assert status == 0 and snapshot(copies).keys() == snapshot(photos).keys()
    assert xmp_of(copies / "1.png")["description"] == ["A cat with a red ball."]
    assert xmp_of(copies / "1.png")["subject"] == ["cat", "ball"]
    assert "among the originals" in cli("deliver", table, "--copy-to", photos, "--overwrite")[2]


def test_every_caption_gets_a_line_and_a_missing_image_an_error(tmp_path, cli):
    (write_table(tmp_path, 2) / "images/1.png").unlink()
    status, _, said = cli("deliver", tmp_path, "--sidecar", "txt")
    assert status == 1 and "the image images/1.png is not under" in said
    assert (tmp_path / "images/0.txt").read_text() == "A dog number 0.\na red boat\n"


def test_images_in_shards_and_parquet_get_copies_and_no_sidecars(tmp_path, cli):
    shard, table = write_tar(tmp_path / "0.tar", plain_samples("a")), tmp_path / "a.parquet"
    pq.write_table(pa.table({"image": [image_bytes()], "text": ["A red square."]}), table)
    for data, text in [(shard, "a picture of a"), (table, "A red square.")]:
        assert "can have no sidecars" in cli("deliver", data, "--sidecar", "xmp")[2]
        assert cli("deliver", data, "--copy-to", copies := tmp_path / data.stem)[0] == 0
        assert [xmp_of(file)["description"] for file in copies.glob("*.png")] == [[text]]


def test_an_output_must_be_named(tmp_path, cli):
    assert cli("deliver", tmp_path)[0] == 2
