"""A review over several sittings in a real browser, with the commands that come between them."""

import csv
import os
import re
import shutil

import pytest
from playwright.sync_api import expect

from tests.served import drop
from tests.tiny_siglip import build_siglip
from tests.web.reviewing import (
    HeldRequests,
    box,
    button,
    check,
    command,
    finished,
    names,
    numbered,
    photos,
    row,
    save,
    warns_of_closing,
)

pytestmark = pytest.mark.browser

MARKUP = '=Zoë\'s <img src=x>; "dog"'


def sidecars(folder):
    return {file.stem: file.read_text().strip() for file in folder.glob("*.txt")}


def deliver(table):
    return command("deliver", table, "--sidecar", "txt")


def resave_as_german_excel(file, change):
    with file.open(encoding="utf-8-sig", newline="") as text:
        rows = list(csv.DictReader(text))
    for cells in rows:
        change(cells)
        cells["confidence"] = cells["confidence"].replace(".", ",")
    with file.open("w", encoding="cp1252", newline="") as text:
        writer = csv.DictWriter(text, list(rows[0]), delimiter=";")
        writer.writeheader()
        writer.writerows(rows)


def test_two_sittings_and_two_deliveries(opened, visit, tmp_path):
    folder = numbered(tmp_path / "library/photos", 5)
    drop(opened, [folder])
    finished(opened, "5 images")
    approved = box(opened, "1.png").input_value()
    box(opened, "0.png").fill(MARKUP)
    check(opened, "Approve", "1.png").check()
    check(opened, "Keep", "2.png").uncheck()
    opened.get_by_role("slider", name="Objects").press("Home")
    opened.close()

    page = visit()
    expect(page.locator("#resume")).to_contain_text("your review of 3 captions")
    expect(page.get_by_role("slider", name="Objects")).to_have_value("-4")
    drop(page, [folder.parent])
    finished(page, "5 images, 1 approved, 1 corrected, 1 rejected")
    expect(box(page, "photos/0.png")).to_have_value(MARKUP)
    expect(box(page, "photos/1.png")).to_have_value(approved)
    short = box(page, "photos/3.png").input_value()
    assert len(short) < len(approved)
    save(page, table := folder.parent / "reviewed.csv")
    assert deliver(table).exit_code == 0
    assert sidecars(folder).keys() == {"0", "1", "3", "4"}
    assert (sidecars(folder)["0"], sidecars(folder)["1"]) == (MARKUP, approved)
    page.close()

    page = visit()
    drop(page, [folder.parent])
    finished(page, "5 images, 2 by a person, 1 rejected")
    expect(row(page, "photos/0.png")).to_contain_text("A person's, in 0.txt")
    expect(check(page, "Approve", "photos/3.png")).not_to_be_checked()
    box(page, "photos/0.png").fill("second thoughts")
    box(page, "photos/3.png").fill("a new correction")
    expect(row(page, "photos/3.png")).to_contain_text(f"A model's, in 3.txt: {short}")
    check(page, "Keep", "photos/4.png").uncheck()
    save(page, table)
    assert deliver(table).exit_code == 0
    assert sidecars(folder) == {"0": "second thoughts", "1": approved, "3": "a new correction"}
    assert page.locator("main img").count() == 0


def test_decisions_follow_the_picture_and_not_its_name(opened, visit, tmp_path):
    folder = numbered(tmp_path / "photos", 3)
    shutil.copy(folder / "2.png", folder / "twin.png")
    drop(opened, [folder])
    finished(opened, "4 images")
    box(opened, "0.png").fill("of the first picture")
    box(opened, "1.png").fill("of the second picture")
    check(opened, "Keep", "twin.png").uncheck()
    opened.close()
    photos(folder, ["0.png"], seed=9)
    (folder / "1.png").rename(folder / "renamed.png")
    os.utime(folder / "twin.png", (1, 1))

    drop(page := visit(), [folder])
    finished(page, "4 images, 1 corrected, 1 rejected, 1 to settle")
    expect(box(page, "renamed.png")).to_have_value("of the second picture")
    expect(check(page, "Keep", "2.png")).to_be_checked()
    expect(row(page, "0.png")).to_contain_text("Set aside: of the first picture")
    saved = {one["image"]: one for one in save(page, tmp_path / "reviewed.csv")}["0.png"]
    assert saved["caption"] == saved["draft"] != saved["set_aside"] == "of the first picture"


def test_two_tabs_share_their_work_and_neither_erases_the_others(opened, visit, tmp_path):
    folder, other = numbered(tmp_path / "photos", 3), visit()
    for tab in (opened, other):
        drop(tab, [folder])
        finished(tab, "3 images")
    box(opened, "0.png").fill("from one tab")
    box(other, "1.png").fill("from the other")
    expect(box(opened, "1.png")).to_have_value("from the other")
    expect(box(other, "0.png")).to_have_value("from one tab")
    other.once("dialog", lambda dialog: dialog.accept())
    button(other, "Clear list").click()
    drop(other, [folder])
    finished(other, "3 images, 2 corrected")


@pytest.mark.parametrize("fault", ["full", "blocked"])
def test_a_store_that_keeps_nothing_is_reported(page, visit, tmp_path, fault):
    fill = """for (let size = 1 << 23, key = 0; size; )
        try { localStorage.setItem(key++, "x".repeat(size)) } catch { size >>= 1 }"""
    block = """for (const name of ["localStorage", "sessionStorage"])
        Object.defineProperty(window, name, { get() { throw new DOMException("denied") } })"""
    page.add_init_script(fill if fault == "full" else block)
    drop(visit(page), [numbered(tmp_path / "photos", 2)])
    finished(page, "2 images")
    box(page, "0.png").fill("mine")
    expect(page.get_by_role("alert")).to_contain_text("cannot keep your review")
    assert warns_of_closing(page)
    assert "mine" in [one["caption"] for one in save(page, tmp_path / "reviewed.csv")]
    expect(page.get_by_role("alert")).to_have_count(0)


def test_a_table_that_a_spreadsheet_saved_is_loaded_before_or_after_its_photos(
    opened, visit, tmp_path
):
    def change(cells):
        cells["note"] = f"about {cells['image']}"
        if cells["image"] == "1.png":
            cells["caption"] = "Käse, später geändert"
        if cells["image"] == "2.png":
            cells["approved"] = "WAHR"

    drop(opened, [folder := numbered(tmp_path / "photos", 4)])
    finished(opened, "4 images")
    box(opened, "0.png").fill(MARKUP)
    box(opened, "1.png").fill("changed again later")
    check(opened, "Keep", "3.png").uncheck()
    save(opened, table := tmp_path / "reviewed.csv")
    resave_as_german_excel(table, change)
    box(opened, "0.png").fill("newer than the table")
    drop(opened, [table])
    finished(opened, "4 images, 1 approved, 2 corrected, 1 rejected")
    expect(box(opened, "0.png")).to_have_value("newer than the table")
    expect(box(opened, "1.png")).to_have_value("Käse, später geändert")
    opened.evaluate("localStorage.clear()")
    opened.close()

    drop(page := visit(), [table])
    finished(page, "4 images (4 not added), 1 approved, 2 corrected, 1 rejected")
    photos(folder, ["2.png"], seed=9)
    drop(page, [folder])
    finished(page, "4 images, 2 corrected, 1 rejected")
    expect(row(page, "2.png")).to_contain_text("The picture has changed")
    saved = {one["image"]: one for one in save(page, table)}
    assert (saved["0.png"]["caption"], saved["0.png"]["note"]) == (f"'{MARKUP}", "about 0.png")
    assert not saved["2.png"]["approved"]


def test_the_table_of_the_caption_command_is_approved_all_at_once(opened, server, model, tmp_path):
    folder = numbered(tmp_path / "photos", 3)
    command("caption", model, folder, "--out", folder / "drafts.csv", "--ban", "two")
    lines = (folder / "drafts.csv").read_text().splitlines(keepends=True)
    (folder / "drafts.csv").write_text("".join(x for x in lines if not x.startswith("2.png")))
    held = HeldRequests(opened)
    drop(opened, [folder])
    finished(opened, "3 images, 1 rejected")
    assert held.routes == []
    for label, tally in [("Approve all", "2 approved, "), ("Undo approval", "")]:
        button(opened, label).click()
        finished(opened, f"3 images, {tally}1 rejected")
    button(opened, "Approve all").click()
    opened.get_by_role("slider", name="Objects").press("Home")
    expect(button(opened, "Caption")).to_be_disabled()
    saved = [one for one in save(opened, tmp_path / "reviewed.csv") if one["approved"]]
    assert len(saved) == 2 and not any("two" in one["caption"].split() for one in saved)


def test_existing_captions_are_shown_and_only_a_correction_replaces_them(opened, model, tmp_path):
    source = numbered(tmp_path / "source", 5)
    (source / "0.txt").write_text("inside the photo")
    command("deliver", source, "--copy-to", folder := tmp_path / "photos")
    command("caption", model, source / "1.png", "--copy-to", folder, "--ban", "two")
    for name in ("2.png", "3.png", "4.png"):
        shutil.copy(source / name, folder)
    (folder / "2.txt").write_text("in a sidecar")
    (folder / "3.txt").write_text("to be corrected")
    (folder / "captions.csv").write_text("image,caption\n4.png,in a table\n")
    drop(opened, [folder])
    finished(opened, "5 images, 4 by a person")
    for name, place in [("0.png", "the photo"), ("2.png", "2.txt"), ("4.png", "captions.csv")]:
        expect(row(opened, name)).to_contain_text(f"A person's, in {place}")
        expect(row(opened, name)).to_contain_text(re.compile("The model's: .*two"))
    expect(row(opened, "1.png")).to_contain_text("A model's, in the photo")
    button(opened, "Approve all").click()
    expect(box(opened, "0.png")).to_have_value("inside the photo")
    button(row(opened, "3.png"), "Use").click()
    box(opened, "2.png").fill("mine")
    (folder / "2.txt").write_text("a colleague's, meanwhile")
    drop(opened, [folder])
    finished(opened, "5 images, 1 approved, 2 by a person, 1 corrected, 1 to settle")
    save(opened, table := folder / "reviewed.csv")
    deliver(table)
    assert sidecars(folder)["2"] == "a colleague's, meanwhile"
    assert sidecars(folder)["3"] == box(opened, "3.png").input_value() != "to be corrected"
    button(opened, "Replace with mine").click()
    save(opened, table)
    deliver(table)
    assert sidecars(folder)["2"] == "mine"


def test_a_partial_save_says_so_and_a_repaired_file_is_tried_again(opened, tmp_path):
    (folder := numbered(tmp_path / "photos", 3)).joinpath("0.png").write_bytes(b"junk")
    held = HeldRequests(opened)
    drop(opened, [folder])
    routes = sorted(held.take(3), key=lambda route: len(route.request.post_data_buffer))
    for route in routes[:2]:
        route.continue_()
    finished(opened, "Captioning: 2 of 3")
    assert len(save(opened, tmp_path / "reviewed.csv")) == 1
    expect(opened.locator("#saved")).to_contain_text("partial: it lacks 2 images")
    routes[2].continue_()
    opened.unroute_all()
    finished(opened, "3 images, 1 failed")
    drop(opened, [photos(folder, ["0.png"]) / "0.png"])
    finished(opened, "3 images")
    assert len(save(opened, tmp_path / "reviewed.csv")) == 3
    expect(opened.locator("#saved")).to_have_text("Saved 3 captions as reviewed.csv.")


def test_an_audits_suspects_are_corrected_or_dropped_in_the_list(opened, tmp_path):
    folder, siglip = numbered(tmp_path / "photos", 2), build_siglip(tmp_path / "siglip")
    (folder / "0.txt").write_text("A red wall\nA red stock photo\n")
    (folder / "1.txt").write_text("A red wall\nA red wall at www.example.com\n")
    command("audit", folder, "--out", folder / "suspects.csv", "--set", f"audit.model={siglip}")
    with (folder / "suspects.csv").open(encoding="utf-8-sig") as file:
        ranked = [one["image"] for one in csv.DictReader(file)]
    drop(opened, [folder])
    finished(opened, "2 images, 4 by a person")
    assert names(opened) == ranked
    stock, address = (
        opened.locator(".row", has_text=f"Audit: {reason}") for reason in ("stock", "a web address")
    )
    address.get_by_role("checkbox", name="Keep").uncheck()
    stock.get_by_role("textbox").fill("A painted wall")
    save(opened, table := folder / "reviewed.csv")
    assert re.search(r"captions: +3\n", command("inspect", table).output)
    deliver(table)
    assert sidecars(folder)["0"] == "A red wall\nA painted wall"
