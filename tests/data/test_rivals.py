"""A folder with captions in several places: none is lost without a stop."""

import json

import pytest

from raycap.data.readers import discovery
from raycap.errors import RaycapError
from tests.data.test_tables import as_parquet, captions, read
from tests.datasets import image_bytes, write_tar
from tests.delivery.photos import photo

TEXTS = {"1.jpg": "A dog runs.", "2.jpg": "A cat naps."}
EXPECTED = {name: [text] for name, text in TEXTS.items()}
PHOTOS = dict.fromkeys(TEXTS)


def lines(texts, **more):
    return "\n".join(json.dumps({"image": k, "caption": x} | more) for k, x in texts.items())


def csv(texts):
    return "\n".join(["image,caption", *(f"{name},{text}" for name, text in texts.items())])


def sidecars(texts):
    return {name.replace("jpg", "txt"): text for name, text in texts.items()}


def test_places_that_repeat_the_captions_or_hold_none_do_no_harm(tmp_path):
    files = PHOTOS | {"a.jsonl": lines(TEXTS), "export.csv": csv(TEXTS), "sizes.csv": "w,h\n1,2"}
    table = read(tmp_path, files | sidecars({k: x.lower() for k, x in TEXTS.items()}))
    assert (captions(table), table.warnings) == (EXPECTED, [])


OTHER = TEXTS | {"2.jpg": "A kitten."}
HUB = as_parquet([{"image": {"bytes": image_bytes(), "path": None}, "text": "words"}])


@pytest.mark.parametrize(
    ("more", "advice"),
    [
        ({"fixed.csv": csv(OTHER)}, r"give \S+a\.jsonl as DATA.*give \S+fixed\.csv as DATA"),
        ({"more/c.csv": csv({"3.jpg": "A hen."}), "more/3.jpg": None}, "c.csv as DATA, with --im"),
        ({"data/train-00000-of-00001.parquet": HUB}, r"00001\.parquet as DATA"),
        (sidecars(OTHER), "--format txt"),
        ({"captions.csv": "image,en,de\n1.jpg,A wet dog runs,Ein nasser Hund rennt"}, "could both"),
    ],
)
def test_other_captions_stop_with_the_choice(tmp_path, more, advice):
    with pytest.raises(RaycapError, match=advice):
        read(tmp_path, PHOTOS | {"a.jsonl": lines(TEXTS)} | more)
    assert captions(read(tmp_path, {}, "a.jsonl")) == EXPECTED
    assert captions(read(tmp_path, {}, clean=False)) == EXPECTED, "as a stored run reads it"


def test_a_large_json_file_is_judged_by_its_beginning(tmp_path, monkeypatch):
    monkeypatch.setattr(discovery, "_MAX_PROBE_BYTES", 1)
    files = PHOTOS | {"a.jsonl": lines(TEXTS), "x/y/boxes.json": '[{"box": [1, 2]}]'}
    assert captions(read(tmp_path, files)) == EXPECTED
    with pytest.raises(RaycapError, match=r"others in x/y/b\.json"):
        read(tmp_path, {"x/y/b.json": '[{"image": "1.jpg", "caption": "A pup"}]'})


@pytest.mark.parametrize(
    "own", [PHOTOS | sidecars(TEXTS), {k: photo(exif_caption=x) for k, x in TEXTS.items()}]
)
def test_a_models_table_hides_no_persons_captions(tmp_path, own):
    assert captions(read(tmp_path, own | {"out.jsonl": lines(OTHER, calibrated=True)})) == EXPECTED


def test_a_detectors_labels_beside_the_images_are_no_captions(tmp_path):
    with pytest.raises(RaycapError, match="holds no caption file"):
        read(tmp_path, PHOTOS | sidecars(dict.fromkeys(TEXTS, "0 0.5 0.5 0.1 0.1")))


@pytest.mark.parametrize("loose", [{"c.csv": csv(TEXTS)}, sidecars(TEXTS)])
def test_tars_beside_captioned_images(tmp_path, loose):
    write_tar(tmp_path / "images.tar", [("1.jpg", image_bytes())])
    assert captions(read(tmp_path, PHOTOS | loose)) == EXPECTED
    write_tar(tmp_path / "images.tar", [("9.jpg", image_bytes()), ("9.txt", b"A hen.")])
    with pytest.raises(RaycapError, match="--format webdataset"):
        read(tmp_path, {})
