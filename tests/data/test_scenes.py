import json
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from raycap.data.scenes import write_scenes
from raycap.data.scenes.kinds import KINDS
from raycap.data.scenes.strokes import COLOURS
from raycap.errors import RaycapError
from raycap.text.lexicon import plural

NOUNS = {word: kind for kind in KINDS for word in (kind, plural(kind))}
PHRASE = re.compile(
    rf"\b(an?|two|three|some) (?:(small|big) )?(?:({'|'.join(COLOURS)}) )?({'|'.join(NOUNS)})\b"
)
RELATION = re.compile(r"\b(above|over|below|under|next to|beside|near)\b")
HUES = {"red": 0, "orange": 30, "yellow": 55, "green": 130, "blue": 215, "purple": 275}


def read(out: Path) -> list[dict]:
    return [json.loads(line) for line in (out / "captions.jsonl").read_text().splitlines()]


def contents(out: Path) -> dict[str, bytes]:
    return {str(p.relative_to(out)): p.read_bytes() for p in out.rglob("*") if p.is_file()}


def objects_named(noun: str, scene: dict) -> list[dict]:
    return [thing for thing in scene["objects"] if thing["kind"] == NOUNS[noun]]


def pairs(scene: dict) -> set[tuple[str, str]]:
    return {(thing["colour"], thing["kind"]) for thing in scene["objects"]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    out = tmp_path_factory.mktemp("scenes")
    write_scenes(out, 200, seed=0)
    return out


@pytest.fixture(scope="module")
def scenes(folder):
    return read(folder)


def test_records_and_splits(scenes):
    assert [s["file_name"] for s in scenes] == [f"images/{i:06d}.png" for i in range(200)]
    assert all(s["generated"] is True and len(set(s["captions"])) == 5 for s in scenes)
    assert Counter(s["split"] for s in scenes[:10]) == {"train": 8, "val": 1, "test": 1}
    assert {kind for s in scenes for _, kind in pairs(s)} == set(KINDS)


def test_a_scene_depends_only_on_seed_and_index(folder, scenes, tmp_path):
    write_scenes(tmp_path / "same", 5, seed=0)
    write_scenes(tmp_path / "other", 5, seed=1)
    assert read(tmp_path / "same") == scenes[:5]
    original = contents(folder / "images")
    assert contents(tmp_path / "same/images").items() <= original.items()
    assert not set(contents(tmp_path / "other/images").values()) & set(original.values())


def test_boxes_are_tight_apart_and_hold_all_the_ink(folder, scenes):
    for scene in scenes:
        ink = (np.asarray(Image.open(folder / scene["file_name"])) < 255).any(axis=2)
        cover = np.zeros((256, 256), dtype=int)
        for thing in scene["objects"]:
            x0, y0, x1, y1 = thing["box"]
            assert 0 < x0 < x1 < 256 and 0 < y0 < y1 < 256
            inside = ink[y0:y1, x0:x1]
            assert all(edge.any() for edge in (inside[0], inside[-1], inside.T[0], inside.T[-1]))
            assert max(inside.shape) < 76 if thing["size"] == "small" else max(inside.shape) > 105
            cover[y0:y1, x0:x1] += 1
        assert cover.max() == 1
        assert not ink[cover == 0].any()


def test_ink_has_the_recorded_colour(folder, scenes):
    for scene in scenes[:50]:
        image = Image.open(folder / scene["file_name"])
        for thing in scene["objects"]:
            hsv = np.asarray(image.crop(thing["box"]).convert("HSV")).reshape(-1, 3)
            hues = hsv[hsv[:, 1] > 60, 0] / 255 * 360
            if thing["colour"] == "black":
                assert not hues.size
            else:
                assert np.median(abs((hues - HUES[thing["colour"]] + 180) % 360 - 180)) < 10


def test_noun_phrases_are_true_and_grammatical(scenes):
    for scene in scenes:
        for caption in scene["captions"]:
            phrases = PHRASE.findall(caption)
            assert len(phrases) == sum(word in NOUNS for word in re.findall(r"\w+", caption)) > 0
            for number, size, colour, noun in phrases:
                things = objects_named(noun, scene)
                article = "an" if (size or colour or noun)[0] in "aeiou" else "a"
                numbers = {1: [article], 2: ["two", "some"], 3: ["three", "some"]}
                assert number in numbers[len(things)], caption
                assert noun == (NOUNS[noun] if len(things) == 1 else plural(NOUNS[noun]))
                assert all(size in ("", t["size"]) and colour in ("", t["colour"]) for t in things)
            wrong_verb = "are" if phrases[0][0] in ("a", "an") else "is"
            assert wrong_verb not in caption.split(), caption


def holds(relation: str, first: list[dict], second: list[dict]) -> bool:
    a, b = (np.array([thing["box"] for thing in things]) for things in (first, second))
    a_to_b, b_to_a = (q[:, :2].min(axis=0) - p[:, 2:].max(axis=0) for p, q in ((a, b), (b, a)))
    gap_x, gap_y = np.maximum(a_to_b, b_to_a)
    if relation in ("above", "over"):
        return a_to_b[1] >= 0 > gap_x
    if relation in ("below", "under"):
        return b_to_a[1] >= 0 > gap_x
    return gap_x < 50 and gap_y < (25 if relation == "near" else 0)


def test_relations_are_true(scenes):
    seen = set()
    for scene in scenes:
        for caption in scene["captions"]:
            first, *others = (objects_named(p[3], scene) for p in PHRASE.findall(caption))
            for relation in RELATION.findall(caption):
                assert others and all(holds(relation, first, other) for other in others), caption
                seen.add(relation)
    assert len(seen) == 7


def test_captions_vary_in_things_named_and_in_detail(scenes):
    captions = [caption for scene in scenes for caption in scene["captions"]]
    parsed = [PHRASE.findall(caption) for caption in captions]
    shapes = Counter((len(p), bool(p[0][1]) + bool(p[0][2])) for p in parsed)
    assert all(shapes[named, attributes] >= 5 for named in (1, 2, 3) for attributes in (0, 1, 2))
    assert np.mean([bool(phrase[2]) for p in parsed for phrase in p]) > 0.7
    assert np.mean([len(caption.split()) < 16 for caption in captions]) > 0.95


def test_held_out_pairs_are_in_every_test_scene_and_no_other(tmp_path):
    held_out = {("red", "bird"), ("blue", "house"), ("green", "fish")}
    write_scenes(tmp_path, 100, seed=0, held_out=held_out)
    scenes = read(tmp_path)
    for scene in scenes:
        assert bool(pairs(scene) & held_out) == (scene["split"] == "test")
        assert len(pairs(scene)) == len({kind for _, kind in pairs(scene)})
    trained = {word for s in scenes if s["split"] == "train" for pair in pairs(s) for word in pair}
    assert {word for pair in held_out for word in pair} <= trained


@pytest.mark.parametrize(
    ("count", "held_out", "message"),
    [
        (0, [], "count of 1 or more"),
        (1, [("bird", "red")], "never drawn"),
        (1, [(colour, "cat") for colour in COLOURS], "Every pair with 'cat'"),
        (1, [("red", kind) for kind in KINDS], "Every pair with 'red'"),
    ],
)
def test_bad_arguments_leave_earlier_output_alone(tmp_path, count, held_out, message):
    write_scenes(tmp_path, 1, seed=0)
    before = contents(tmp_path)
    with pytest.raises(RaycapError, match=message):
        write_scenes(tmp_path, count, seed=1, held_out=held_out)
    assert contents(tmp_path) == before


def test_earlier_and_interrupted_output_is_replaced_wholly(tmp_path):
    def interrupt(_):
        raise KeyboardInterrupt

    out, steps = tmp_path / "out", []
    write_scenes(out, 5, seed=1)
    with pytest.raises(KeyboardInterrupt):
        write_scenes(out, 5, seed=2, advance=interrupt)
    assert not (out / "captions.jsonl").exists()
    write_scenes(out, 2, seed=0, advance=steps.append)
    write_scenes(tmp_path / "fresh", 2, seed=0)
    assert contents(out) == contents(tmp_path / "fresh")
    assert steps == [1, 1]


@pytest.mark.parametrize(
    ("earlier", "name"),
    [
        (False, "notes.txt"),
        (False, "captions.jsonl"),
        (False, "images/000000.png"),
        (True, "notes.txt"),
        (True, "images/mine.png"),
    ],
)
def test_a_folder_with_a_users_file_is_refused(tmp_path, earlier, name):
    if earlier:
        write_scenes(tmp_path, 1, seed=0)
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(RaycapError, match=re.escape(str(tmp_path))):
        write_scenes(tmp_path, 1, seed=1)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("out", ["file", "file/scenes"])
def test_a_file_in_the_way_is_refused(tmp_path, out):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(RaycapError, match="Choose a"):
        write_scenes(tmp_path / out, 1, seed=0)
    assert contents(tmp_path) == {"file": b"mine"}
