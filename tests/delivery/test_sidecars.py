import pytest

from raycap.data.xmp import alt_text
from tests.datasets import plain_samples, write_images, write_tar
from tests.delivery.photos import (
    RAW_EDITS,
    described,
    packet,
    photo,
    snapshot,
    tagged,
    write,
    xmp_of,
)
from tests.permissions import closed


def test_text_files_hold_one_line_and_resume(cli, model, photos, script, monkeypatch):
    monkeypatch.setattr("raycap.captioner.BATCH_SIZE", 1)
    before, script.stop_at = snapshot(photos), 1
    assert cli("caption", model, photos, "--sidecar", "txt")[0] == 130
    script.stop_at = None
    status, _, said = cli("caption", model, photos, "--sidecar", "txt")
    assert status == 0 and script.calls == 3 and "Skipped 1 image " in said
    assert snapshot(photos) == before | {
        "1.txt": b"=A dog, 'runs'.\n",
        "=2.txt": 'Zoë\'s "café" <b>&\n'.encode(),
        "sub/é 3.txt": b"'-A cat sleeps.\n",
    }


def test_xmp_holds_any_text(cli, model, photos, script):
    script.captions = ['lang="de" <a>&amp;]]>\x1b\ufffe犬']
    cli("caption", model, photos, "--sidecar", "xmp")
    text = ['lang="de" <a>&amp;]]>  犬']
    fields = {"description": text, "AltTextAccessibility": text, "subject": ["dog", "red ball"]}
    assert xmp_of(photos / "1.xmp") == fields | {"about": ""}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("é" * 250, "é" * 250),
        ("A dog runs. " * 30, ("A dog runs. " * 20).strip()),
        ("Mr. " + "word " * 60, "Mr. " + "word " * 48 + "word…"),
        ("犬" * 300, "犬" * 249 + "…"),
    ],
    ids=["fits", "sentences", "words", "no spaces"],
)
def test_alt_text_keeps_to_its_limit(text, expected):
    assert alt_text(text) == expected and len(expected) <= 250


@pytest.mark.parametrize("name", ["1.xmp", "1.XMP", "1.jpg.xmp"])
def test_a_sidecar_is_kept_and_with_overwrite_its_other_fields(tmp_path, cli, model, script, name):
    mine = packet(described("Mine", en="Mine", de="Meins"), tagged("Dog"), RAW_EDITS)
    before = snapshot(folder := write(tmp_path / "a", {"1.jpg": photo(), name: mine}))
    cli("caption", model, folder, "--sidecar", "xmp")
    assert snapshot(folder) == before and script.calls == 0
    cli("caption", model, folder, "--sidecar", "xmp", "--overwrite")
    found, text = xmp_of(folder / name), script.captions[0]
    assert found["description"] == [text, text, "Meins"] and found["subject"] == ["Dog", "red ball"]
    assert (found["Tint"], found["about"]) == ("+5", "uuid:1")
    assert RAW_EDITS in (folder / name).read_text() and snapshot(folder).keys() == before.keys()


def test_a_sidecar_without_a_description_gets_one(tmp_path, cli, model, script):
    edits, mine = packet(RAW_EDITS), packet(described("Mine"))
    files = {"1.jpg.xmp": edits, "2.jpg.xmp": edits, "2.xmp": mine}
    folder = write(tmp_path / "a", files | {"1.jpg": photo(), "2.jpg": photo()})
    before = snapshot(folder)
    cli("caption", model, folder, "--sidecar", "xmp")
    assert xmp_of(folder / "1.jpg.xmp")["description"] == script.captions[:1]
    assert RAW_EDITS in (folder / "1.jpg.xmp").read_text()
    assert snapshot(folder) | {"1.jpg.xmp": before["1.jpg.xmp"]} == before


def test_a_damaged_sidecar_survives_overwrite(cli, model, photos):
    write(photos, {"1.xmp": b"<x:xmpmeta"})
    status, _, said = cli("caption", model, photos, "--sidecar", "xmp", "--overwrite")
    assert status == 1 and "1.xmp: its XMP is not valid XML" in said
    assert (photos / "1.xmp").read_bytes() == b"<x:xmpmeta" and (photos / "=2.xmp").exists()


def test_a_sidecar_hides_nothing_in_the_photo(tmp_path, cli, model, script):
    files = {"1.jpg": photo(exif_caption="Ann at home"), "2.jpg": photo(iptc={25: b"Paris"})}
    cli("caption", model, folder := write(tmp_path / "a", files), "--sidecar", "xmp")
    assert not (folder / "1.xmp").exists() and script.calls == 1
    assert xmp_of(folder / "2.xmp")["subject"] == ["Paris", "dog", "red ball"]


def test_images_of_one_stem_get_a_sidecar_each(tmp_path, cli, model, script):
    write_images(folder := tmp_path / "a", ["1.jpg", "1.png"])
    cli("caption", model, folder / "1.jpg", "--sidecar", "txt")
    said = cli("caption", model, folder, "--sidecar", "txt")[2]
    assert sorted(snapshot(folder)) == ["1.jpg", "1.jpg.txt", "1.png", "1.png.txt"]
    assert script.calls == 2 and "differ only in their extension" in said


def test_shards_are_refused_before_the_model_loads(tmp_path, cli):
    shard = write_tar(tmp_path / "0.tar", plain_samples("a"))
    status, _, said = cli("caption", "no-model", shard, "--sidecar", "txt")
    assert status == 1 and "0.tar: images inside a shard" in said


def test_a_read_only_folder_costs_no_captioning(cli, model, photos, script):
    (photos / "sub").chmod(0o555)
    with closed():
        status, _, said = cli("caption", model, photos, "--sidecar", "txt")
    assert status == 1 and "sub is no folder that can be written to. Use --copy-to" in said
    assert script.calls == 2 and (photos / "1.txt").exists()


def test_min_confidence_holds_for_every_output(tmp_path, cli, model, photos, script):
    flags = "--sidecar", "txt", "--copy-to", tmp_path / "copies", "--min-confidence", 0.03
    cli("caption", model, photos, *flags)
    assert [x.name for x in photos.rglob("*.txt")] == ["é 3.txt"]
    assert list(snapshot(tmp_path / "copies")) == ["sub/é 3.png"]
