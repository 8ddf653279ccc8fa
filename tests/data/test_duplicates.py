import numpy as np
import pytest
from PIL import ExifTags, Image, ImageDraw

from raycap.data import duplicates
from raycap.data.duplicates import HASH, DuplicateFinder, connected, find_pictures, thumbnail
from tests.datasets import image_bytes, photo, saved


def groups(files):
    finder = DuplicateFinder()
    for number, file in enumerate(files):
        finder.add(number, thumbnail(file))
    return sorted(finder.groups())


def sketch(seed):
    """All have the same frame, and one short stroke of their own."""
    pen = ImageDraw.Draw(image := Image.new("RGB", (320, 240), "white"))
    pen.rectangle((20, 20, 300, 220), outline="black", width=2)
    left, top = 40 + 50 * (seed % 5), 40 + 45 * (seed // 5)
    pen.line((left, top, left + 30, top + 25), "black", 2)
    return image


@pytest.mark.parametrize(
    ("size", "quality"), [((170, 128), 40), ((320, 240), 30), ((689, 513), 80)]
)
def test_resized_and_recompressed_copies_are_found(size, quality):
    originals = [*map(photo, range(10)), *map(sketch, range(10))]
    files = [saved(image, "PNG") for image in originals]
    files += [saved(image.resize(size), quality=quality) for image in originals]
    assert groups(files) == [[n, n + 20] for n in range(20)]


def test_a_photo_that_exif_turns_is_a_copy_of_the_turned_one():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    stored = photo(0, (1001, 753))
    turned = stored.transpose(Image.Transpose.ROTATE_270).resize((150, 200))
    assert groups([saved(stored, exif=exif), saved(turned), saved(stored)]) == [[0, 1]]


def test_similar_sketches_and_scenes_are_no_copies():
    ImageDraw.Draw(with_ball := photo(0)).ellipse((150, 100, 175, 125), "white")
    recoloured = Image.fromarray(np.asarray(photo(0))[:, :, ::-1])
    images = [photo(0), with_ball, recoloured, *map(sketch, range(20))]
    assert groups(saved(image, "PNG") for image in images) == []


def test_blank_images_are_copies_only_as_the_very_same_file():
    files = [image_bytes((red, 40, 90)) for red in range(50)]
    assert groups([*files, files[7], image_bytes((7, 40, 90), size=(50, 50))]) == [[7, 50]]


def test_equal_images_take_no_comparison():
    hashes = np.zeros(100_000, HASH)
    assert not find_pictures(hashes, read=None).any()


def test_images_that_all_look_alike_take_a_few_comparisons_each(monkeypatch):
    compared, count = [], 5000
    monkeypatch.setattr(duplicates, "_SPARE_PAIRS", 0)
    monkeypatch.setattr(duplicates, "_are_alike", lambda x, _: compared.append(len(x)) or False)
    hashes = np.zeros(count, HASH)
    hashes["digest"] = np.arange(count)
    hashes["spectrum"] = np.random.default_rng(0).integers(3, size=(count, 16))
    pictures = find_pictures(hashes, lambda x: [bytes(len(x) * duplicates.THUMBNAIL_BYTES)])
    assert len(set(pictures)) == count and sum(compared) == 2 * count


def test_connected_nodes_are_those_that_a_plain_search_reaches():
    edges = np.random.default_rng(0).integers(300, size=(220, 2))
    expected = list(range(300))
    for one, other in edges:
        low, high = sorted((expected[one], expected[other]))
        expected = [low if root == high else root for root in expected]
    assert connected(300, edges).tolist() == expected
