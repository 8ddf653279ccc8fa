import contextlib
import io
import json
import os
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raycap.config import DataConfig
from raycap.data.cleaning import Cleaner
from raycap.data.readers.published import read_fscoco
from raycap.data.readers.records import read_file
from raycap.data.sample_files import describe
from raycap.data.samples import BadSample
from raycap.plaintext import NotText, UnsureEncoding, decode_text, read_lines
from raycap.storage import Location

POLISH = "Dwóch mężczyzn siedzi na ławce."
WESTERN = [
    "café",
    "Un garçon joue à la balle près de la rivière.",
    "¿Dónde está el niño?",
    "Três irmãos comem pão e maçã.",
    "En rød båd på søen.",
    "Ein weißer Hund läuft über die Straße.",
    "A “5 m³” tank costs £5 – or €6.",
]
UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-32"]
WITHOUT_MARK = ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


def table_of(tmp_path, content, **settings):
    (tmp_path / "c.csv").write_bytes(content)
    return read_file(Location.of(tmp_path / "c.csv"), DataConfig(**settings))


@pytest.mark.parametrize("encoding", UNICODE + WITHOUT_MARK)
@pytest.mark.parametrize("caption", ["A dog runs.", POLISH, "Собака бежит", "犬が走る 🐕"])
def test_unicode_is_recognised(encoding, caption):
    content = f"image,text\r\na.jpg,{caption}\r".encode(encoding)
    assert decode_text(content, "file") == f"image,text\na.jpg,{caption}\n"


def test_valid_utf8_is_read_as_utf8_however_odd():
    rng = random.Random(0)
    blocks = [(32, 127), (0xA0, 0x370), (0x4E00, 0x9FFF), (0x1F300, 0x1F650)]
    odd = [
        "".join(chr(rng.randrange(*rng.choice(blocks))) for _ in range(rng.randrange(9)))
        for _ in range(500)
    ]
    like_other_things = ["# coding: cp1250\né", "+AGE-", "~{<:Ky~}", "BMW parked", "ID3 tags"]
    for text in [*odd, *like_other_things, "A dog runs in the park.\0", "\u200b", "\uf0ae\uf6ba"]:
        assert decode_text(text.encode(), "file") == text


@pytest.mark.parametrize("content", [b"A dog runs.\0", bytes(100), random.Random(0).randbytes(999)])
def test_what_looks_binary_is_refused_unless_its_encoding_is_stated(content):
    with pytest.raises(NotText, match=r"could not be detected.*data\.encoding"):
        decode_text(content, "file")
    assert decode_text(content, "file", "utf-8")


@pytest.mark.parametrize(
    ("caption", "encoding"),
    [
        ("Malý chlapec drží červený míč.", "cp1250"),
        ("Küçük bir çocuk kırmızı topu taşıyor.", "cp1254"),  # noqa: RUF001
        ("Собака бежит по зелёной траве.", "cp1251"),
        ("Ένας σκύλος τρέχει στο γρασίδι.", "cp1253"),
        ("犬が草の上を走っている。", "cp932"),
        ("一只狗在草地上跑。", "gbk"),
        ("개가 잔디 위를 달리고 있다.", "cp949"),
    ],
)
def test_other_code_pages_are_read(tmp_path, caption, encoding):
    table = table_of(tmp_path, f"image,text\na.jpg,{caption}\n".encode(encoding))
    assert table.records["a.jpg"].entry.captions == [caption]
    assert not table.warnings


@pytest.mark.parametrize("padding", [0, 1000])
@pytest.mark.parametrize("caption", WESTERN)
def test_western_text_stays_windows_1252(caption, padding):
    text = "a.jpg,A dog runs.\n" * padding + caption
    assert decode_text(text.encode("cp1252"), "file") == text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("a.jpg,A dog runs on the grass.\n" * 30 + "b.jpg,Pies biegnie po łące.", "cp1250"),
        ("a.jpg,A dog runs on the grass.\n" * 30 + "b.jpg,Кошка спит на диване.", "cp1251"),
        ("a.jpg,Dağda bir ağaç.", "cp1254"),
        ("a.jpg,Il cane è nero.", "cp1252"),
        ("0.jpg,It costs £5.\n1.jpg,A café at night.\n2.jpg,A 45° slope.", "cp1252"),
    ],
    ids=range(5),
)
def test_a_code_page_in_doubt_is_a_stop_that_shows_both_readings(text, encoding):
    with pytest.raises(UnsureEncoding, match=r"reads '.*' in \S+ but '.*' in .*data\.encoding"):
        decode_text(text.encode(encoding), "file")
    assert decode_text(text.encode(encoding), "file", encoding) == text


@pytest.mark.parametrize("end", [b"", b"\n"])
def test_a_stray_byte_in_utf8_costs_only_its_row(tmp_path, end):
    table = table_of(tmp_path, "image,text\na.jpg,Er läuft.\n".encode() + b"b.jpg,caf\xe9" + end)
    assert table.records["a.jpg"].entry.captions == ["Er läuft."]
    assert "not UTF-8" in table.problems[0].cause and not table.warnings


def test_a_utf8_row_among_those_of_a_code_page_is_a_stop():
    content = "\n".join(WESTERN).encode("cp1252") + "\nEin Hund läuft.".encode()
    with pytest.raises(UnsureEncoding, match=r"'Ein Hund läuft\.' in utf-8"):
        decode_text(content, "file")


@pytest.mark.parametrize("encoding", ["shift_jis", "iso2022_jp", "utf-16-le"])
def test_a_stated_encoding_yields_only_to_a_byte_order_mark(encoding):
    for saved_as in (encoding, *UNICODE[1:]):
        assert decode_text("いぬ".encode(saved_as), "file", encoding) == "いぬ"


def test_a_wrongly_stated_encoding_is_refused():
    with pytest.raises(NotText, match="file:2: not SHIFT_JIS text"):
        decode_text(b"a\ncaf\xe9", "file", "shift_jis")


def test_no_encoding_is_guessed_in_a_shard():
    parts = {"txt": b"caf\xe9"}
    with pytest.raises(BadSample, match="not UTF-8"):
        describe("a.jpg", parts, (), Cleaner()).check_limits()


@pytest.mark.parametrize(
    ("caption", "saved_as", "stated"), [("Собака бежит", "cp1251", True), (POLISH, "cp1250", False)]
)
def test_fscoco_takes_the_stated_encoding_or_detects_it(tmp_path, caption, saved_as, stated):
    root = Location.of(tmp_path)
    for name in "12":
        (root / f"raster_sketches/1/{name}.jpg").write_bytes(b"")
        (root / f"text/1/{name}.txt").write_bytes(caption.encode(saved_as))
    table = read_fscoco(root, root, DataConfig(encoding=saved_as if stated else None))
    assert [record.entry.captions for record in table.records.values()] == [[caption]] * 2


@pytest.mark.parametrize("encoding", [*UNICODE, *WITHOUT_MARK, "cp1250"])
def test_lines_of_a_file(tmp_path, encoding):
    (tmp_path / "lines").write_bytes(f"{POLISH}\r\n\r\nA dog.\r\n".encode(encoding))
    assert list(read_lines(tmp_path / "lines")) == [POLISH, "", "A dog."]


@pytest.mark.parametrize("encoding", UNICODE + WITHOUT_MARK)
def test_a_line_of_a_pipe_comes_before_the_pipe_ends(encoding, monkeypatch):
    reader, writer = os.pipe()
    with io.FileIO(writer, "w") as sender, io.BufferedReader(io.FileIO(reader)) as receiver:
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(receiver))
        sender.write(f"{POLISH}\n".encode(encoding))
        assert next(read_lines(None)) == POLISH


@pytest.mark.parametrize("encoding", ["gbk", "shift_jis"])
def test_a_short_line_in_another_script_is_never_misread_in_silence(encoding):
    for text in ("一只狗在草地上", "二人の男性", "女子"):
        with contextlib.suppress(NotText):
            assert decode_text(text.encode(encoding), "file") == text


def test_after_a_byte_order_mark_a_stray_byte_costs_only_its_row(tmp_path):
    table = table_of(tmp_path, "image,text\na.jpg,Er läuft.\n".encode("utf-8-sig") + b"b.jpg,\xe9")
    assert table.records["a.jpg"].entry.captions == ["Er läuft."]
    assert (len(table.problems), table.warnings) == (1, [])


def test_polish_is_recognised_among_much_ascii():
    texts = ["Pies biegnie po łące.", "Mały chłopiec trzyma piłkę.", "Żółty samochód.", POLISH]
    images = [{"id": n, "file_name": f"{n:012}.jpg"} for n in range(200)]
    rows = [{"image_id": n, "id": n, "caption": texts[n % 4]} for n in range(200)]
    text = json.dumps({"images": images, "annotations": rows}, ensure_ascii=False, indent=2)
    assert decode_text(text.encode("cp1250"), "file") == text


def test_one_late_accent_makes_a_long_file_utf8():
    text = "a.jpg,A dog runs.\n" * 30_000 + "b.jpg,A café."
    assert decode_text(text.encode(), "file") == text


def test_the_line_of_a_bad_character_is_counted_in_characters():
    # The first character holds a byte of 10, like a line break.
    with pytest.raises(NotText, match="file:2: its UTF-16 text ends within a character"):
        decode_text("上\n🐕".encode("utf-16")[:-2], "file")


# By code point: Hypothesis takes ten seconds to build its own table of characters.
POINTS = st.integers(32, 0x24F) | st.integers(32, 0xD7FF) | st.integers(0x10000, 0x10FFFF)
TEXTS = st.lists(POINTS.map(chr) | st.just("\n")).map("".join)


@given(TEXTS, st.sampled_from(UNICODE), st.sampled_from(["\n", "\r\n", "\r"]))
def test_any_text_is_read_back(text, encoding, line_end):
    assert decode_text(text.replace("\n", line_end).encode(encoding), "file") == text


@given(TEXTS, st.sampled_from(WITHOUT_MARK))
def test_a_table_without_a_mark_is_never_misread(caption, encoding):
    text = "image,caption\n" + "photos/1.jpg,A dog runs.\n" * 3 + f"photos/2.jpg,{caption[:10]}\n"
    try:
        assert decode_text(text.encode(encoding), "file") == text
    except NotText:  # A jumble of symbols may look garbled in every encoding.
        assert not caption[:10].isascii()


@given(
    st.sampled_from([b"", b"+/v8", b"\x84\x31\x95\x33", *("".encode(name) for name in UNICODE)]),
    st.binary(),
    st.sampled_from([None, "utf-8", "utf-16", "utf-32-be", "shift_jis", "cp1250", "idna"]),
)
def test_any_bytes_give_text_or_one_error(mark, content, encoding):
    try:
        assert "\r" not in decode_text(mark + content, "file", encoding)
    except NotText as error:
        assert str(error).startswith("file:")


@pytest.mark.parametrize("encoding", ["cp1251", "utf-8", "utf-16-le", "utf-32-be"])
@pytest.mark.parametrize("names", [1000, 1001, 5000])
def test_words_that_come_after_much_ascii_decide_the_encoding(encoding, names):
    text = '{"file_name": "000001.jpg"}, ' * names
    text += "Большая рыжая собака бежит по зелёной траве за мячом. " * 20
    assert decode_text(text.encode(encoding), "coco.json") == text
