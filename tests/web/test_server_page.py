"""The page in a real browser."""

import base64
import io
import json
import shutil

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from raycap import Captioner
from tests.served import noise, png, serving, tiny_model

pytestmark = pytest.mark.browser

IMAGE = png(noise(0))
MARKUP = "<img src=x>"
QUIET_CHROMIUM = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None)
    assert program, "These tests need Chromium on PATH."
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET_CHROMIUM)


@pytest.fixture
def page(browser):
    page, errors = browser.new_page(), []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda line: "Security Policy" in line.text and errors.append(line.text))
    yield page
    page.close()
    assert errors == []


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
    with serving(model) as (url, engine):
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
        assert engine.images_encoded == 1
        engine.cache.clear()  # As when another replica answers.
        page.get_by_role("button", name="Reset").click()
        assert shows(IMAGE) != plain and engine.images_encoded == 2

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
        assert engine.images_encoded > 2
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
    with serving(model) as (url, _):
        page.goto(url)
        upload(page, IMAGE)
        expect(page.locator("#caption")).to_have_text(
            Captioner.load(model).caption(IMAGE)[0].caption
        )
    expect(page.get_by_role("slider")).to_have_accessible_name("Length")
    expect(page.locator("#hint:visible, #legend:visible, #caption [role]")).to_have_count(0)
    page.get_by_role("slider").press("End")
    expect(page.get_by_role("alert")).to_have_text("The server cannot be reached.")
