"""Which files make a sample, and which hold its captions: the same in a tar and in a folder."""

import json

import pytest

from raycap.cli.inspect import inspect_dataset
from raycap.config import DataConfig
from raycap.data.shards import Shard, read_shard
from raycap.errors import RaycapError
from raycap.storage import Location
from tests.data.test_shards import outline
from tests.datasets import image_bytes, write_files, write_tar

KEYS = ("k1", "k2")
IMAGE = object()


def inspected(folder, parts, packed=True, **settings):
    def content(value, key):
        if value is IMAGE:
            return image_bytes((200 * KEYS.index(key), 0, 0))
        if isinstance(value, bytes):
            return value
        return (value if isinstance(value, str) else json.dumps(value)).encode()

    files = {f"{key}.{name}": content(parts[name], key) for key in KEYS for name in sorted(parts)}
    write_tar(folder / "0.tar", files.items()) if packed else write_files(folder, files)
    return inspect_dataset(str(folder), DataConfig(**settings))


def first(folder, parts, packed=True, **settings):
    found = inspected(folder, parts, packed, **settings)
    assert len(found.entries) == 2 and not found.problems
    return found.entries[0].file_name.removeprefix("k1."), found.entries[0].captions


@pytest.mark.parametrize(
    ("parts", "image"),
    [
        ({"jpg": IMAGE, "txt": "a dog", "boxes.json": [1], "ocr.txt": "STOP", "cls": "3"}, "jpg"),
        ({"jpg": IMAGE, "canny.png": IMAGE, "txt": "a dog"}, "jpg"),
        ({"jpg": IMAGE, "blip2.txt": "a dog", "url.txt": "http://x.invalid/a"}, "jpg"),
        ({"jpg": IMAGE, "cap": "a dog", "caption.npy": b"\x93NUMPY\0"}, "jpg"),
        ({"jpg": IMAGE, "captions.json": ["a dog"]}, "jpg"),
        ({"jpg": IMAGE, "detail.json": {"llava_caption": "a dog"}}, "jpg"),
        ({"input": IMAGE, "txt": "a dog"}, "input"),
        ({"front.png": IMAGE, "depth.png": IMAGE, "txt": "a dog"}, "front.png"),
        ({"rgb.png": IMAGE, "ir.png": IMAGE, "json": {"caption": "a dog"}}, "rgb.png"),
        ({"front.png": IMAGE, "front.json": {"f": 2}, "caption.txt": "a dog"}, "front.png"),
    ],
)
def test_members_of_unknown_names(tmp_path, parts, image):
    assert first(tmp_path, parts) == (image, ["a dog"])


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize(
    "parts",
    [
        {"txt": "", "caption": "a dog"},
        {"txt": "a dog", "jpg.txt": " \n"},
        {"txt": "a dog", "json": ""},
        {"txt": "A dog.", "json": {"caption": "a dog"}},
        {"txt": "\n", "json": {"description": "a dog"}},
        {"txt": "junk", "json": {"captions": [{"text": "junk", "spam": 1}, {"text": "a dog"}]}},
        {"json": {"question": "What is this?", "answer": "a dog"}},
        {"en.txt": "a dog"},
    ],
)
def test_texts_that_are_empty_or_agree(tmp_path, parts, packed):
    assert first(tmp_path, parts | {"jpg": IMAGE}, packed) == ("jpg", ["a dog"])


CHAT = [{"from": "human", "value": "<image>\nIs there a dog?"}, {"from": "gpt", "value": "Yes"}]


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize(
    ("parts", "choice", "caption"),
    [
        ({"txt": "a cat", "json": {"caption": "a dog"}}, "txt", "a cat"),
        ({"txt": "a cat", "json": {"caption": "a dog"}}, "caption", "a dog"),
        ({"caption": "a cat", "json": {"caption": "a dog"}}, ".caption", "a cat"),
        ({"txt": "dog, solo", "caption": "a dog"}, "caption", "a dog"),
        ({"txt": "a cat", "jpg.txt": "a dog"}, "jpg.txt", "a dog"),
        ({"caption_de.txt": "ein Hund", "caption_en.txt": "a dog"}, "caption_en.txt", "a dog"),
        ({"json": {"conversations": CHAT}}, "conversations", "Yes"),
        ({"json": {"question": "How many dogs", "answer": "two"}}, "answer", "two"),
    ],
)
def test_doubtful_texts_stop_with_the_flag(tmp_path, parts, choice, caption, packed):
    parts = parts | {"jpg": IMAGE}
    with pytest.raises(RaycapError, match=rf"--caption-column {choice}\b"):
        inspected(tmp_path, parts, packed)
    assert first(tmp_path, parts, packed, caption_column=[choice]) == ("jpg", [caption])


@pytest.mark.parametrize(
    ("one", "other", "packed"),
    [("jpg", "png", False), ("jpg", "png", True), ("a.png", "b.png", True), ("a", "b", True)],
)
def test_two_images_with_one_text_stop_with_the_flag(tmp_path, one, other, packed):
    parts = {one: IMAGE, other: IMAGE, "txt": "a dog"}
    with pytest.raises(RaycapError, match=f"several images.*--image-column {one}"):
        inspected(tmp_path, parts, packed)
    assert first(tmp_path, parts, packed, image_column=other) == (other, ["a dog"])


def test_a_flag_names_any_member(tmp_path):
    parts = {"png": IMAGE, "xyz": "a dog\na pup"}
    with pytest.raises(RaycapError, match="--caption-column names another, such as xyz"):
        inspected(tmp_path, parts)
    assert first(tmp_path, parts, caption_column=["xyz"]) == ("png", ["a dog", "a pup"])


def test_a_text_goes_to_no_image_of_another_name(tmp_path):
    names = ["img.v1.jpg", "img.v2.json", "st.john.jpg", "st.paul.txt", "x.mask.png", "x.txt"]
    assert outline(tmp_path, names) == [*["has no capti", "has no image"] * 2, "has no image"]


def test_many_names_with_one_first_dot_stay_apart(tmp_path):
    stems = [f"img.{n:03}" for n in range(70)]
    names = [f"{stem}.{end}" for stem in stems for end in ("caption.txt", "jpg", "seg.png")]
    assert outline(tmp_path, names) == [(f"{x}.jpg", f"{x}.caption.txt") for x in stems]


def test_captioning_takes_each_view_and_no_mask(tmp_path):
    names = ["1.a.png", "1.b.png", "1.txt", "2.jpg", "2.mask.png", "2.sleeping.jpg"]
    tar = write_tar(tmp_path / "0.tar", [(name, b"x") for name in names])
    samples = read_shard(Shard(Location.of(tar)), need_captions=False)
    assert [sample.key for sample in samples] == ["1.a", "1.b", "2", "2.sleeping"]


WRAPPED = "A brown dog with a red collar runs along the wet sand of a long\nbeach at dusk."


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("A dog runs. It is wet.\r\n\r\nThe sea is grey. It rains.\r\n", 1),
        ("The photo shows:\n\nA dog on a beach", 1),
        (WRAPPED, 1),
        ("A dog runs.\n\nA wet dog.\n\nA pup. It runs.", 3),
        ("A dog runs. It is wet.\nA pup plays. It is brown.", 2),
        ("A dog runs\na wet dog.", 2),
    ],
)
def test_a_text_of_several_lines(tmp_path, text, count, packed):
    _, captions = first(tmp_path, {"jpg": IMAGE, "txt": text}, packed)
    assert len(captions) == count and " ".join(captions).split() == text.split()


@pytest.mark.parametrize("other", ["<b>a</b> dog</s>", "OLYMPUS DIGITAL CAMERA", "-"])
def test_texts_are_compared_as_they_are_cleaned(tmp_path, other):
    found = inspected(tmp_path, {"jpg": IMAGE, "txt": other, "caption": "a dog"})
    assert [entry.captions for entry in found.entries] == [["a dog"]] * 2


def test_a_list_after_a_colon_is_one_text(tmp_path):
    parts = {"jpg": IMAGE, "txt": "It shows:\n- a dog\n- a tree"}
    assert first(tmp_path, parts) == ("jpg", ["It shows: - a dog - a tree"])


@pytest.mark.parametrize(
    ("name", "fields", "split"),
    [
        ("jpg.json", {"split": "test"}, "test"),
        ("meta.json", {"subset": "qual_dev"}, "val"),
        ("json", {"meta": {"split": "test"}}, "test"),
        ("json", {"dataset": "test"}, "test"),
        ("json", {"split": None, "subset": "test"}, "test"),
        ("json", {"split": "", "subset": "test"}, "test"),
        ("json", {"dataset": "coco_val2014"}, None),
        ("json", {"backstage": "test"}, None),
    ],
)
def test_where_a_sample_states_its_split(tmp_path, name, fields, split):
    members = [("1.jpg", image_bytes()), ("1.txt", b"a dog")]
    write_tar(tmp_path / "0.tar", [*members, (f"1.{name}", json.dumps(fields).encode())])
    (sample,) = read_shard(Shard(Location.of(str(tmp_path / "0.tar")), clean=True))
    assert sample.entry.split == split
