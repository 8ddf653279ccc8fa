import pytest

from raycap.config import DataConfig
from raycap.data.readers import open_source
from raycap.errors import RaycapError
from tests.delivery.photos import RAW_EDITS, described, packet, photo, write


def read(folder, **settings):
    table = open_source(str(folder), DataConfig(**settings))
    assert (stats := table.read_stats()).read == stats.used + stats.rejected
    return {name: record.entry.captions[0] for name, record in table.records.items()}, table


def test_each_place_is_read_in_order_of_preference(tmp_path):
    xmp, older = packet(described("In XMP", de="Anders")), {"exif_caption": "In EXIF"}
    files = {
        "exif.jpg": photo(**older),
        "iptc.jpg": photo(iptc={120: "In IPTC é".encode()}, **older),
        "xmp.jpg": photo(xmp=xmp, iptc={120: b"In IPTC"}, **older),
        "short.jpg": photo(xmp=xmp),
        "short.XMP": packet(attributes='dc:description="Beside it"').decode().encode("utf-16"),
        "long.jpg": photo(),
        "long.xmp": packet(described("Of the raw file")),
        "long.jpg.xmp": packet(described("Beside it")),
        "edited.jpg": photo(**older),
        "edited.xmp": packet(RAW_EDITS),
    } | {f"xmp.{kind.lower()}": photo(kind, xmp) for kind in ("PNG", "WEBP", "TIFF", "AVIF")}
    captions, table = read(write(tmp_path, files))
    assert not table.problems
    assert captions == {
        **dict.fromkeys(["exif.jpg", "edited.jpg"], "In EXIF"),
        "iptc.jpg": "In IPTC é",
        **dict.fromkeys(["short.jpg", "long.jpg"], "Beside it"),
        **{f"xmp.{kind}": "In XMP" for kind in ("jpg", "png", "webp", "tiff", "avif")},
    }


def test_photos_without_a_caption_are_problems(tmp_path):
    defaults = [
        "OLYMPUS DIGITAL CAMERA  ",
        "SONY DSC",
        "DCIM\\100GOPRO",
        "Acme X100",
        "IMG_0042",
        " ",
    ]
    defaults += ["GE DIGITAL CAMERA", "DCF 1.0", "X100 Image", "oznor", "Untitled"]
    files = {f"{at}.jpg": photo(exif_caption=text) for at, text in enumerate(defaults)}
    with pytest.raises(RaycapError, match="holds no caption file"):
        read(write(tmp_path, files))
    more = {"good.jpg": photo(exif_caption="A camera, www.ann.org"), "good_mask.png": photo("PNG")}
    more |= {"bad.jpg": photo(), "bad.xmp": b"<a>", "cut.jpg": photo()[:30]}
    captions, table = read(write(tmp_path, more))
    causes = {problem.where.rpartition("/")[2]: problem.cause for problem in table.problems}
    assert captions == {"good.jpg": "A camera, www.ann.org"}
    assert causes.keys() == {*files, "bad.jpg", "cut.jpg"}
    assert "has no caption" in causes["0.jpg"] and "bad.xmp: its XMP" in causes["bad.jpg"]


def test_a_caption_that_resembles_boilerplate_is_a_persons(tmp_path):
    texts = ["The bridge opens. Negative: 98-0412.tif", "1984", "Sample 12", "Screenshot 3, login"]
    files = {f"{at}.jpg": photo(exif_caption=text) for at, text in enumerate(texts)}
    assert list(read(write(tmp_path, files))[0].values()) == texts


def test_other_captions_come_first_unless_the_format_is_named(tmp_path):
    write(tmp_path, {"1.jpg": photo(exif_caption="Inside it"), "1.txt": b"Beside it"})
    assert read(tmp_path)[0] == {"1.jpg": "Beside it"}
    assert read(tmp_path, format="xmp")[0] == {"1.jpg": "Inside it"}


def test_folders_give_splits_and_links_cannot_lead_out(tmp_path):
    content = photo(exif_caption="A dog runs")
    write(tmp_path, {"a/train/1.jpg": content, "a/test/1.jpg": content, "private.jpg": content})
    (tmp_path / "a/train/2.jpg").symlink_to(tmp_path / "private.jpg")
    _, table = read(tmp_path / "a")
    assert [record.entry.split for record in table.records.values()] == ["test", "train"]
    assert ["leads out of the dataset" in problem.cause for problem in table.problems] == [True]


@pytest.mark.parametrize(
    ("text", "codec", "stated"),
    [("Un café à Noël", "cp1252", None), ("Собака бежит", "cp1251", "cp1251")],
)
def test_iptc_may_be_in_a_code_page(tmp_path, text, codec, stated):
    write(tmp_path, {"1.jpg": photo(iptc={120: text.encode(codec)})})
    captions, table = read(tmp_path, encoding=stated)
    assert captions == {"1.jpg": text} and not table.warnings
