"""The routes by which the page has tables and sidecars read."""

import base64
import os
import random
import re

import pytest
import requests

from tests.delivery.photos import described, packet


def post(server, route, files, **about):
    encoded = {name: base64.b64encode(content).decode() for name, content in files.items()}
    return requests.post(f"{server[0]}/review/{route}", json={"files": encoded, **about})


def test_captions_are_found_in_a_folder_of_their_own(server):
    files = {"set/captions/1.txt": b"A caf\xc3\xa9", "set/captions/2.txt": b"Two\nlines"}
    found = post(server, "existing", files, images=[f"set/images/{n}.jpg" for n in (1, 2, 3)])
    texts = [[one["text"] for one in captions] for captions in found.json().values()]
    assert texts == [["A café"], ["Two", "lines"], []]


def test_a_table_that_is_no_review_is_loaded_only_if_chosen(server):
    files = {"a.csv": b"image,caption\nb\\1.jpg,A dog\n"}
    assert post(server, "table", files, table="a.csv").json() == []
    [row] = post(server, "table", files, table="a.csv", is_chosen=True).json()
    assert (row["image"], row["caption"], row["is_models"]) == ("b/1.jpg", "A dog", False)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.csv": b"PK\x03\x04"}, "a.csv: is a zip file or a workbook"),
        ({"a.csv": b"PAR1"}, "a.csv: is Parquet"),
        ({"a.csv": b"name,size\n1.jpg,2\n"}, "a.csv: needs the columns image and caption"),
        ({"a.csv": b"image,caption,approved\n1.jpg,A dog,maybe\n"}, "a.csv:2: its 'approved'"),
        ({}, "a.csv: "),
        ({"../a.csv": b""}, "The request describes no folder"),
        ({"a.csv": b"", "a.csv/b": b""}, "a.csv/b: the server cannot hold"),
    ],
)
def test_what_cannot_be_read_is_refused_by_the_name_that_the_browser_knows(server, files, message):
    answer = post(server, "table", files, table="a.csv", is_chosen=True)
    assert answer.status_code == 422 and answer.json()["detail"].startswith(message)


def test_a_table_cannot_make_the_server_read_its_own_files(server, tmp_path):
    (tmp_path / "1.jpg").touch()
    (tmp_path / "1.txt").write_text("the server's own")
    files = {"captions.csv": f"image,caption\n{tmp_path}/1.jpg,A dog\n".encode()}
    assert "server's own" not in post(server, "existing", files, images=["1.jpg"]).text
    assert post(server, "existing", {}, images=[f"{tmp_path}/1.jpg"]).status_code == 422
    assert post(server, "table", {}, table=f"{tmp_path}/1.txt", is_chosen=True).status_code == 422


@pytest.mark.parametrize("image", ["a\0/1.jpg", "a" * 300 + "/1.jpg", "table/1.jpg", "../1.jpg"])
def test_a_row_whose_image_can_have_no_folder_is_loaded(server, image):
    files = {"table": f"image,caption,approved,existing\n{image},A dog,,A dog\n".encode()}
    assert post(server, "table", files).json()[0]["existing"] == "A dog"


def test_too_many_folders_are_refused(server):
    images = [f"{number}/a/b/1.jpg" for number in range(4000)]
    assert "over 10,000 folders" in post(server, "existing", {}, images=images).json()["detail"]


RECORD = b'{"image": "1.jpg", "author": "model", "stamp": "m----0123456789", "is_saved": true}\n'
FILES = {
    "a.csv": b"image,caption,approved,stamp,confidence\n1.jpg,A dog,yes,m----0123456789,0.5\n",
    "a.jsonl": b'{"image": "1.jpg", "caption": "A dog", "calibrated": true, "confidence": 0.5}\n',
    "captions.json": b'[{"image": "1.jpg", "captions": ["A dog", "A cat"]}]',
    "1.txt": b"A dog\n",
    "1.json": b'{"caption": "A dog"}',
    "1.xmp": packet(described("A dog")),
    ".raycap/authors.jsonl": RECORD,
    ".raycap/rows-of-a.csv.jsonl": RECORD,
}
JUNK = [b"", b"\0", b"\xff", b"\n", b"inf", b"1e999", b"null", b"[1]", b"{}", b"7", rb'"\ud800"']


def spoilt(rng, content):
    """With one value replaced, if any."""
    values = list(re.finditer(rb'"[^"]*"|[\w.-]+', content))
    start, end = rng.choice(values).span()
    return rng.choice([content, content[:start] + rng.choice(JUNK) + content[end:]])


def test_no_damaged_file_gives_a_500(server):
    rng, statuses = random.Random(0), set()
    for _ in range(10 * int(os.environ.get("FUZZ_ROUNDS", "6"))):
        files = {name: spoilt(rng, FILES[name]) for name in rng.sample(sorted(FILES), 3)}
        about = {"images": ["1.jpg"], "table": next(iter(files)), "is_chosen": True}
        for route in ("table", "existing"):
            answer = post(server, route, files, **about)
            assert answer.status_code < 500, (route, files)
            assert "Infinity" not in answer.text, "a browser cannot read that"
            statuses.add(answer.status_code)
    assert statuses == {200, 422}
