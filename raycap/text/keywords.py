"""A caption's keywords, as a picture library files them: the things that it names."""

import threading
from functools import cache

from raycap.text.decompose import Decomposition
from raycap.text.lexicon import TRAILERS
from raycap.text.parsers import Parser, load_parser
from raycap.text.word_counts import FUNCTION_WORDS, looks_english

# Nouns that only place, count or introduce another: "in front of", "a group of", "Alt text:".
_RELATIONAL = """front top side middle back edge end bottom background foreground distance midst
    group pair bunch lot body set piece kind type number view picture photo image alt text caption
    it he she they him them one other others each something someone there that this who which"""
_NO_KEYWORDS = FUNCTION_WORDS | TRAILERS | frozenset(_RELATIONAL.split())
_TAGGING = threading.Lock()  # A CRFsuite tagger holds the sentence that it is tagging.


def keywords(caption: Decomposition) -> list[str]:
    """The heads of its noun phrases. In another language than English, its content words."""
    sentences = [words for sentence in caption.sentences() if (words := sentence.words())]
    found = caption.words()
    if looks_english(found):
        with _TAGGING:
            chunked = _chunker().chunk_all(sentences)
        found = [words[end - 1] for words, phrases in chunked for _, end in phrases]
    named = (word for word in found if word not in _NO_KEYWORDS and any(map(str.isalpha, word)))
    return list(dict.fromkeys(named))


@cache
def _chunker() -> Parser:
    return load_parser("chunker")
