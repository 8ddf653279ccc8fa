"""Names whose folders differ from those on disk."""

import pytest

from raycap.data import resolver
from raycap.data.resolver import Resolver, Wanted


def resolve(names, files):
    known = Resolver([f"/set/{file}" for file in files], "/set")
    matches = known.resolve([Wanted(name, "/set") for name in names])
    return [[files[place] for place in match.images] for match in matches]


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("cats/0.jpg", "dogs/0.png"),
        ("cats/0.jpg", "dogs/0.jpg"),
        ("cats/tom.jpg", "dogs/tom.png"),
        ("cats/images/IMG_0001.jpg", "dogs/images/IMG_0001.jpg"),
        ("/home/me/cats/0.jpg", "dogs/0.png"),
        ("3/0.jpg", "4/0.jpg"),
        ("images/0.jpg", "masks/0.png"),
        ("img_1.jpg", "photo_1.jpg"),
    ],
)
def test_a_namesake_is_not_the_image(name, file):
    assert resolve([name], [file]) == [[]]


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("cats/0.jpg", "0.jpg"),
        ("cats/0.jpg", "images/0.png"),
        ("old/1000268201_693b08cb0e.jpg", "new/1000268201_693b08cb0e.png"),
        ("/home/dev/export/0.jpg", "train/0.jpg"),
        ("/home/me/v1/cats/0.jpg", "v2/cats/0.jpg"),
        ("../set/cats/0.jpg", "cats/0.jpg"),
        ("file:///set/cats/0.jpg", "cats/0.jpg"),
    ],
)
def test_an_image_that_has_only_moved_is_found(name, file):
    assert resolve([name], [file]) == [[file]]


def test_a_folder_that_lacks_the_image_is_not_replaced_by_another():
    assert resolve(["cats/tom.jpg"], ["cats/bob.jpg", "images/tom.jpg", "tom.jpg"]) == [[]]


def test_many_folders_with_the_same_names_take_few_comparisons(monkeypatch):
    calls, shared = [], resolver._shared_folders
    monkeypatch.setattr(resolver, "_shared_folders", lambda *x: calls.append(x) or shared(*x))
    files = [f"clip{n}/frames/0.jpg" for n in range(300)]
    assert resolve([f"C:/me/{file}" for file in files], files) == [[file] for file in files]
    assert len(calls) <= 2 * len(files)
