"""Who wrote a sidecar's or a copy's caption, and what follows from that."""

import hashlib
import json
import re
import shutil
import subprocess
import threading

import pytest
from PIL import Image

from raycap.config import DataConfig
from raycap.data.readers import read_drafts
from raycap.data.review import ReviewRow
from raycap.delivery import Delivery, DeliveryOptions, SourceImage, Sources
from raycap.storage import Location
from tests.delivery.photos import (
    RAW_EDITS,
    described,
    packet,
    photo,
    picture,
    snapshot,
    tagged,
    write,
    xmp_of,
)
from tests.delivery.reviewing import change, delete, references, replaced, save, texts

FIRST = "A dog 11 with ball 1."
ALT_TEXT = "Iptc4xmpCore:AltTextAccessibility"


@pytest.fixture
def table(library, caption):
    caption(library, "--out", library.parent / "review.csv")
    return library.parent / "review.csv"


@pytest.mark.parametrize(
    "theirs",
    [
        {"captions/1.txt": b"Ann at home", "captions/2.txt": b"Bo at sea"},
        {"captions.csv": b"image,caption\n1.png,Ann at home\n2.png,Bo at sea"},
        {"1.txt": b"Ann at home", "2.caption": b"Bo at sea"},
        {"1.json": b'{"caption": "Ann at home"}', "2.json": b'{"caption": "Bo at sea"}'},
        {"1.xmp": packet(described("Ann at home")), "2.xmp": packet(described("Bo at sea"))},
        {
            "1.png": photo("PNG", packet(described("Ann at home"))),
            "2.png": photo("PNG", exif_caption="Bo at sea"),
        },
    ],
    ids=["apart", "table", "beside", "json", "xmp", "inside"],
)
@pytest.mark.parametrize("kind", ["txt", "xmp"])
def test_a_model_neither_replaces_nor_hides_nor_joins_people(library, caption, theirs, kind):
    before = snapshot(write(library, theirs))
    status, _, said = caption(library, "--sidecar", kind)
    assert status == 0 and snapshot(library).keys() - before.keys() == {f"3.{kind}"}
    assert re.search(r"Kept a person's words for 2 images.*1\.png.*2\.png", said)
    assert references(library) == {"1.png": ["Ann at home"], "2.png": ["Bo at sea"]}


def test_a_half_labelled_folder_says_once_what_is_left_out(library, caption, cli):
    caption(write(library, {"1.txt": b"Ann at home"}), "--sidecar", "txt")
    printed = cli("inspect", library)[1]
    assert "2 images, such as 2.png, have only a model's caption" in printed
    assert "no usable row" not in printed


def test_a_model_hides_nothing_that_it_could_not_see(tmp_path, caption):
    files = {f"images/{n}.png": picture(10 + n) for n in (1, 2)}
    write(tmp_path, files | {f"captions/{n}.txt": b"Ann at home" for n in (1, 2)})
    caption(tmp_path / "images", "--sidecar", "txt")
    assert list(references(tmp_path).values()) == [["Ann at home"]] * 2


def test_empty_files_and_bare_sidecars_are_filled(library, caption):
    write(library, {"1.txt": b"\xef\xbb\xbf \r\n", "1.xmp": packet(RAW_EDITS), "2.xmp": b""})
    caption(library, "--sidecar", "txt")
    caption(library, "--sidecar", "xmp")
    assert texts(library)["1.txt"] == FIRST and xmp_of(library / "1.xmp")["description"] == [FIRST]
    assert RAW_EDITS in (library / "1.xmp").read_text() and xmp_of(library / "2.xmp")["description"]


@pytest.mark.parametrize("flag", ["txt", "xmp", "copies"])
def test_a_models_caption_follows_the_picture_and_the_settings(library, caption, flag):
    copies = library.parent / "copies"
    flags = ("--copy-to", copies) if flag == "copies" else ("--sidecar", flag)
    folder = copies if flag == "copies" else library

    def drafts():
        records = read_drafts(DataConfig(drafts=str(folder)), [])[0].records
        return [records[name].entry.captions[0] for name in sorted(records)]

    caption(library, *flags)
    (library / "2.png").touch()
    assert "Skipped 3 images" in caption(library, *flags)[2] and caption.count == 3
    write(library, {"1.png": picture(20)})
    caption(library, *flags)
    assert drafts()[0] == "A dog 20 with ball 1." and caption.count == 4
    assert (folder / "1.png").read_bytes()[16:20] == (20).to_bytes(4)
    caption(library, *flags, dial=2)
    assert all(text.endswith("2.") for text in drafts()) and not replaced(folder)


def test_another_model_replaces_the_first_ones_captions(library, caption, monkeypatch):
    caption(library, "--sidecar", "txt")
    monkeypatch.setattr("raycap.models.folder.ModelFolder.checksum", lambda _: "other")
    caption.words = "Other words."
    caption(library, "--sidecar", "txt")
    assert set(texts(library).values()) == {"Other words."}


def test_only_a_change_of_words_makes_a_sidecar_a_persons(library, caption):
    caption.words = "Zoë's dog {width}."
    write(library, {"4.png": picture(14), "5.png": picture(15)})
    caption(library, "--sidecar", "txt")
    saved = {
        "1.txt": "\ufeffZoë's  dog\r\n11. \r\n\r\n".encode(),
        "2.txt": "Zoë's dog 12.".encode("cp1252"),
        "3.txt": "Zoë's dog 13.\nMy own line.".encode(),
        "4.txt": "Zoë's cat 14.".encode(),
        "5.txt": "Zoë's dog 11.".encode(),  # The model wrote that, but for another image.
    }
    assert references(write(library, saved)) == {
        "3.png": ["My own line."],
        "4.png": ["Zoë's cat 14."],
        "5.png": ["Zoë's dog 11."],
    }


def test_authors_are_known_after_moving_renaming_and_sorting(tmp_path, library, caption):
    caption(write(library, {"3.txt": b"Mine"}), "--sidecar", "txt")
    moved = shutil.copytree(library, tmp_path / "all/moved")
    (moved / "best").mkdir()
    for ending in ("png", "txt"):
        (moved / f"1.{ending}").rename(moved / f"best/dog.{ending}")
    assert references(moved.parent) == {"moved/3.png": ["Mine"]} and not references(moved / "best")


def test_xmp_says_who_wrote_it_wherever_it_goes(tmp_path, library, caption):
    caption(library, "--sidecar", "xmp", "--copy-to", copies := tmp_path / "copies")
    for folder in (library, copies):
        shutil.rmtree(folder / ".raycap")
        assert not references(folder)


def test_photo_software_may_rewrite_all_but_the_description(library, caption):
    caption(library, "--sidecar", "xmp")
    rewritten = packet(described(FIRST), tagged("Paris"), RAW_EDITS)
    with_alt_text = packet(described("A dog 12 with ball 1."), described("Mine", ALT_TEXT))
    write(library, {"1.xmp": rewritten, "2.xmp": with_alt_text})
    assert references(library) == {"2.png": ["Mine"]}
    caption(library, "--sidecar", "xmp", dial=2)
    assert xmp_of(library / "1.xmp")["subject"] == ["Paris", "dog", "ball"]
    assert xmp_of(library / "1.xmp")["description"] == ["A dog 11 with ball 2."]
    assert (library / "2.xmp").read_bytes() == with_alt_text


def test_overwrite_keeps_what_it_replaces_and_says_where(library, caption):
    write(library, {"1.xmp": packet(described("Ann at home")), "2.xmp": packet(RAW_EDITS)})
    said = caption(library, "--sidecar", "xmp", "--overwrite")[2]
    assert replaced(library) == ["Ann at home"] and not references(library)
    assert (
        f"1 caption by a person. The old words are kept in {library}/replaced-captions.log" in said
    )


@pytest.mark.parametrize("kind", ["txt", "xmp"])
def test_overwrite_marks_a_models_old_sidecar_that_has_no_stamp(library, caption, kind):
    write(library, {f"1.{kind}": FIRST.encode() if kind == "txt" else packet(described(FIRST))})
    assert references(library) == {"1.png": [FIRST]}
    assert "Wrote the captions of 3" in caption(library, "--sidecar", kind, "--overwrite")[2]
    if kind == "xmp":
        shutil.rmtree(library / ".raycap")
    assert not references(library) and replaced(library) == [FIRST]


def test_a_second_delivery_brings_corrections_and_rejections(library, table, cli, caption):
    command = "deliver", table, "--sidecar", "txt"
    cli(*command)
    assert len(texts(library)) == 3 and not references(library)
    change(table, "library/1.png", caption="Ann's dog.")
    change(table, "library/2.png", rejected="x")
    change(table, "library/3.png", approved="TRUE")
    assert "Removed the rejected captions of 1 image from" in cli(*command)[2]
    assert references(library) == {"1.png": ["Ann's dog."], "3.png": ["A dog 13 with ball 1."]}
    change(table, "library/1.png", caption="Ann's terrier.")
    cli(*command)
    caption(library, "--sidecar", "txt")
    assert texts(library) == {"1.txt": "Ann's terrier.", "3.txt": "A dog 13 with ball 1."}
    assert replaced(library) == ["Ann's dog."]


def test_a_rejection_is_recorded_and_spares_a_persons_words(library, table, cli, caption):
    write(library, {"2.txt": b"Mine"})
    for image in ("library/1.png", "library/2.png", "library/3.png"):
        delete(table, image)
    assert cli("deliver", table, "--sidecar", "txt", "--overwrite")[0] == 0
    assert "Left the rejected captions of 2 images out" in caption(library, "--sidecar", "txt")[2]
    assert texts(library) == {"2.txt": "Mine"} and caption.count == 3


def test_a_correction_of_other_words_is_a_conflict(library, table, cli):
    change(table, "library/1.png", caption="Ann's dog.")
    cli("deliver", table, "--sidecar", "txt")
    other = table.with_name("other.csv")
    other.write_bytes(table.read_bytes().replace(b"Ann's", b"Bo's"))
    said = cli("deliver", other, "--sidecar", "txt")[2]
    assert (
        re.search(r"Conflict: .* 1 image,.*1\.png", said)
        and texts(library)["1.txt"] == "Ann's dog."
    )
    write(library, {"1.txt": b"Edited since."})
    assert "Conflict" in cli("deliver", table, "--sidecar", "txt")[2]
    cli("deliver", table, "--sidecar", "txt", "--overwrite")
    assert texts(library)["1.txt"] == "Ann's dog." and replaced(library) == ["Edited since."]


def test_delivering_a_folder_or_a_bare_table_approves_nothing(tmp_path, library, cli, caption):
    caption(library, "--sidecar", "txt")
    save(bare := tmp_path / "bare.csv", [{"image": "library/1.png", "caption": FIRST}])
    cli("deliver", bare, "--sidecar", "txt")
    cli("deliver", library, "--copy-to", copies := tmp_path / "copies")
    assert not references(library) and not references(copies) and len(snapshot(copies)) == 3


@pytest.mark.parametrize("folder", ["", "captions/"])
def test_an_audits_table_corrects_and_drops_single_lines(tmp_path, library, cli, folder):
    lines = {
        "1.png": ["A cat.", "A dgo.", "A rug."],
        "2.png": ["A boat.", "img src"],
        "3.png": ["A hill."],
    }
    write(
        library, {folder + x.replace("png", "txt"): "\n".join(y).encode() for x, y in lines.items()}
    )
    rows = [
        {"image": image, "caption": text.replace("dgo", "dog"), "existing": text}
        | {"rejected": "yes" * (text == "img src")}
        for image in lines
        for text in lines[image][::-1]
    ]
    save(table := library / "suspects.csv", rows)
    assert references(library) == lines
    assert references(table)["2.png"] == ["A boat."] and "A dog." in references(table)["1.png"]
    assert "Kept rejected words of a person" in cli("deliver", table, "--sidecar", "txt")[2]
    assert references(library) == lines | {"1.png": ["A cat.", "A dog.", "A rug."]}
    cli("deliver", table, "--sidecar", "txt", "--overwrite")
    assert references(library)["2.png"] == ["A boat."] and replaced(library) == [
        "A dgo.",
        "img src",
    ]


@pytest.mark.parametrize("flag", ["xmp", "copies"])
def test_keywords_follow_the_caption(library, table, cli, flag):
    copies = library.parent / "copies"
    flags = ("--copy-to", copies) if flag == "copies" else ("--sidecar", flag)
    write(library, {"1.png": photo("PNG", packet(tagged("Paris")))})
    cli("deliver", table, "--images", library, *flags)
    change(table, "library/1.png", caption="A cat on a rug.")
    change(table, "library/2.png", caption="A cat.", keywords="Tom; pets")
    change(table, "library/3.png", caption="犬が走る")
    cli("deliver", table, "--images", library, *flags)
    files = sorted(copies.glob("*.png") if flag == "copies" else library.glob("*.xmp"))
    found = [xmp_of(file).get("subject") for file in files]
    assert found == [["Paris", "cat", "rug"], ["Tom", "pets"], None]


def test_a_rejection_leaves_the_rest_of_a_sidecar_and_of_a_copy(library, table, cli):
    write(library, {"1.xmp": packet(tagged("Paris"), RAW_EDITS)})
    copies = library.parent / "copies"
    command = "deliver", table, "--images", library, "--sidecar", "xmp", "--copy-to", copies
    cli(*command)
    for image in ("library/1.png", "library/2.png"):
        change(table, image, caption="")
    assert cli(*command)[0] == 0 and not (library / "2.xmp").exists()
    assert xmp_of(library / "1.xmp").keys() == {"subject", "Masks", "about", "Tint"}
    assert xmp_of(library / "1.xmp")["subject"] == ["Paris"] and xmp_of(copies / "1.png") == {
        "about": ""
    }


def test_an_unknown_picture_among_the_copies_is_kept(library, caption):
    copies = write(library.parent / "copies", {"1.png": picture(50)})
    status, _, said = caption(library, "--copy-to", copies)
    assert status == 1 and "is another picture" in said and snapshot(copies)["1.png"] == picture(50)


def test_a_failure_costs_one_image_and_is_named_at_the_end(library, caption):
    (library / "1.txt").mkdir()
    status, _, said = caption(library, "--sidecar", "txt", "--overwrite")
    assert status == 1 and "Errno" not in said and (library / "3.txt").is_file()
    assert said.endswith(f"Failed at 1 image: {library}/1.png.\n")


def test_a_new_image_does_not_take_its_namesakes_caption(library, caption):
    caption(write(library, {"2.txt": b"Mine"}), "--sidecar", "txt")
    write(library, {"1.jpg": picture(21), "2.jpg": picture(22)})
    status, _, said = caption(library, "--sidecar", "txt")
    assert [texts(library)[x] for x in ("1.txt", "1.jpg.txt")] == [FIRST, "A dog 21 with ball 1."]
    assert status == 1 and "2.txt could be its caption or that of 2.png" in said


def test_a_private_sidecar_stays_private(library, caption):
    caption(library, "--sidecar", "txt")
    (library / "1.txt").chmod(0o600)
    caption(library, "--sidecar", "txt", dial=2)
    assert (library / "1.txt").stat().st_mode & 0o777 == 0o600 and "2." in texts(library)["1.txt"]


@pytest.fixture
def with_digest(tmp_path, caption):
    original = photo(iptc={25: b"Paris", 120: b"Ann at home"}, has_digest=True)
    folder = write(tmp_path / "a", {"1.jpg": original})
    caption(folder, "--copy-to", tmp_path / "copies", "--overwrite")
    return tmp_path / "copies/1.jpg"


def test_a_copys_iptc_digest_is_current(with_digest):
    resources = Image.open(with_digest).info["photoshop"]
    assert b"A dog" in resources[0x404]
    assert resources[0x425] == hashlib.md5(resources[0x404]).digest()


@pytest.mark.programs
def test_exiftools_composite_description_is_the_new_one(with_digest):
    command = ["exiftool", "-use", "MWG", "-json", "-Keywords", "-Warning", with_digest]
    [found] = json.loads(subprocess.check_output(command))
    assert found["Keywords"] == ["Paris", "dog", "ball"] and "Warning" not in found


def test_two_deliveries_at_once_lose_no_words(tmp_path):
    folder = write(tmp_path / "a", {f"{n}.png": picture(9) for n in range(70)})
    images = [SourceImage(x.name, x.name, x.name, Location.of(x)) for x in folder.iterdir()]

    def deliver(who):
        with Delivery(DeliveryOptions(sidecar="txt", overwrite=True)) as delivery:
            delivery.check(Sources(images, [], []))
            for image in images:
                delivery.outputs[0].write(image, [ReviewRow(image.name, f"{who} {image.name}")])

    threads = [threading.Thread(target=deliver, args=(who,)) for who in ("Ann", "Bo")]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    everything = [f"{who} {image.name}" for who in ("Ann", "Bo") for image in images]
    assert sorted([*texts(folder).values(), *replaced(folder)]) == sorted(everything)


def test_a_damaged_record_stops_the_reader(library, caption, cli):
    caption(library, "--sidecar", "txt")
    record = library / ".raycap/authors.jsonl"
    record.write_bytes(b"\xef\xbb\xbf" + record.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert not references(library)
    whole = record.read_bytes()
    for damaged in (whole[:-20], whole.replace(b'"3.png"', b"7")):
        record.write_bytes(damaged)
        status, _, said = cli("inspect", library)
        assert status == 1 and f"{record}: says which captions a model wrote" in said
