"""The sidecars and folders that other programs make."""

import json
import os

import pytest

from raycap.data.listing import list_files
from raycap.errors import RaycapError
from raycap.storage import Location
from tests.data.test_tables import captions, read
from tests.datasets import write_files
from tests.delivery.photos import RAW_EDITS, described, packet, photo, write

LONG = "Screenshot_2021-03-04-10-11-12-345_com.example.app"


def test_sidecars_with_additions_cut_names_and_copy_numbers(tmp_path):
    sidecars = {
        "a.JPG": "a.JPG.supplemental-metadata",
        "a(1).JPG": "a.JPG.supplemental-metadata(1)",
        "b.jpg": "b.jpg",
        "b(2).jpg": "b.jpg(2)",
        "c (1).jpg": "c (1).jpg",
        "PXL_20210304_101112345.PORTRAIT.jpg": "PXL_20210304_101112345.PORTRAIT.jpg.supplement",
        f"{LONG}.jpg": LONG[:46],
    }
    files = {f"{x}.json": json.dumps({"description": f"Of {k}"}) for k, x in sidecars.items()}
    files |= dict.fromkeys([*sidecars, "a-edited.JPG", "b-edited.jpg"])
    table = read(
        tmp_path, files | {"metadata.json": '{"title": "Trip", "description": "Our trip"}'}
    )
    assert captions(table) == {name: [f"Of {name}"] for name in sidecars} and not table.problems


def test_a_text_of_a_missing_image_goes_to_no_other(tmp_path):
    files = {"a.jpg": None, "a.txt": "x", "b.jpg": None, "b.txt": "y"}
    table = read(tmp_path, files | {"cat.jpg": None, "cat.sleeping.txt": "z"})
    assert list(table.records) == ["a.jpg", "b.jpg"] and len(table.problems) == 2


def test_two_images_of_one_stem_may_each_have_a_text(tmp_path):
    table = read(tmp_path, {"1.jpg": None, "1.png": None, "1.jpg.txt": "a dog", "1.txt": "a cat"})
    assert captions(table) == {"1.jpg": ["a dog"], "1.png": ["a cat"]}


def test_short_texts_tell_their_code_page_together(tmp_path):
    texts = ["Собака бежит по зелёной траве возле дома", "Кошка спит на тёплом окне", "Дом"] * 4
    files = {f"{n:02}.txt": text.encode("cp1251") for n, text in enumerate(texts)}
    table = read(tmp_path, files | {name.replace("txt", "jpg"): None for name in files})
    assert list(captions(table).values()) == [[text] for text in texts]


def test_an_xmp_file_without_a_description_hides_no_other(tmp_path):
    files = {"1.jpg": photo(), "1.jpg.xmp": packet(RAW_EDITS), "1.xmp": packet(described("A dog"))}
    assert captions(read(write(tmp_path, files), {})) == {"1.jpg": ["A dog"]}


def test_what_firmware_writes_is_no_caption(tmp_path):
    presets = ["qrf", "night_V2", "ACME TRAILCAM 4", "My lovely photo", *["Made with love"] * 3]
    people = ["Sunset", "Our dog Max", "A blurred photo"]
    files = {f"{n}.jpg": photo(exif_caption=text) for n, text in enumerate(people + presets)}
    files |= {f"x{n}.jpg": photo(xmp=packet(described("beach"))) for n in range(3)}
    table = read(write(tmp_path, files), {})
    assert list(captions(table).values()) == [[text] for text in people + ["beach"] * 3]


def test_what_a_nas_or_a_system_leaves_is_not_listed(tmp_path):
    litter = ["@eaDir/a.jpg/S.jpg", "x/@Recycle/b.jpg", "#recycle/b.jpg", "$RECYCLE.BIN/c/d.jpg"]
    litter += [".@__thumb/s100a.jpg", "previews/a.jpg/small.jpg", "My Previews.lrdata/1.jpg"]
    own = ["#dogs/1.jpg", "@anna/1.jpg", "a.jpg"]
    listing = list_files(Location.of(write_files(tmp_path, dict.fromkeys(litter + own))))
    assert [file.relative_to(listing.root) for file in listing.visible()] == own


def test_a_closed_folder_counts_towards_the_limit(tmp_path, monkeypatch):
    for name in ("shut", "lost+found"):
        (tmp_path / name).mkdir()
    # By os.access, as chmod closes nothing to root.
    monkeypatch.setattr(os, "access", lambda path, _: not str(path).endswith(("shut", "found")))
    files = {"open/1.jpg": None, "open/1.txt": "a dog"}
    with pytest.raises(RaycapError, match=r"permission to read \S+shut\. .*max_rejected=0\.5"):
        read(tmp_path, files)
    assert len(read(tmp_path, files, max_rejected=0.5).records) == 1
