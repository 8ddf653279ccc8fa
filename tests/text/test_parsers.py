import subprocess
import sys

import pytest

from raycap.errors import RaycapError
from raycap.text.chunker import SHIPPED_MODEL
from raycap.text.parsers import load_parser, parser_identity
from raycap.text.tokens import normalise
from tests.text.samples import AWKWARD, random_texts

SHIPPED = SHIPPED_MODEL.read_bytes()
BAD_FILES = {
    "empty": (b"", "not a raycap chunker"),
    "bare crfsuite": (b"lCRF" + bytes(100), "not a raycap chunker"),
    "cut short": (SHIPPED[:5000], "damaged"),
    "one bit off": (SHIPPED[:-1] + bytes([SHIPPED[-1] ^ 1]), "damaged"),
    "newer": (SHIPPED.replace(b"chunker 1", b"chunker 2", 1), "Upgrade raycap"),
}


def test_merging_gives_back_any_caption():
    texts = AWKWARD + random_texts(3000)
    assert [p.words() for p in load_parser("chunker").parse(texts)] == list(map(normalise, texts))


def test_the_chunker_imports_nothing_heavy():
    code = (
        "import sys; from raycap.text.parsers import load_parser, parser_identity;"
        "load_parser('chunker').parse(['a dog']); parser_identity('chunker', None);"
        "print({'torch', 'stanza', 'numpy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize("entry", [load_parser, parser_identity])
@pytest.mark.parametrize("kind", BAD_FILES)
def test_a_bad_model_file_is_named(tmp_path, entry, kind):
    content, message = BAD_FILES[kind]
    (tmp_path / "mine").write_bytes(content)
    with pytest.raises(RaycapError, match=f"mine.*{message}"):
        entry("chunker", str(tmp_path / "mine"))


@pytest.mark.parametrize("entry", [load_parser, parser_identity])
def test_missing_things_are_named(tmp_path, monkeypatch, entry):
    monkeypatch.setenv("STANZA_RESOURCES_DIR", str(tmp_path))
    with pytest.raises(RaycapError, match="raycap fetch stanza"):
        entry("stanza", None)
    with pytest.raises(RaycapError, match="absent: No such file"):
        entry("chunker", str(tmp_path / "absent"))
    with pytest.raises(RaycapError, match=r"'spacy'.*chunker, stanza, corenlp"):
        entry("spacy", None)


def test_identity_ignores_the_path_and_follows_the_rules(tmp_path, monkeypatch):
    (tmp_path / "copy").write_bytes(SHIPPED)
    identity = parser_identity("chunker", str(tmp_path / "copy"))
    assert identity == parser_identity("chunker", None)
    monkeypatch.setattr("raycap.text.parsers.RULES_VERSION", -1)
    assert identity != parser_identity("chunker", None)
