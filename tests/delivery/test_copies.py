import json
import shutil
import subprocess

import pytest
from PIL import Image, IptcImagePlugin

from raycap.storage import Location, location
from tests import servers
from tests.datasets import image_bytes, write_images, write_tar
from tests.delivery.photos import (
    ICC,
    RAW_EDITS,
    described,
    packet,
    photo,
    pixels,
    snapshot,
    tagged,
    write,
    xmp_of,
)

KINDS = {"1.jpg": "JPEG", "a/2.png": "PNG", "a/b/3.webp": "WEBP", "4.tif": "TIFF"}


@pytest.fixture
def originals(tmp_path):
    xmp = packet(tagged("Paris"), RAW_EDITS)
    return write(tmp_path / "originals", {name: photo(kind, xmp) for name, kind in KINDS.items()})


def test_copies_keep_the_tree_the_pixels_and_other_metadata(
    tmp_path, cli, model, originals, script
):
    before, copies, script.captions = snapshot(originals), tmp_path / "copies", ["Zoë <b>&"]
    for _ in range(2):
        assert cli("caption", model, originals, "--copy-to", copies)[0] == 0
    assert snapshot(originals) == before and snapshot(copies).keys() == KINDS.keys()
    assert script.calls == 4
    for name in KINDS:
        assert pixels(copies / name) == pixels(originals / name)
        assert xmp_of(copies / name) == xmp_of(originals / name) | {
            "description": ["Zoë <b>&"],
            "AltTextAccessibility": ["Zoë <b>&"],
            "subject": ["Paris", "dog", "red ball"],
        }
        with Image.open(copies / name) as image:
            assert image.info["icc_profile"] == ICC and image.getexif()[315] == "Ann"
            assert image.format != "PNG" or image.info["parameters"] == "a prompt"
    assert (copies / "1.jpg").read_bytes().endswith(before["1.jpg"].partition(b"\xff\xda")[2])


@pytest.mark.programs
def test_exiftool_reads_copies_and_sidecars(tmp_path, cli, model, originals, script):
    assert shutil.which("exiftool"), "ExifTool is missing. Install libimage-exiftool-perl."

    def tags(folder):
        command = ["exiftool", "-json", "-recurse", "-G1", "-validate", "-all", "."]
        found = json.loads(subprocess.check_output(command, cwd=folder))
        return {one["SourceFile"]: one for one in found}

    script.captions = [text := "Zoë's <b>& 犬 runs. " * 14 + "End."]
    before = tags(originals)
    cli("caption", model, originals, "--copy-to", tmp_path / "copies", "--sidecar", "xmp")
    copies = tags(tmp_path / "copies")
    sidecars = [one for name, one in tags(originals).items() if name not in before]
    assert len(sidecars) == len(copies) == 4
    for one in (*sidecars, *copies.values()):
        assert one["XMP-dc:Description"] == text
        assert one["XMP-iptcCore:AltTextAccessibility"] == text[: 13 * 19 - 1]
        assert one["XMP-dc:Subject"] == ["Paris", "dog", "red ball"]
    assert {one["ExifTool:Validate"] for one in sidecars} == {"OK"}
    moved = ("System:", "ExifTool:", "File:ExifByteOrder", "IFD0:StripOffsets", "XMP-dc:Subject")
    for name, old in before.items():
        kept = {tag: value for tag, value in old.items() if not tag.startswith(moved)}
        assert kept.items() <= copies[name].items()


@pytest.mark.parametrize(
    "metadata",
    [
        {"xmp": packet(described("Ann at home"))},
        {"xmp": packet(described("Ann at home", "Iptc4xmpCore:AltTextAccessibility"))},
        {"exif_caption": "Ann at home"},
        {"iptc": {120: b"Ann at home"}},
    ],
    ids=["xmp", "alt text", "exif", "iptc"],
)
def test_a_persons_caption_is_replaced_only_with_overwrite(tmp_path, cli, model, script, metadata):
    folder, copies = write(tmp_path / "a", {"1.jpg": photo(**metadata)}), tmp_path / "copies"
    cli("caption", model, folder, "--copy-to", copies)
    assert snapshot(copies) == snapshot(folder) and script.calls == 0
    cli("caption", model, folder, "--copy-to", copies, "--overwrite")
    assert xmp_of(copies / "1.jpg")["description"] == script.captions[:1]
    with Image.open(copies / "1.jpg") as image:
        assert not image.getexif().get(270)
        iptc = IptcImagePlugin.getiptcinfo(image) or {}
    assert iptc.get((2, 120)) == (script.captions[0].encode() if "iptc" in metadata else None)


def test_a_cameras_default_goes_and_a_programs_data_stays(tmp_path, cli, model, script):
    files = {
        "1.jpg": photo(exif_caption="OLYMPUS DIGITAL CAMERA   "),
        "2.tif": photo("TIFF", exif_caption="ImageJ=1.53\nunit=um"),
    }
    cli("caption", model, write(tmp_path / "a", files), "--copy-to", copies := tmp_path / "copies")
    assert [xmp_of(copies / name)["description"][0] for name in files] == script.captions[:2]
    assert [Image.open(copies / x).getexif()[270] for x in files] == ["", "ImageJ=1.53\nunit=um"]


def test_what_cannot_hold_a_caption_is_reported(tmp_path, cli, model, script):
    files = {
        "1.gif": image_bytes(kind="GIF"),
        "2.jpg": image_bytes(kind="BMP"),
        "3.tif": photo("TIFF", pages=6),
        "4.jpg": photo(xmp=b"<broken"),
        "5.tif": photo("TIFF", pages=2),
    }
    folder, copies = write(tmp_path / "a", files), tmp_path / "copies"
    status, _, said = cli("caption", model, folder, "--copy-to", copies)
    assert status == 1 and list(snapshot(copies)) == ["5.tif"]
    assert pixels(copies / "5.tif") == pixels(folder / "5.tif")
    for cause in ("1.gif: only JPEG", "2.jpg: only JPEG", "its 6 pages", "4.jpg: its XMP is not"):
        assert cause in said


@pytest.mark.parametrize(
    ("source", "target"),
    [("photos", "photos"), ("photos", "photos/new"), ("photos", "link"), ("photos/1.png", "link")],
)
def test_copies_never_land_among_the_originals(tmp_path, cli, photos, source, target):
    (tmp_path / "link").symlink_to(photos)
    flags = "--copy-to", tmp_path / target, "--overwrite"
    status, _, said = cli("caption", "no-model", tmp_path / source, *flags)
    assert status == 1 and f"among the originals in {photos}" in said


def test_several_folders_keep_their_names(tmp_path, cli, model):
    write_images(tmp_path, ["a/1.png", "b/1.png"])
    cli("caption", model, tmp_path / "a", tmp_path / "b/1.png", "--copy-to", tmp_path / "copies")
    assert sorted(snapshot(tmp_path / "copies")) == ["a/1.png", "b/1.png"]


def test_a_shards_images_are_copied_but_not_out_of_the_folder(tmp_path, cli, model):
    members = [("a.png", image_bytes()), ("b.png", image_bytes())]
    shard = write_tar(tmp_path / "0.tar", [*members, ("b.json", b'{"file_name": "../b.png"}')])
    status, _, said = cli("caption", model, shard, "--copy-to", tmp_path / "copies")
    assert status == 1 and "its name leads out" in said
    assert sorted(snapshot(tmp_path)) == ["0.tar", "copies/a.png"]


def test_every_output_works_and_resumes_on_s3(cli, model, script, monkeypatch, request):
    request.addfinalizer(location._remote_store.cache_clear)
    with servers.moto() as url:
        for name, value in servers.aws_environment(url).items():
            monkeypatch.setenv(name, value)
        bucket = Location.of(servers.new_bucket(url))
        (bucket / "photos/1.jpg").write_bytes(photo())
        flags = "--sidecar", "xmp", "--copy-to", bucket / "copies", "--out", bucket / "a.parquet"
        assert [cli("caption", model, bucket / "photos", *flags)[0] for _ in "12"] == [0, 0]
        for data in ("photos", "copies", "a.parquet"):
            listed = json.loads(cli("inspect", bucket / data, "--list")[1])
            assert listed["captions"] == script.captions[:1] and script.calls == 1
