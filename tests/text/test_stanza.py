import pickle
import shutil

import pytest

from raycap.errors import RaycapError
from raycap.text.distill import distill
from raycap.text.parsers import load_parser, parser_identity
from raycap.text.stanza_parser import fetch_stanza, models_folder
from raycap.text.tokens import normalise
from tests.text.samples import AWKWARD, random_texts, show
from tests.text.tiny_stanza import build_tiny_stanza, build_tiny_tagger


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return build_tiny_stanza(tmp_path_factory.mktemp("stanza"))


def test_trees_are_decomposed_and_repaired(folder):
    parses = load_parser("stanza", str(folder)).parse(["a red dog runs.", "", "a man and woman"])
    assert list(map(show, parses)) == ["[a red dog] runs", "", "[a man] and woman"]


def test_merging_gives_back_any_caption(folder):
    parser = load_parser("stanza", str(folder))
    texts = AWKWARD + random_texts(100)
    assert [parse.words() for parse in parser.parse(texts)] == list(map(normalise, texts))
    assert parser.parse([]) == []


def test_stanza_can_teach_a_chunker(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("STANZA_RESOURCES_DIR", str(folder))
    (tmp_path / "captions").write_text("".join(f"{n}\ta red dog runs.\n" for n in range(20)))
    distill(tmp_path / "captions", tmp_path / "out", "stanza")
    [parse] = load_parser("chunker", str(tmp_path / "out")).parse(["a red dog runs"])
    assert show(parse) == "[a red dog] runs"


def test_damaged_and_missing_models_are_noticed(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    assert parser_identity("stanza", str(copy)) == parser_identity("stanza", str(folder))
    (copy / "en/pos/tiny.pt").write_bytes((folder / "en/pos/tiny.pt").read_bytes()[:500])
    assert parser_identity("stanza", str(copy)) != parser_identity("stanza", str(folder))
    with pytest.raises(RaycapError, match=r"do not load.*raycap fetch stanza"):
        load_parser("stanza", str(copy))
    (copy / "en/pretrain/tiny.pt").unlink()
    with pytest.raises(RaycapError, match=r"tiny\.pt is missing.*raycap fetch stanza"):
        parser_identity("stanza", str(copy))


def test_a_refused_file_format_is_not_blamed_on_the_download(folder, monkeypatch):
    def refuse(*args, **kwargs):
        raise pickle.UnpicklingError("a checkpoint that is not in the zipfile format")

    monkeypatch.setattr("torch.load", refuse)
    with pytest.raises(RaycapError, match="not in torch's zip format"):
        load_parser("stanza", str(folder))


def test_the_default_folder_is_stanzas_own():
    from stanza.resources.common import DEFAULT_MODEL_DIR

    assert str(models_folder(None)) == DEFAULT_MODEL_DIR


def test_a_failed_download_says_what_to_do(monkeypatch):
    def refuse(*args, **kwargs):
        raise ConnectionError("no route")

    monkeypatch.setattr("stanza.download", refuse)
    with pytest.raises(RaycapError, match=r"no route.*Check the network"):
        fetch_stanza()


def test_another_language_needs_only_its_tagger(tmp_path):
    tagged = [
        "ein/DET roter/ADJ hund/NOUN steht/VERB an/ADP der/DET ecke/NOUN ./PUNCT",
        "der/DET hund/NOUN ,/PUNCT ein/DET ball/NOUN",
    ]
    folder = str(build_tiny_tagger(tmp_path, "de", tagged))
    parser = load_parser("stanza", folder, "de")
    parses = parser.parse(["Ein roter Hund steht an der Ecke.", "", "der hund, ein ball"])
    assert list(map(show, parses)) == [
        "[ein roter hund] steht an [der ecke]",
        "",
        "[der hund] [ein ball]",
    ]
    texts = AWKWARD + random_texts(50) + ["hund " * 600]
    assert [parse.words() for parse in parser.parse(texts)] == list(map(normalise, texts))
    assert parser_identity("stanza", folder) == parser_identity("stanza", folder, "de")
    with pytest.raises(RaycapError, match=r"no tagger for 'fr'.*raycap fetch stanza-fr"):
        parser_identity("stanza", folder, "fr")
