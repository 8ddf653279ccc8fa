"""stanza's English constituency parser, its taggers for other languages, and their files.

Few languages have a constituency treebank, and each has labels of its own. So their noun phrases
come from Universal Dependencies' part-of-speech tags. stanza is slow to import, so that is put off.
"""

import hashlib
import importlib.metadata
import json
import os
import re
import runpy
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from raycap.errors import RaycapError, first_line
from raycap.text.decompose import Chunks, Parser, Span
from raycap.text.tokens import normalise_token
from raycap.text.trees import Tree, TreeParser

_LONGEST_PIECE = 500  # Tokens for the tagger at a time.
_LETTERS = {"DET": "d", "NUM": "d", "ADJ": "a", "ADV": "v", "CCONJ": "c", "NOUN": "n", "PROPN": "p"}
_ADJECTIVES = r"(?:v*a(?:c?v*a)*)"
_PHRASE = re.compile(rf"(?P<before>d*{_ADJECTIVES}?(?:n|p+))(?P<after>{_ADJECTIVES}(?![anp]))?")


class StanzaParser(TreeParser):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._pipeline = _load_pipeline(folder, "en")

    def trees(self, sentences: list[list[str]]) -> list[Tree]:
        trees = [Tree() for _ in sentences]
        for tree, parsed in zip(trees, self._pipeline(sentences).sentences, strict=True):
            _add_phrases(parsed.constituency, tree)
        return trees


def _add_phrases(node: Any, tree: Tree) -> None:
    if node.is_preterminal():
        tree.tokens.append(node.children[0].label)
        tree.tags.append(node.label)
        return
    start = len(tree.tokens)
    for child in node.children:
        _add_phrases(child, tree)
    tree.close_phrase(node.label, start)


class StanzaTagger(Parser):
    """The parser of every language but English."""

    english = False

    def __init__(self, folder: Path, language: str) -> None:
        self._pipeline = _load_pipeline(folder, language)

    def chunk_all(self, captions: Sequence[list[str]]) -> list[Chunks]:
        size = _LONGEST_PIECE
        pieces = [tokens[n : n + size] for tokens in captions for n in range(0, len(tokens), size)]
        tagged = self._pipeline(pieces).sentences if pieces else []
        tags = (word.upos for piece in tagged for word in piece.words)
        chunked = []
        for tokens in captions:
            pairs = zip(map(normalise_token, tokens), tags, strict=False)
            kept = [(word, tag) for word, tag in pairs if word]
            chunked.append(([word for word, _ in kept], noun_phrases([tag for _, tag in kept])))
        return chunked


def noun_phrases(tags: Sequence[str]) -> list[Span]:
    """For words without punctuation. All but a span's last word are that word's attributes.

    An adjective after its noun, as in "un perro negro corre", goes with the next skeleton word.
    """
    roles = ["s"] * len(tags)  # Skeleton word or attribute.
    for found in _PHRASE.finditer("".join(_LETTERS.get(tag, "-") for tag in tags)):
        roles[found.start() : found.end()] = "a" * len(found[0])
        roles[found.end("before") - 1] = "s"
    return [run.span() for run in re.finditer("a+s", "".join(roles))]


def load_stanza(model: str | None, language: str) -> Parser:
    folder = models_folder(model)
    language = _language_of(folder, language)
    return StanzaParser(folder) if language == "en" else StanzaTagger(folder, language)


def _processors(language: str) -> list[str]:
    """The steps after the tokenizer, which only passes raycap's tokens on."""
    return ["pos", "constituency"] if language == "en" else ["pos"]


def _load_pipeline(folder: Path, language: str) -> Any:
    """Load a copy that torch accepts. stanza's own files stay as its checksums expect them."""
    files = _model_files(folder, language)
    import stanza

    from raycap.text.stanza_files import copy_as_zip

    # A damaged checkpoint fails in many ways.
    with tempfile.TemporaryDirectory(prefix="raycap-stanza-") as copy:
        shutil.copy(folder / "resources.json", copy)
        for name in (file.relative_to(folder) for file in files):
            try:
                copy_as_zip(folder / name, copy / name)
            except Exception as error:
                cause = f"{name} does not load ({first_line(error)})"
                raise _models_error(folder, language, cause) from error
        try:
            return stanza.Pipeline(
                language,
                dir=copy,
                processors=",".join(["tokenize", *_processors(language)]),
                tokenize_pretokenized=True,
                download_method=None,
                constituency_batch_size=128,
                use_gpu=False,
                logging_level="ERROR",
            )
        except Exception as error:
            cause = f"they do not load ({type(error).__name__})"
            raise _models_error(folder, language, cause) from error


def models_folder(model: str | None) -> Path:
    """The given resources folder, or else the one that stanza itself would use."""
    if named := model or os.environ.get("STANZA_RESOURCES_DIR"):
        return Path(named).expanduser()
    version_file = importlib.metadata.distribution("stanza").locate_file("stanza/_version.py")
    version = runpy.run_path(str(version_file))["__resources_version__"]
    return user_cache_path("stanza", "StanfordNLP", version) / "resources"


def _language_of(folder: Path, asked: str) -> str:
    """`auto` is English, unless the folder has the models of just one other language."""
    if asked != "auto":
        return asked
    present = [tagger.parent.name for tagger in folder.glob("*/pos")]
    return present[0] if len(present) == 1 else "en"


def _model_files(folder: Path, language: str) -> list[Path]:
    """The files that the pipeline loads. Raises if any is missing."""
    index = folder / "resources.json"
    try:
        languages = json.loads(index.read_bytes())
        code = languages[language].get("alias", language)
        listed = languages[code]
        files = []
        for processor in _processors(language):
            package = listed["packages"]["default"][processor]
            needs = listed[processor][package].get("dependencies", [])
            names = [(processor, package), *((need["model"], need["package"]) for need in needs)]
            files += [folder / code / kind / f"{name}.pt" for kind, name in names]
    except OSError as error:
        cause = f"cannot read {index.name} ({error.strerror})"
        raise _models_error(folder, language, cause) from error
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        wanted = "English constituency parser" if language == "en" else f"tagger for '{language}'"
        raise _models_error(folder, language, f"{index.name} lists no {wanted}") from error
    for file in files:
        if not file.is_file():
            raise _models_error(folder, language, f"{file.relative_to(folder)} is missing")
    return sorted(set(files))


def models_fingerprint(model: str | None, language: str) -> str:
    folder = models_folder(model)
    digest = hashlib.sha256(importlib.metadata.version("stanza").encode())
    for path in _model_files(folder, _language_of(folder, language)):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def _fetch_command(language: str) -> str:
    return f"`raycap fetch stanza{'' if language == 'en' else f'-{language}'}`"


def _models_error(folder: Path, language: str, cause: str) -> RaycapError:
    other = ", or use the chunker, which needs no download" if language == "en" else ""
    return RaycapError(
        f"No usable stanza models in {folder}: {cause}. Run {_fetch_command(language)}{other}."
    )


def fetch_stanza(language: str = "en") -> None:
    """Download the language's models into stanza's cache."""
    import stanza

    folder = models_folder(None)
    processors = ",".join(["tokenize", *_processors(language)])
    try:
        stanza.download(
            language, model_dir=str(folder), processors=processors, logging_level="WARN"
        )
    except Exception as error:  # each of stanza's download back ends has its own exceptions
        raise RaycapError(
            f"Cannot download stanza's models into {folder}: {error}. Check the network, or "
            f"copy that folder from a machine where {_fetch_command(language)} has run."
        ) from error
