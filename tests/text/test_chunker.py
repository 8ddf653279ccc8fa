import hashlib
import math
import struct
import zlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raycap.errors import RaycapError
from raycap.text import chunker
from raycap.text.chunker import (
    SHIPPED_MODEL,
    Chunker,
    ChunkerModel,
    Features,
    read_model,
    train_chunker,
    write_model,
)
from raycap.text.parsers import parser_identity


def test_features_are_the_strings_that_stored_chunkers_know():
    words, rows = Features({"a": "article"})(["A", "dog", ",", "running", "."])
    assert words == ["a", "dog", "running"]
    assert len(rows) == 3
    assert b"|".join(rows[1]) == (
        b"w=dog|k=other|s3=^dog|s2=og|p3=dog|w-2=<s>|k-2=<s>|w-1=a|s-1=^a|w+1=<pause>|s+1=se>|"
        b"w+2=running|k+2=-ing|ww-=a dog|ww+=dog <pause>|kk-=article other|kk+=other <pause>|"
        b"kkk=article other <pause>"
    )


CAPTION = "a big dog chases cats"
CRF = train_chunker([(CAPTION.split(), [(0, 3), (4, 5)])] * 20).crf
AT_FEATURES, AT_LABELS, AT_ATTRIBUTES, AT_TRANSITIONS, AT_STATES = struct.unpack_from(
    "<5I", CRF, 28
)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("chunkers") / "mine"


def signed(body):
    return b"raycap-chunker 1 %b\n%b" % (hashlib.sha256(body).hexdigest().encode(), body)


def packed(crf=CRF, classes=b"{}"):
    return signed(zlib.compress(classes + b"\n" + crf, 1))


def number(at):
    return struct.unpack_from("<I", CRF, at)[0]


def changed(at, value, kind="<I"):
    struct.pack_into(kind, crf := bytearray(CRF), at, value)
    return bytes(crf)


def parses_or_is_refused(file, content):
    file.write_bytes(content)
    try:
        assert Chunker(read_model(file)).parse([CAPTION])[0].words() == CAPTION.split()
    except RaycapError as error:
        assert str(file) in str(error)


WORDS = st.lists(st.sampled_from(["a", "dog", "é", "犬", ",", "'s", "red"]), max_size=5)


@settings(max_examples=25)
@given(
    st.lists(st.tuples(WORDS, st.integers(0, 2)), min_size=1, max_size=4),
    st.dictionaries(WORDS.map("\n".join), WORDS.map(" ".join)),
)
def test_what_is_written_is_read_back(file, examples, classes):
    labelled = [(["the", "cat", *words], [(0, end)] * (end > 0)) for words, end in examples]
    model = ChunkerModel(train_chunker(labelled).crf, classes)
    write_model(model, file)
    assert read_model(file) == model


def test_a_copy_of_the_shipped_model_passes_the_checks_that_it_is_spared(file):
    file.write_bytes(SHIPPED_MODEL.read_bytes())
    assert read_model(file) == read_model(SHIPPED_MODEL)


@given(st.binary())
def test_any_bytes_at_any_layer_give_one_error(file, junk):
    for content in (
        junk,
        signed(junk),
        packed(classes=junk),
        packed(junk),
        packed(CRF[:48] + junk),
    ):
        parses_or_is_refused(file, content)


@settings(max_examples=300)
@given(st.integers(0, len(CRF) - 4), st.integers(0, len(CRF)) | st.integers(0, 2**32 - 1))
def test_a_changed_crf_with_a_fresh_checksum_parses_or_is_refused(file, at, value):
    parses_or_is_refused(file, packed(changed(at, value)))
    parses_or_is_refused(file, packed(CRF[:at]))


def without_empty_slots():
    crf, tables = bytearray(CRF), struct.unpack_from("<512I", CRF, AT_ATTRIBUTES + 24)
    record = number(AT_ATTRIBUTES + number(AT_ATTRIBUTES + 20))
    for start, slots in zip(tables[::2], tables[1::2], strict=True):
        struct.pack_into(f"<{2 * slots}I", crf, AT_ATTRIBUTES + start, *[0, record] * slots)
    return bytes(crf)


FAR = 2**31 - 1
LABEL, ATTRIBUTE = (at + number(at + number(at + 20)) for at in (AT_LABELS, AT_ATTRIBUTES))
DAMAGED = {
    "no zlib": signed(b"text"),
    "cut zlib": signed(zlib.compress(b"{}\n" + CRF)[:-9]),
    "no JSON": packed(classes=b"\xff"),
    "deep JSON": packed(classes=b"[" * 100_000),
    "a list of classes": packed(classes=b"[]"),
    "a number for a class": packed(classes=b'{"a": 1}'),
    "half a character": packed(classes=b'{"a": "\\ud800"}'),
    "half a CRF": packed(CRF[: len(CRF) // 2]),
    "no labels": packed(changed(20, 0)),
    "too many labels": packed(changed(20, 60_000)),
    **{f"a far part at {at}": packed(changed(at, FAR)) for at in range(28, 48, 4)},
    "a far label": packed(changed(AT_FEATURES + 20, FAR)),
    "a weight of NaN": packed(changed(AT_FEATURES + 24, math.nan, "<d")),
    "a far list": packed(changed(AT_TRANSITIONS + 12, FAR)),
    "a long list": packed(changed(number(AT_STATES + 12), FAR)),
    "a far feature": packed(changed(number(AT_STATES + 12) + 4, FAR)),
    "a far attribute": packed(changed(ATTRIBUTE, FAR)),
    "a label that is no text": packed(changed(LABEL + 8, 255, "B")),
    "an endless search": packed(without_empty_slots()),
}


@pytest.mark.parametrize("kind", DAMAGED)
def test_damage_under_a_valid_checksum_is_refused(file, kind):
    file.write_bytes(DAMAGED[kind])
    for read in (read_model, lambda path: parser_identity("chunker", str(path))):
        with pytest.raises(RaycapError, match="mine is damaged"):
            read(file)


def test_unpacking_stops_at_the_limit(file, monkeypatch):
    monkeypatch.setattr(chunker, "_MAX_BYTES", 1 << 20)
    file.write_bytes(packed(CRF + bytes(2 << 20)))
    with pytest.raises(RaycapError, match="unpacks to over 1 MiB"):
        read_model(file)
