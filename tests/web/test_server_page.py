"""The page in a real browser."""

import base64
import io
import json
from urllib.parse import quote

import numpy as np
import pillow_heif
import pytest
from PIL import Image
from playwright.sync_api import expect

from raycap import Captioner
from raycap.models.folder import ModelFolder
from raycap.storage import Location
from raycap.web.dials import MeasuredDials, save_dials
from tests.served import drop, noise, png, serving, tiny_model

pytestmark = pytest.mark.browser

IMAGE = png(noise(0))
MARKUP = "<img src=x>"


def measured(model, **ranges):
    save_dials(ModelFolder(Location.of(model)), MeasuredDials(images=1, ranges=ranges))
    return model


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = tiny_model("sentence", tmp_path_factory.mktemp("run") / "model")
    with serving(measured(model, skeleton_gamma=(-3, 2), attribute_gamma=(-3, 0.9))) as served:
        yield served


def upload(page, content, name="photo.png"):
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Choose a file").press("Enter")
    chooser.value.set_files({"name": name, "mimeType": "image/png", "buffer": content})


def canvas_file(page, selector):
    address = page.locator(selector).first.evaluate("canvas => canvas.toDataURL()")
    return base64.b64decode(address.partition(",")[2])


def canvas_pixels(page, selector):
    return np.asarray(Image.open(io.BytesIO(canvas_file(page, selector))).convert("RGBA"))


def test_upload_sliders_words_and_drawing(page, tmp_path):
    model = tiny_model("paragraph", tmp_path / "model")
    vocabularies = json.loads((model / "vocabularies.json").read_text())
    (model / "vocabularies.json").write_text(json.dumps(vocabularies).replace("dog", MARKUP))
    captioner, caption, asked = Captioner.load(model), page.locator("#caption"), []

    def shows(image, **settings):
        expect(page.locator("#answer")).to_have_attribute("aria-busy", "false")
        expect(caption).to_have_text(text := captioner.caption(image, **settings)[0].caption)
        return text

    page.on("request", lambda request: asked.append(request.url))
    with serving(measured(model, skeleton_gamma=(-4, 2), attribute_gamma=(-4, 2))) as (
        url,
        service,
    ):
        page.goto(url)
        upload(page, b"junk")
        expect(page.get_by_role("alert")).to_contain_text("Not an image")
        upload(page, IMAGE, f"{MARKUP}.png")
        tuned = shows(IMAGE)
        assert MARKUP in tuned and page.locator("main img").count() == 0
        expect(page.locator("#file-name")).to_have_text(f"{MARKUP}.png")

        page.get_by_role("slider", name="Detail").press("Home")
        assert shows(IMAGE, attribute_gamma=-4) != tuned
        page.get_by_role("slider", name="Objects").press("Home")
        plain = shows(IMAGE, attribute_gamma=-4, skeleton_gamma=-4)
        assert service.batcher.images_encoded == 1
        service.feature_cache.clear()  # As when another replica answers.
        page.get_by_role("button", name="Reset").click()
        assert shows(IMAGE) != plain and service.batcher.images_encoded == 2

        page.evaluate("speechSynthesis.speak = said => { window.said = said.text }; null")
        page.get_by_role("button", name="Read aloud").press("Enter")
        assert page.evaluate("window.said") == tuned
        page.mouse.move(0, 0)
        page.keyboard.press("Tab")
        page.keyboard.press("ArrowRight")
        expect(page.locator(".phrase").nth(1)).to_have_class("phrase lit")
        expect(page.locator(".attention.shown")).to_have_count(1)

        page.get_by_role("radio", name="Draw").check()
        sketch = page.locator("#sketch")
        sketch.drag_to(sketch, source_position={"x": 9, "y": 9}, target_position={"x": 99, "y": 99})
        page.get_by_role("radio", name="red").check()
        for key in ["Space", "Shift+ArrowRight", "Shift+ArrowDown", "Space"]:
            sketch.press(key)
        colours = set(map(tuple, canvas_pixels(page, "#sketch")[::4, ::4, :3].reshape(-1, 3)))
        assert {(0x11, 0x11, 0x11), (0xCF, 0x13, 0x22)} < colours
        shows(canvas_file(page, "#sketch"))
        assert service.batcher.images_encoded > 2
        page.get_by_role("button", name="Clear").click()
        expect(caption).to_be_hidden()
    assert all(address.startswith(url) for address in asked)


def test_attention_lies_where_the_encoder_saw_it_on_an_upright_photo(page, tmp_path):
    def looking_top_right(route):
        found = route.fetch().json()
        maps = [[[0, 1], [0, 0]]] * len(found["skeleton"])
        route.fulfill(json=found | {"attention": {"box": [0.25, 0.25, 0.75, 0.75], "maps": maps}})

    lying, exif = io.BytesIO(), Image.Exif()
    exif[0x0112] = 6  # To be turned a quarter.
    Image.fromarray(noise(0, (40, 80, 3))).save(lying, "JPEG", exif=exif)
    page.route("**/caption?*", looking_top_right)
    page.set_viewport_size({"width": 340, "height": 700})
    with serving(tiny_model("sentence", tmp_path / "model")) as (url, _):
        page.goto(url)
        upload(page, lying.getvalue())
        expect(page.locator("#photo")).to_be_visible()
        page.locator(".phrase").first.hover()
    photo = page.locator("#photo").bounding_box()
    assert photo == page.locator(".attention.shown").bounding_box()
    assert photo["height"] == pytest.approx(2 * photo["width"], abs=1)
    shade = canvas_pixels(page, ".attention.shown")[:, :, 3]
    rows, columns = np.array((shade < 30).nonzero()) / len(shade)
    assert 0.25 <= rows.min() < rows.max() < 0.5 < columns.min() < columns.max() <= 0.75
    assert page.evaluate("document.documentElement.scrollWidth") == 340


def test_a_flat_model_without_attention_shows_only_what_it_has(page, tmp_path):
    model = tiny_model("plain", tmp_path / "model")
    with serving(measured(model, skeleton_gamma=(-2, 2))) as (url, _):
        page.goto(url)
        upload(page, IMAGE)
        expect(page.locator("#caption")).to_have_text(
            Captioner.load(model).caption(IMAGE)[0].caption
        )
    expect(page.get_by_role("slider")).to_have_accessible_name("Length")
    expect(page.locator("#hint:visible, #legend:visible, #caption [role]")).to_have_count(0)
    page.get_by_role("slider").press("End")
    expect(page.get_by_role("alert")).to_have_text("The server cannot be reached.")


def test_what_is_no_image_is_named_for_what_it_is(opened, tmp_path):
    alert = opened.get_by_role("alert")
    drop(opened, items=[{"mimeType": "text/uri-list", "data": f"{opened.url}page/icon.svg"}])
    expect(alert).to_contain_text("That is a link")
    drop(opened, [tmp_path / "gone.png"])
    expect(alert).to_contain_text("moved, changed or deleted")
    upload(opened, b"")
    expect(alert).to_have_text("The file is empty.")
    expect(opened.locator("#drop")).to_be_visible()


def test_constraints_are_typed_or_pasted_and_their_refusal_is_shown(opened):
    upload(opened, IMAGE)
    expect(opened.locator("#caption")).to_contain_text("two")
    expect(opened.locator("#confidence")).to_contain_text("uncalibrated")
    opened.locator("summary").press("Enter")
    banned, required = (opened.get_by_label(f"{kind} words") for kind in ("Banned", "Required"))
    banned.fill("two")
    for key in ("Control+a", "Control+c", "Enter"):
        banned.press(key)
    expect(opened.locator("#caption")).not_to_contain_text("two")
    required.press("Control+v")
    expect(opened.get_by_role("alert")).to_have_count(0)
    required.press("Enter")
    expect(opened.get_by_role("alert")).to_contain_text("two")
    opened.reload()
    expect(required).to_have_value("two")


def test_a_file_that_is_deleted_once_chosen_can_still_be_sent_again(opened, server, tmp_path):
    (file := tmp_path / "photo.png").write_bytes(IMAGE)
    drop(opened, [file])
    expect(opened.locator("#caption")).to_be_visible()
    first = opened.locator("#caption").inner_text()
    file.unlink()
    server[1].feature_cache.clear()
    opened.get_by_role("slider", name="Objects").press("Home")
    expect(opened.locator("#caption")).not_to_have_text(first)
    expect(opened.locator("#caption")).not_to_be_empty()


@pytest.mark.parametrize("kind", ["tiff", "heic"])
def test_a_format_that_the_browser_cannot_draw_is_shown(opened, kind):
    file, image = io.BytesIO(), Image.new("RGB", (128, 64), (200, 30, 30))
    if kind == "heic":
        pillow_heif.from_pillow(image).save(file)
    else:
        image.save(file, kind)
    upload(opened, file.getvalue(), f"scan.{kind}")
    expect(opened.locator("#photo")).to_be_visible()
    expect(opened.locator(".glance").first).to_be_visible()
    shown = canvas_pixels(opened, "#photo")
    assert shown.shape[1] == 2 * shown.shape[0]
    assert shown[9, 9, :3] == pytest.approx((200, 30, 30), abs=6)


def test_an_answer_that_never_comes_does_not_hold_up_the_next_picture(opened):
    opened.route("**/caption?*", lambda route: None, times=1)
    with opened.expect_request("**/caption?*") as held:
        upload(opened, IMAGE)
    upload(opened, png(noise(1)))
    expect(opened.locator("#caption")).to_be_visible()
    assert "ABORTED" in held.value.failure


def test_sliders_span_the_measured_range_and_say_when_they_do_nothing(opened):
    upload(opened, IMAGE)
    expect(opened.locator("#caption")).to_be_visible()
    expect(opened.get_by_role("slider", name="Detail")).to_have_accessible_description(
        "at its fullest"
    )
    objects = opened.get_by_role("slider", name="Objects")
    objects.press("End")
    expect(objects).to_have_value("2")
    expect(objects).to_have_accessible_description("no change here")
    objects.press("Home")
    expect(objects).to_have_accessible_description("")


def test_the_sliders_of_a_model_that_was_never_measured_or_tuned(page, tmp_path):
    with serving(tiny_model("sentence", tmp_path / "model")) as (url, _):
        page.goto(url)
        objects = page.get_by_role("slider", name="Objects")
        expect(objects).to_have_attribute("aria-valuetext", "γ 1.00 (default)")
        objects.press("End")
        with page.expect_response("**/dials/*") as answer:
            upload(page, IMAGE)
        most = answer.value.json()["skeleton_gamma"]["max"]
        assert most < 4
        expect(objects).to_have_value(f"{most:g}")


@pytest.mark.parametrize("size", [(390, 844), (1280, 800)])
def test_all_of_a_long_caption_shows(opened, size):
    def lengthened(route):
        found = route.fetch().json()
        for part in (found, "skeleton"), (found, "attributes"), (found["attention"], "maps"):
            part[0][part[1]] *= 8
        route.fulfill(json=found | {"caption": " ".join([found["caption"]] * 8)})

    opened.set_viewport_size({"width": size[0], "height": size[1]})
    opened.route("**/caption?*", lengthened)
    upload(opened, IMAGE)
    expect(opened.locator(".phrase").nth(31)).to_be_in_viewport(ratio=0.99)
    assert opened.locator("#answer").evaluate("box => box.scrollHeight <= box.clientHeight")
    assert opened.evaluate("document.documentElement.scrollWidth") == size[0]


def test_undo_works_wherever_the_focus_is_and_a_drawing_outlasts_a_visit_elsewhere(opened):
    opened.get_by_role("radio", name="Draw").check()
    blank, sketch = canvas_file(opened, "#sketch"), opened.locator("#sketch")
    sketch.drag_to(sketch, source_position={"x": 9, "y": 9}, target_position={"x": 99, "y": 99})
    drawn = canvas_file(opened, "#sketch")
    opened.get_by_role("button", name="Clear").click()
    assert canvas_file(opened, "#sketch") == blank != drawn
    opened.keyboard.press("Control+z")
    assert canvas_file(opened, "#sketch") == drawn
    sketch.click()
    opened.get_by_role("radio", name="red").click()
    opened.keyboard.press("Control+z")
    assert canvas_file(opened, "#sketch") == drawn

    with opened.expect_popup():
        opened.get_by_role("link", name="API").click()
    opened.goto(f"{opened.url}openapi.json")
    opened.go_back()
    expect(opened.locator("#caption")).to_be_visible()
    assert sketch.is_visible() and canvas_file(opened, "#sketch") == drawn


def test_one_undo_takes_one_stroke_from_a_restored_drawing(opened):
    opened.get_by_role("radio", name="Draw").check()
    opened.locator("#sketch").click(position={"x": 20, "y": 20})
    first = canvas_file(opened, "#sketch")
    opened.locator("#sketch").click(position={"x": 90, "y": 90})
    opened.reload()
    opened.get_by_role("button", name="Undo").click()
    assert canvas_file(opened, "#sketch") == first


@pytest.mark.parametrize("mode", ["Draw", "Many"])
def test_nothing_overlaps_on_a_phone_that_lies_on_its_side(opened, mode):
    opened.set_viewport_size({"width": 844, "height": 390})
    opened.get_by_role("radio", name=mode).check()
    edge = opened.locator("#result").bounding_box()["x"]
    boxes = [one.bounding_box() for one in opened.locator("#source .bar > :visible").all()]
    assert len(boxes) > 3 and all(box["x"] + box["width"] <= edge for box in boxes)
    assert opened.evaluate("document.documentElement.scrollWidth") == 844
    assert opened.locator("#sketch").evaluate("one => one.getBoundingClientRect().bottom") <= 390


def test_a_refusal_names_its_field_by_the_label_on_the_page(opened):
    upload(opened, IMAGE)
    opened.locator("summary").press("Enter")
    opened.get_by_label("Most characters").fill("abc")
    opened.keyboard.press("Enter")
    expect(opened.get_by_role("alert")).to_have_text(
        "Most characters: 'abc' is not a whole number from 1 to 10,000."
    )
    opened.get_by_label("Most characters").fill("")
    opened.context.grant_permissions(["clipboard-write"])
    opened.evaluate("navigator.clipboard.writeText('a\\nb\\r\\nc\\nd\\ne\\n')")
    opened.get_by_label("Required words").press("Control+v")
    opened.keyboard.press("Enter")
    expect(opened.get_by_role("alert")).to_contain_text("Required words: 5 words")


def test_the_token_comes_from_the_link_or_is_asked_for(page, model):
    with serving(model, token=(token := "open+sesame/1")) as (url, _):
        page.goto(url)
        upload(page, IMAGE)
        for typed, message in [("wrông€", "Enter the server's token"), (token, "does not accept")]:
            expect(page.get_by_role("alert")).to_contain_text(message)
            page.get_by_label("Token").fill(typed)
            page.keyboard.press("Enter")
        expect(page.locator("#caption")).to_be_visible()
        page.evaluate("localStorage.clear()")
        linked = page.context.new_page()
        linked.goto(f"{url}/#token={quote(token, safe='')}")
        expect(linked.get_by_role("slider")).to_have_count(2)
        assert linked.url == f"{url}/"
