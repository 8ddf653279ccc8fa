import io

import numpy as np
import pytest
from PIL import Image

from raycap.config import EncoderConfig
from raycap.data.images import pixels
from raycap.errors import RaycapError
from raycap.models.folder import ModelFolder
from raycap.storage import Location
from raycap.web.attention import AttentionFiles, Explainer, text_spans
from raycap.web.overlay import picture, spotlight
from tests.datasets import image_bytes, noise_bytes
from tests.web.tiny_runs import KINDS, MARKUP, make_run, write_data


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("attention")
    data = write_data(folder / "photos", test_images=1)
    kinds = ("skeleton", "post-word", "flat", "no-attention", "paragraph")
    return {k: ModelFolder(make_run(data, folder, k, KINDS[k], scored=False).model) for k in kinds}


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
    explainer = Explainer(models[kind], models[kind].decoding().updated(skeleton_gamma=3))
    features = explainer.encode(noise_bytes(0))
    shown, decoded = explainer.explain(features), explainer.caption(features)
    assert [step.caption.parts.skeleton[0] for step in shown.steps] == decoded.parts.skeleton
    assert np.array_equal([step.maps[used] for step in shown.steps], decoded.attention)
    assert not np.allclose(*shown.steps[0].maps.values())
    pairs = [tuple(settings.values()) for settings, _ in shown.dial_examples]
    assert pairs == [(-1, -1), (1.5, -1), (-1, 1.5), (1.5, 1.5)]
    assert (
        shown.dial_examples[1][1].parts
        == explainer.caption(features, skeleton_gamma=1.5, attribute_gamma=-1).parts
    )


def test_a_paragraph_has_a_step_for_each_sentence(models):
    explainer = Explainer(
        models["paragraph"], models["paragraph"].decoding().updated(stop_threshold=1)
    )
    features = explainer.encode(noise_bytes(0))
    shown, decoded = explainer.explain(features), explainer.caption(features)
    assert (
        len(shown.steps) > 1 and [s.caption.parts for s in shown.steps] == decoded.parts.sentences()
    )
    stops = np.array(decoded.parts.skeleton) == "."
    assert np.array_equal([step.maps["topic"] for step in shown.steps], decoded.attention[stops])
    assert " ".join(text for text, _ in text_spans(shown.caption)) == decoded.parts.text()


@pytest.mark.parametrize("kind", ["skeleton", "flat", "no-attention", "paragraph"])
def test_every_kind_of_model_gives_a_picture(models, kind, tmp_path):
    files = AttentionFiles(models[kind], Location.of(tmp_path / "new"), models[kind].decoding())
    sheet = np.asarray(Image.open(files.write("a.png", image_bytes((1, 2, 3))).path))
    assert (sheet == (1, 2, 3)).all(-1).any()
    assert (len(sheet) > 500) == (kind != "no-attention")


def test_file_names_are_safe_distinct_and_repeatable(models, tmp_path):
    files = AttentionFiles(models["flat"], Location.of(tmp_path / "out"), models["flat"].decoding())
    names = [
        "a/1.jpg",
        "b/1.jpg",
        "a/1.png",
        "../../up.png",
        f"{MARKUP}\n\udc80",
        "\U00020000" * 300,
        "",
    ]
    written = [files.write(name, image_bytes()) for name in names]
    written.append(files.write(names[0], image_bytes("blue")))
    assert sorted(written) == Location.of(tmp_path).files()
    assert all(file.parent == files.folder for file in written)
    assert files.write(names[0], image_bytes()) == written[0]


def test_a_file_in_place_of_the_folder_is_refused(models, tmp_path):
    (file := Location.of(tmp_path) / "file").write_bytes(b"mine")
    with pytest.raises(RaycapError, match="is a file"):
        AttentionFiles(models["flat"], file, models["flat"].decoding())
