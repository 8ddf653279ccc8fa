import io

import numpy as np
from PIL import Image, ImageDraw

from raycap.data import duplicates


def twins(folder, images, splits):
    with (folder / "spool").open("w+b") as spool:
        finder = duplicates.DuplicateFinder(spool)
        for image in images:
            finder.add(image)
        return finder.twins(splits)


def scene(seed):
    cells = np.random.default_rng(seed).integers(256, size=(6, 8, 3), dtype=np.uint8)
    return Image.fromarray(cells).resize((320, 240), Image.Resampling.BICUBIC)


def sketch(seed):
    """All have the same frame, and one short stroke of their own."""
    pen = ImageDraw.Draw(image := Image.new("RGB", (320, 240), "white"))
    pen.rectangle((20, 20, 300, 220), outline="black", width=2)
    left, top = 40 + 50 * (seed % 5), 40 + 45 * (seed // 5)
    pen.line((left, top, left + 30, top + 25), "black", 2)
    return image


def degraded(image):
    image.resize((170, 128)).save(file := io.BytesIO(), "JPEG", quality=40)
    return Image.open(file)


def test_smaller_recompressed_copies_are_found_only_across_splits(tmp_path):
    originals = [*map(scene, range(10)), *map(sketch, range(10))]
    images = [*originals, *map(degraded, originals)]
    found = twins(tmp_path, images, ["train"] * 20 + ["val", "test"] * 10)
    assert found == {n: (n + 20) % 40 for n in range(40)}
    assert twins(tmp_path, images, ["train", "val"] * 20) == {}


def test_similar_sketches_and_scenes_are_no_copies(tmp_path):
    ImageDraw.Draw(with_ball := scene(0)).ellipse((150, 100, 175, 125), "white")
    recoloured = Image.fromarray(np.asarray(scene(0))[:, :, ::-1])
    images = [scene(0), with_ball, recoloured, *map(sketch, range(20))]
    assert twins(tmp_path, images, (["train", "val", "test"] * 8)[:23]) == {}


def test_thousands_of_equal_images_take_one_comparison_each(tmp_path, monkeypatch):
    compared, alike = [], duplicates._are_alike
    monkeypatch.setattr(
        duplicates, "_are_alike", lambda *pair: compared.append(len(pair[0])) or alike(*pair)
    )
    found = twins(tmp_path, [Image.new("RGB", (9, 9), "grey")] * 2000, ["train", "val"] * 1000)
    assert len(found) == sum(compared) == 2000
    assert all(one % 2 != other % 2 for one, other in found.items())
