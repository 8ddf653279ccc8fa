import os
import shutil
import zipfile
from collections import OrderedDict
from functools import partial

import pytest
import torch

from raycap.cli.tools import fetch_one
from raycap.errors import RaycapError
from raycap.recipes import load_config
from raycap.runs import RunFolder
from raycap.stages.dry_run import describe_run
from raycap.storage import Location
from raycap.text.distill import distill
from raycap.text.parsers import load_parser, parser_identity
from raycap.text.stanza_files import read_legacy_checkpoint
from raycap.text.stanza_parser import fetch_stanza, models_folder
from raycap.text.tokens import normalise
from tests.datasets import TINY_RUN, write_table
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
    with pytest.raises(RaycapError, match=r"pos/tiny\.pt does not load.*raycap fetch stanza"):
        load_parser("stanza", str(copy))
    (copy / "en/pretrain/tiny.pt").unlink()
    with pytest.raises(RaycapError, match=r"tiny\.pt is missing.*raycap fetch stanza"):
        parser_identity("stanza", str(copy))


def test_stanzas_own_format_is_read_as_torch_would_and_left_as_it_is(folder, tmp_path):
    assert not any(map(zipfile.is_zipfile, folder.rglob("*.pt")))
    table = torch.arange(12.0).view(3, 4)
    content = {"view": table[1:, ::2], "table": torch.nn.Parameter(table), "none": torch.zeros(0)}
    content |= {"flags": table > 3, "half": table.bfloat16(), "count": torch.tensor(7)}
    plain = {"words": {"é", "猫"}, "sizes": OrderedDict(a=(1, None))}
    torch.save([content, plain], tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    tensors, others = read_legacy_checkpoint(tmp_path / "old.pt")
    torch.testing.assert_close(tensors, content, rtol=0, atol=0)
    assert others == plain


def test_a_model_that_holds_code_is_refused_unrun(folder, tmp_path):
    class Code:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    copy = shutil.copytree(folder, tmp_path / "copy")
    torch.save(Code(), copy / "en/pos/tiny.pt", _use_new_zipfile_serialization=False)
    with pytest.raises(RaycapError, match="mkdir, which is not plain data"):
        load_parser("stanza", str(copy))
    assert not (tmp_path / "ran").exists()


def test_fetching_and_a_dry_run_try_the_models(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("STANZA_RESOURCES_DIR", str(copy := shutil.copytree(folder, tmp_path / "c")))
    monkeypatch.setattr("stanza.download", lambda *_, **__: None)
    config = load_config("default", TINY_RUN | {"text.parser": "stanza"})
    data, run = str(write_table(tmp_path / "data", 5)), RunFolder(Location.of(tmp_path / "run"))
    assert "ready" in fetch_one("stanza") and describe_run(data, config, run, False)["plan"]
    (copy / "en/constituency/tiny.pt").write_bytes((copy / "en/pos/tiny.pt").read_bytes())
    for command in (partial(fetch_one, "stanza"), partial(describe_run, data, config, run, False)):
        with pytest.raises(RaycapError, match="they do not load"):
            command()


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
