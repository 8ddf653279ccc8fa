"""Captions to tokens and words, by the Penn Treebank conventions that COCO scoring uses.

Hand-written because pycocoevalcap's tokenizer needs Java and writes into its package folder.
"""

import re
import string
import unicodedata
from functools import lru_cache

# Raise this whenever any caption may normalise differently: vocabularies depend on it.
NORMALISER_VERSION = 1

_DROPPED = frozenset("!\"'(),-.:;?[]`{}")
_UNSPACED_SCRIPTS = ("CJK UNIFIED", "CJK COMPATIBILITY", "HIRAGANA", "KATAKANA")
_RESPELLED = {
    **dict.fromkeys("\u2018\u2019\u02bc\u00b4", "'"),
    **dict.fromkeys("\u2010\u2011", "-"),
    **dict.fromkeys("\u2013\u2014", " -- "),
    **dict.fromkeys("\u201c\u201d", '"'),
    "\u200b": " ",
    # The only letter whose lower case is two characters.
    "\u0130": "i",
}
_RESPELLED_ONE_TO_ONE = {ord(old): new for old, new in _RESPELLED.items() if len(new) == 1}

# Defined by exclusion, because \w leaves out the vowel signs of many scripts.
_LETTER = rf"[^\s{re.escape(string.punctuation)}]"
_END = rf"(?!{_LETTER})"
_ABBREVIATIONS = "mrs|mr|ms|dr|jr|sr|st|mt|ft|rd|ave|blvd|vs|etc|inc|co|corp|ltd|bros"
_FUSED = re.compile(
    rf"(?<={_LETTER})(?=(?ai:n't){_END})"
    rf"|(?<=\b(?ai:can))(?=(?ai:not){_END})"
    rf"|(?<=\b(?ai:gon|wan))(?=(?ai:na){_END})"
)
_TOKEN = re.compile(
    rf"""
      (?ai: (?:[a-z]\.){{2,8}} | (?:{_ABBREVIATIONS})\. ) {_END}
    | (?ai: n't | '(?:s|re|ve|ll|m|d|n'|[2-9]0s) ) {_END}
    | (?: [odlODL]'(?=[^\W_]{{3}}) | (?ai:ma'am){_END} ) {_LETTER}*
    | [0-9]+ (?:[.,:][0-9]+)+ (?:-{_LETTER}+)*
    | {_LETTER}+ (?: (?: [-/_] | \.(?=[^\W\d]) ) {_LETTER}+ )*
    | \.+ | -+ | \S
    """,
    re.VERBOSE,
)


def tokenize(caption: str) -> list[str]:
    """Split a caption for a parser, keeping case and punctuation."""
    return [token for piece in caption.split() for token in _tokens(piece)]


def normalise(caption: str) -> list[str]:
    """The words of a caption for training and scoring: lower case, without punctuation."""
    return [word for piece in caption.split() for word in _words(piece)]


@lru_cache(maxsize=1 << 16)
def normalise_token(token: str) -> str:
    """A token's normalised form, which is empty for punctuation."""
    if _is_punctuation(token[0]) and all(map(_is_punctuation, token)):
        return ""
    return unicodedata.normalize("NFC", token.lower())


def is_unspaced(char: str) -> bool:
    """Whether its script has no spaces, so that each character is a word."""
    return not char.isascii() and unicodedata.name(char, "").startswith(_UNSPACED_SCRIPTS)


def comparable(text: str) -> str:
    """Spelled as in normalised words. No character becomes two, and an invisible one is dropped."""
    visible = (char for char in text if not _is_invisible(char))
    return "".join(visible).translate(_RESPELLED_ONE_TO_ONE).lower()


@lru_cache(maxsize=1 << 16)
def _words(piece: str) -> tuple[str, ...]:
    return tuple(filter(None, map(normalise_token, _tokens(piece))))


@lru_cache(maxsize=1 << 16)
def _tokens(piece: str) -> tuple[str, ...]:
    tokens = [_clean(piece)]
    # Splitting until nothing changes is what makes `normalise` idempotent.
    while True:
        finer = [part for token in tokens for part in _TOKEN.findall(_FUSED.sub(" ", token))]
        if finer == tokens:
            return tuple(tokens)
        tokens = finer


def _clean(piece: str) -> str:
    if piece.isascii() and piece.isprintable():
        return piece
    visible = "".join(char for char in piece if not _is_invisible(char))
    return "".join(map(_respell, unicodedata.normalize("NFC", visible)))


def _is_invisible(char: str) -> bool:
    is_variation_selector = "\ufe00" <= char <= "\ufe0f"
    return char not in _RESPELLED and (is_variation_selector or unicodedata.category(char) == "Cf")


def _respell(char: str) -> str:
    """Put spaces around a character that is a token by itself, and blank an unprintable one."""
    if char in _RESPELLED:
        return _RESPELLED[char]
    kind = unicodedata.category(char)[0]
    if kind == "C":
        return " "
    if char.isascii():
        return char
    if kind in "PS" or is_unspaced(char):
        return f" {char} "
    return char


def _is_punctuation(char: str) -> bool:
    if char.isascii():
        return char in _DROPPED
    kind = unicodedata.category(char)[0]
    is_emoji = kind == "S" and char > "\uffff"
    return kind == "P" or is_emoji
