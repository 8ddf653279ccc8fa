import io
import json

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from raycap.cli import app
from raycap.config import EncoderConfig
from raycap.data.images import pixels
from raycap.errors import RaycapError
from raycap.models.folder import ModelFolder
from raycap.runs.loading import load_model
from raycap.storage import Location
from raycap.web.attention import explain, picture, save_sheet, spotlight, text_spans
from tests.datasets import image_bytes, noise_bytes
from tests.web.tiny_runs import KINDS, MARKUP, make_run, write_data


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("attention")
    data = write_data(folder / "photos", test_images=1)
    kinds = ("skeleton", "post-word", "flat", "no-attention", "paragraph")
    return {k: ModelFolder(make_run(data, folder, k, KINDS[k], scored=False).model) for k in kinds}


def explained(folder, **settings):
    """The explanation of some noise, and a function that captions it with further settings."""
    encoder, model, tuned, _ = load_model(folder.place.uri, "cpu")
    features = encoder.encode([encoder.transform(noise_bytes(0))])
    chosen = tuned.updated(**settings)

    def caption(**more):
        return model.generate_best(features, chosen.updated(**more))[0]

    return explain(model, features, chosen), caption


def draw(folder, image, pictures):
    arguments = ["caption", folder.place.uri, str(image), "--attention", str(pictures), "--json"]
    return CliRunner().invoke(app, arguments)


@pytest.mark.parametrize("resize", [None, 96])
@pytest.mark.parametrize("orientation", [1, 6])
def test_a_cell_is_lit_where_the_encoder_saw_it(resize, orientation):
    encoder, file, exif = EncoderConfig(size=64, resize=resize), io.BytesIO(), Image.Exif()
    exif[0x0112] = orientation
    ramps = np.stack([*np.meshgrid(np.linspace(0, 255, 300), np.linspace(0, 255, 150))], axis=-1)
    # Red and green tell each pixel's place in the file.
    coded = Image.fromarray(np.pad(ramps, [(0, 0), (0, 0), (0, 1)]).astype(np.uint8))
    coded.save(file, "PNG", exif=exif)
    cells = pixels(file.getvalue(), encoder).reshape(4, 16, 4, 16, 3).mean((1, 3)).reshape(16, 3)
    shown = picture(file.getvalue(), 300)
    assert shown.size == ((300, 150) if orientation == 1 else (150, 300))
    for cell in (5, 6, 9):
        white = Image.new("RGB", shown.size, "white")
        light = np.asarray(spotlight(white, np.eye(16)[cell], encoder))[..., 0]
        assert np.allclose(np.asarray(shown)[light > 200].mean(0), cells[cell], atol=3)


def test_a_cropped_border_stays_dark_and_a_sliver_is_drawn():
    encoder, even = EncoderConfig(size=64, resize=128), np.full(4, 0.25)
    light = np.asarray(spotlight(Image.new("RGB", (80, 40), "white"), even, encoder))[..., 0] > 200
    assert light[10:30, 20:60].all() and light.sum() == 20 * 40
    assert spotlight(picture(image_bytes(size=(900, 1)), 64), even, encoder).size == (64, 1)


@pytest.mark.parametrize(("kind", "used"), [("skeleton", "pre-word"), ("post-word", "post-word")])
def test_one_of_the_two_maps_is_the_one_that_the_model_used(models, kind, used):
    shown, caption = explained(models[kind], skeleton_gamma=3)
    decoded = caption()
    assert [step.caption.parts.skeleton[0] for step in shown.steps] == decoded.parts.skeleton
    assert np.array_equal([step.maps[used] for step in shown.steps], decoded.attention)
    assert not np.allclose(*shown.steps[0].maps.values())
    pairs = [tuple(settings.values()) for settings, _ in shown.dial_examples]
    assert pairs == [(-1, -1), (1.5, -1), (-1, 1.5), (1.5, 1.5)]
    assert shown.dial_examples[1][1].parts == caption(skeleton_gamma=1.5, attribute_gamma=-1).parts


def test_a_paragraph_has_a_step_for_each_sentence(models):
    shown, caption = explained(models["paragraph"], stop_threshold=1)
    decoded = caption()
    assert (
        len(shown.steps) > 1 and [s.caption.parts for s in shown.steps] == decoded.parts.sentences()
    )
    stops = np.array(decoded.parts.skeleton) == "."
    assert np.array_equal([step.maps["topic"] for step in shown.steps], decoded.attention[stops])
    assert " ".join(text for text, _ in text_spans(shown.caption)) == decoded.text


@pytest.mark.parametrize("kind", ["skeleton", "flat", "no-attention", "paragraph"])
def test_every_kind_of_model_gives_a_picture(models, kind, tmp_path):
    (image := tmp_path / "a.png").write_bytes(image_bytes((1, 2, 3)))
    line = json.loads(draw(models[kind], image, tmp_path / "new").stdout)
    sheet = np.asarray(Image.open(line["attention"]))
    assert (sheet == (1, 2, 3)).all(-1).any()
    assert (len(sheet) > 500) == (kind != "no-attention")


def test_file_names_are_safe_distinct_and_repeatable(models, tmp_path):
    folder, (shown, _) = Location.of(tmp_path / "out"), explained(models["flat"])

    def write(name, content):
        return save_sheet(folder, name, content, shown, EncoderConfig())

    names = [
        "a/1.jpg",
        "b/1.jpg",
        "a/1.png",
        "../../up.png",
        f"{MARKUP}\n\udc80",
        "\U00020000" * 300,
        "",
    ]
    written = [write(name, image_bytes()) for name in names]
    written.append(write(names[0], image_bytes("blue")))
    assert sorted(written) == Location.of(tmp_path).files()
    assert all(file.parent == folder for file in written)
    assert write(names[0], image_bytes()) == written[0]


def test_a_file_in_place_of_the_folder_is_refused(models, tmp_path):
    (image := tmp_path / "a.png").write_bytes(image_bytes())
    error = draw(models["flat"], image, image).exception
    assert isinstance(error, RaycapError) and "is a file" in str(error)
