"""The page's list of many images, in a real browser."""

import codecs
import re
import time

import pytest
from PIL import Image
from playwright.sync_api import expect
from typer.testing import CliRunner

from raycap import Captioner
from raycap.cli import app
from raycap.config import DataConfig
from raycap.data.readers import open_source
from tests.served import drop, noise
from tests.web.reviewing import (
    HeldRequests,
    box,
    button,
    finished,
    names,
    numbered,
    photos,
    save,
    warns_of_closing,
)

pytestmark = pytest.mark.browser

FORMULA = '=1+1, a "dog"; in Zürich <b>'


def test_a_folder_is_reviewed_and_saved_as_a_dataset(opened, model, tmp_path):
    good = ["a/1.png", "b/1.png", "-2, é.png", "3.png", "out.png"]
    folder = photos(tmp_path / "library", [*good, ".thumbnails/1.png"])
    (folder / "broken.jpg").write_bytes(b"junk")
    (folder / "3.xmp").write_text("")
    expected = dict(zip(good, Captioner.load(model).caption(folder / x for x in good), strict=True))
    opened.get_by_role("radio", name="Many").check()
    with opened.expect_file_chooser() as chooser:
        button(opened, "Add a folder").press("Enter")
    chooser.value.set_files(folder)

    finished(opened, "6 images, 1 failed")
    assert names(opened) == ["broken.jpg", *sorted(good, key=lambda x: expected[x].confidence)]
    expect(box(opened, "broken.jpg")).to_have_accessible_description(re.compile("Not an image"))
    expect(box(opened, "3.png")).to_have_accessible_description(re.compile("uncalibrated"))
    expect(opened.locator("#guide")).to_contain_text("into the folder “library”")
    box(opened, "b/1.png").fill(FORMULA)
    opened.get_by_role("checkbox", name="Keep out.png").uncheck()
    assert warns_of_closing(opened)

    file = folder / "reviewed.csv"
    rows = {row["image"]: row for row in save(opened, file)}
    assert not warns_of_closing(opened)
    assert file.read_bytes().startswith(codecs.BOM_UTF8 + b"image,caption,approved,rejected,")
    assert rows.keys() == {"a/1.png", "b/1.png", "'-2, é.png", "3.png", "out.png"}
    assert [name for name in rows if rows[name]["rejected"]] == ["out.png"]
    assert (rows["b/1.png"]["caption"], rows["b/1.png"]["confidence"]) == (f"'{FORMULA}", "")
    assert float(rows["3.png"]["confidence"]) == pytest.approx(expected["3.png"].confidence)
    inspected = CliRunner().invoke(app, ["inspect", str(file)])
    assert inspected.exit_code == 0 and re.search(r"images: +4 ", inspected.output)
    read = open_source(str(file), DataConfig()).records.values()
    wanted = {name: expected[name].caption for name in good[:-1]} | {"b/1.png": FORMULA}
    assert {one.image.uri: one.entry.captions for one in read} == {
        str(folder / name): [caption] for name, caption in wanted.items()
    }


def test_rows_stay_put_while_someone_types_and_a_late_answer_keeps_the_edit(opened, tmp_path):
    held = HeldRequests(opened)
    drop(opened, [numbered(tmp_path / "photos", 3)])
    routes = held.take(3)
    box(opened, "1.png").press_sequentially("my own")
    for route in routes:
        content = route.request.post_data_buffer
        [number] = [n for n in range(3) if (tmp_path / f"photos/{n}.png").read_bytes() in content]
        confidence = {"confidence": 0.9 - 0.4 * number, "calibrated": True}
        route.fulfill(json={"caption": "a dog", "key": "k"} | confidence)
    finished(opened, "3 images, 1 corrected")
    opened.keyboard.type(" words")
    assert names(opened) == ["0.png", "1.png", "2.png"]
    opened.keyboard.press("Enter")
    expect(box(opened, "2.png")).to_be_focused()
    expect(box(opened, "2.png")).to_have_accessible_description("Confidence 10%")
    button(opened, "Sort").click()
    assert names(opened) == ["2.png", "1.png", "0.png"]
    button(opened, "Undo correction").click()
    expect(box(opened, "1.png")).to_have_value("a dog")
    button(opened, "Redo correction").click()
    expect(box(opened, "1.png")).to_have_value("my own words")


def test_corrections_outlast_new_settings_and_a_reload(opened, server, model, tmp_path):
    drop(opened, [folder := numbered(tmp_path / "photos", 3)])
    finished(opened, "3 images")
    box(opened, "0.png").fill("mine")
    encoded = server[1].batcher.images_encoded
    opened.get_by_role("slider", name="Objects").press("Home")
    finished(opened, re.compile("2 with other settings"))
    button(opened, "Caption 2").click()
    finished(opened, "3 images, 1 corrected")
    [shorter] = Captioner.load(model).caption(folder / "1.png", skeleton_gamma=-4)
    expect(box(opened, "1.png")).to_have_value(shorter.caption)
    assert server[1].batcher.images_encoded == encoded

    asked = []
    opened.once("dialog", lambda dialog: (asked.append(dialog.type), dialog.dismiss()))
    button(opened, "Clear list").click()
    expect(box(opened, "0.png")).to_have_value("mine")
    opened.once("dialog", lambda dialog: (asked.append(dialog.type), dialog.accept()))
    opened.reload()
    expect(opened.locator("#invitation")).to_be_visible()
    drop(opened, [folder])
    expect(box(opened, "0.png")).to_have_value("mine")
    assert asked == ["confirm", "beforeunload"]


def test_few_requests_run_at_once_and_a_busy_server_is_waited_for(opened, tmp_path):
    held = HeldRequests(opened)
    drop(opened, [numbered(tmp_path / "photos", 9)])
    busy, *_ = held.take(6)
    busy.fulfill(status=503, headers={"Retry-After": "1"}, body="busy")
    refused_at = time.monotonic()
    [again] = held.take(1)
    assert time.monotonic() - refused_at > 0.9
    again.continue_()
    held.take(1)
    finished(opened, "Captioning: 1 of 9")
    button(opened, "Stop").click()
    finished(opened, "9 images, 8 not captioned")
    opened.unroute_all(behavior="ignoreErrors")
    button(opened, "Caption 8").click()
    finished(opened, "9 images")


def test_a_failure_of_every_image_stops_the_run_with_its_message(opened, tmp_path):
    opened.get_by_text("Constraints").click()
    box(opened, "Required words").fill("two")
    box(opened, "Banned words").fill("two")
    box(opened, "Banned words").press("Enter")
    drop(opened, [numbered(tmp_path / "photos", 20)])
    expect(opened.get_by_role("alert")).to_contain_text(re.compile("Stopped.*two"))
    finished(opened, re.compile("failed.*not captioned"))
    box(opened, "Required words").fill("")
    box(opened, "Required words").press("Enter")
    button(opened, "Caption 20").click()
    finished(opened, "20 images")
    captions = [row["caption"] for row in save(opened, tmp_path / "reviewed.csv")]
    assert len(captions) == 20 and not any("two" in caption.split() for caption in captions)


def test_files_of_one_name_are_not_confused(opened, tmp_path):
    year = photos(tmp_path / "year", ["may/day/1.png", "june/day/2.png", "june/1.png"])
    drop(opened, [year / "may/day"])
    finished(opened, "1 image")
    box(opened, "1.png").fill("in May")
    drop(opened, [year / "june/day"])
    expect(opened.get_by_role("alert")).to_contain_text("Add the folder that holds both")
    drop(opened, [year / "june/1.png"])
    finished(opened, "2 images, 1 corrected")
    assert sorted(names(opened)) == ["1.png", "day/1.png"]
    drop(opened, [year])
    finished(opened, "3 images, 1 corrected")
    rows = {row["image"]: row["caption"] for row in save(opened, year / "reviewed.csv")}
    assert rows.keys() == {"may/day/1.png", "june/day/2.png", "june/1.png"}
    assert rows["may/day/1.png"] == "in May" != rows["june/1.png"]
    button(opened, "Clear list").click()
    drop(opened, [year / "may/day/1.png", year / "june/1.png"])
    expect(opened.get_by_role("alert")).to_contain_text("1 (1).png may be the browser's name")


def test_a_long_list_on_a_phone_holds_pixels_only_near_the_window(opened, tmp_path):
    drawn = "[...document.querySelectorAll('.row canvas')].map((canvas) => canvas.width > 0)"
    opened.set_viewport_size({"width": 340, "height": 700})
    HeldRequests(opened)
    folder, exif = numbered(tmp_path / "photos", 119), Image.Exif()
    exif[0x0112] = 6  # To be turned a quarter.
    Image.fromarray(noise(0, (600, 1200, 3))).save(folder / "large.jpg", quality=95, exif=exif)
    drop(opened, [folder])  # Chromium lists a folder by the hundred.
    finished(opened, "Captioning: 0 of 120")
    for place, width in ((0, "56"), (119, "180")):
        opened.locator(".row").nth(place).scroll_into_view_if_needed()
        expect(opened.locator(".row canvas").nth(place)).to_have_attribute("width", width)
    assert not any(opened.evaluate(drawn)[:100])
    assert opened.evaluate("document.documentElement.scrollWidth") == 340
    button(opened, "Enlarge large.jpg").press("Enter")
    expect(opened.get_by_role("dialog").get_by_role("img", name="large.jpg")).to_be_visible()
