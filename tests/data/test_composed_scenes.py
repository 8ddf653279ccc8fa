import gzip
import json
import re
from random import Random

import numpy as np
import pytest
from PIL import Image

from raycap.data.scenes import write_scenes
from raycap.data.scenes.kinds import read_catalogues
from raycap.data.scenes.strokes import COLOURS
from raycap.errors import RaycapError
from raycap.metrics.coco_eval import TagFinder
from raycap.text.tokens import split_sentences


def read(out):
    return [json.loads(line) for line in (out / "captions.jsonl").read_text().splitlines()]


def strokes_file(path, words, each=10):
    rows = [
        {"word": word, "drawing": [[[0, 255, 9 * n], [0, 20 + n, 255]]], "recognized": True}
        for word in words
        for n in range(each)
    ]
    rejected = {"word": "cloud", "drawing": [[[0, 9], [0, 9]]], "recognized": False}
    path.write_bytes(gzip.compress("\n".join(map(json.dumps, [*rows, *rows, rejected])).encode()))
    return path


def test_black_scenes_have_true_tags_and_paragraphs_and_no_colour(tmp_path):
    write_scenes(tmp_path, 60, seed=0, black=True)
    scenes = read(tmp_path)
    find, lengths = TagFinder(tag for scene in scenes for tag in scene["tags"]), set()
    for scene in scenes:
        assert set(scene["tags"]) == {thing["kind"] for thing in scene["objects"]}
        assert not re.search("|".join(COLOURS), " ".join(scene["captions"] + scene["paragraphs"]))
        assert not np.ptp(np.asarray(Image.open(tmp_path / scene["file_name"])), axis=2).any()
        for paragraph in scene["paragraphs"]:
            assert find(paragraph) == set(scene["tags"])
            lengths.add(len(sentences := split_sentences(paragraph)))
            for sentence in (text for text in sentences if re.search("left|right", text)):
                xs = [
                    x
                    for o in scene["objects"]
                    if o["kind"] in find(sentence)
                    for x in o["box"][::2]
                ]
                assert (min(xs) + max(xs) < 256) == ("left" in sentence)
    assert lengths == {3, 4, 5, 6}


def test_no_drawing_is_in_two_splits(tmp_path):
    catalogues = read_catalogues(strokes_file(tmp_path / "d.gz", ["cat", "sailboat", "anvil"]))
    assert list(catalogues["test"]) == ["boat", "cat"]
    drawn = [
        {kinds["cat"].outline(Random(seed))[0].points.tobytes() for seed in range(99)}
        for kinds in catalogues.values()
    ]
    assert list(map(len, drawn)) == [6, 2, 2] and len(set().union(*drawn)) == 10


@pytest.mark.parametrize(("kinds", "tags"), [([], {"anvil", "bus"}), (["Bus"], {"bus"})])
def test_scenes_are_composed_from_any_categories(tmp_path, kinds, tags):
    file = strokes_file(tmp_path / "d.gz", ["anvil", "bus"])
    write_scenes(tmp_path / "out", 20, seed=0, drawings=file, kinds=kinds)
    assert {tag for scene in read(tmp_path / "out") for tag in scene["tags"]} == tags


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no usable drawing"),
        (b'{"word": "cat"}', "d:1: not a Quick, Draw! drawing"),
        (b'{"word": "cat", "drawing": [[[1, 2], [3]]]}', "d:1: a stroke is not"),
        (b'{"word": "cat", "drawing": [[[1, 2], [3, 4]]]}', "1 usable drawings of 'cat'"),
        (gzip.compress(b"\n" * 99)[:-9], "cannot be read"),
    ],
)
def test_a_bad_strokes_file_is_named_before_anything_is_replaced(tmp_path, content, message):
    (tmp_path / "d").write_bytes(content)
    with pytest.raises(RaycapError, match=message):
        write_scenes(tmp_path / "out", 5, seed=0, drawings=tmp_path / "d")
    assert not (tmp_path / "out").exists()
