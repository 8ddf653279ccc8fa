"""Choosing a parser by name, and finding a caption's keywords with the built-in one.

Importing this, or using the chunker, loads neither torch nor numpy.
"""

import hashlib
import threading
from functools import cache
from pathlib import Path

from raycap.errors import RaycapError
from raycap.jvm import BUNDLES, fetch_jars, require_jars, require_java
from raycap.text import stanza_parser
from raycap.text.chunker import SHIPPED_MODEL, Chunker, model_checksum, read_model
from raycap.text.decompose import RULES_VERSION, Decomposition, Parser
from raycap.text.lexicon import TRAILERS
from raycap.text.tokens import NORMALISER_VERSION, is_unspaced
from raycap.text.trees import CoreNLPParser
from raycap.text.word_counts import FUNCTION_WORDS, looks_english

PARSERS = ("chunker", "stanza", "corenlp", "corenlp-sr")

# Nouns that only place, count or introduce another: "in front of", "a group of", "Alt text:".
_RELATIONAL = """front top side middle back edge end bottom background foreground distance midst
    group pair bunch lot body set piece kind type number view picture photo image alt text caption
    i we us you it he she they him them one other others each something someone there that this
    who which"""
_NO_KEYWORDS = FUNCTION_WORDS | TRAILERS | frozenset(_RELATIONAL.split())
_TAGGING = threading.Lock()  # A CRFsuite tagger holds the sentence that it is tagging.


def load_parser(name: str, model: str | None = None, language: str = "auto") -> Parser:
    """`model` is a chunker file or a stanza resources folder. Only stanza reads `language`."""
    _check(name, model)
    if name == "chunker":
        return Chunker(read_model(_chunker_path(model)))
    if name == "stanza":
        return stanza_parser.load_stanza(model, language)
    return CoreNLPParser(name)


def parser_identity(name: str, model: str | None = None, language: str = "auto") -> str:
    """A cache key that changes whenever the parser's output may, and not when its files move.

    Raises if the parser cannot run here.
    """
    _check(name, model)
    if name == "chunker":
        digest = model_checksum(_chunker_path(model))
    elif name == "stanza":
        digest = stanza_parser.models_fingerprint(model, language)
    else:
        require_java("CoreNLP")
        require_jars(name)
        digest = hashlib.sha256(" ".join(BUNDLES[name]).encode()).hexdigest()
    return f"{name}-{digest[:16]}-n{NORMALISER_VERSION}-r{RULES_VERSION}"


def try_parser(name: str, model: str | None = None, language: str = "auto") -> None:
    """Parse one sentence, so that a fault shows before machines are rented."""
    load_parser(name, model, language).parse(["a brown dog runs on the grass"])


def fetch_parser(name: str, language: str = "auto") -> None:
    if name == "stanza":
        language = "en" if language == "auto" else language
        stanza_parser.fetch_stanza(language)
        try_parser(name, None, language)
    elif name != "chunker":
        fetch_jars(name)


def _check(name: str, model: str | None) -> None:
    if name not in PARSERS:
        raise RaycapError(f"There is no parser called {name!r}. Choose {', '.join(PARSERS)}.")
    if model and name in BUNDLES:
        raise RaycapError(f"{model}: the parser {name} takes no model. Leave it out.")


def _chunker_path(model: str | None) -> Path:
    return Path(model).expanduser() if model else SHIPPED_MODEL


def keywords(caption: Decomposition) -> list[str]:
    """The things that it names, as a picture library files them.

    They are the heads of its noun phrases, or in another language than English its content words.
    """
    sentences = [words for sentence in caption.sentences() if (words := sentence.words())]
    found = caption.words()
    if looks_english(found):
        with _TAGGING:
            chunked = _chunker().chunk_all(sentences)
        found = [words[end - 1] for words, phrases in chunked for _, end in phrases]
    named = (word for word in found if word not in _NO_KEYWORDS and any(map(str.isalpha, word)))
    # Chinese and Japanese are split into characters, which are no keywords.
    return list(dict.fromkeys(word for word in named if not is_unspaced(word[0])))


@cache
def _chunker() -> Parser:
    return load_parser("chunker")
