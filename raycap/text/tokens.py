"""Splitting text by rules: into tokens and words as COCO scoring does, and into sentences.

Hand-written because pycocoevalcap's Penn Treebank tokenizer needs Java and writes into its package.
People's paragraphs are split by their tokens, since they often omit capitals and full stops. A
model's text is cut as it is written, so that generation can stop at the end of a sentence.
"""

import re
import string
import unicodedata
from functools import lru_cache

from raycap.text.lexicon import AUXILIARIES, CONJUNCTIONS, DETERMINERS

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
_WORD_END = rf"(?!{_LETTER})"
_ABBREVIATIONS = "mrs|mr|ms|dr|jr|sr|st|mt|ft|rd|ave|blvd|vs|etc|inc|co|corp|ltd|bros"
_FUSED = re.compile(
    rf"(?<={_LETTER})(?=(?ai:n't){_WORD_END})"
    rf"|(?<=\b(?ai:can))(?=(?ai:not){_WORD_END})"
    rf"|(?<=\b(?ai:gon|wan))(?=(?ai:na){_WORD_END})"
)
_TOKEN = re.compile(
    rf"""
      (?ai: (?:[a-z]\.){{2,8}} | (?:{_ABBREVIATIONS})\. ) {_WORD_END}
    | (?ai: n't | '(?:s|re|ve|ll|m|d|n'|[2-9]0s) ) {_WORD_END}
    | (?: [odlODL]'(?=[^\W_]{{3}}) | (?ai:ma'am){_WORD_END} ) {_LETTER}*
    | [0-9]+ (?:[.,:][0-9]+)+ (?:-{_LETTER}+)*
    | {_LETTER}+ (?: (?: [-/_] | \.(?=[^\W\d]) ) {_LETTER}+ )*
    | \.+ | -+ | \S
    """,
    re.VERBOSE,
)

# Capitalised, these begin a sentence even after an abbreviation, an initial or a line break.
_OPENER = re.compile(
    r"An?|The|There|This|That|These|Those|Its?|He|She|They|His|Her|Their|One|Two|Three|Some|[IO]n|At"
)
# The tokenizer keeps the stop of commoner abbreviations, such as "Mr." and "e.g.", in their token.
_SHORT_FORMS = frozenset({"approx", "capt", "dept", "fig", "prof", "sgt", "vol"})
_STOPS = (".", "!", "?", "\u3002")
_MISSING_SPACE = re.compile(r"(?<=[a-z]{2}\.)(?=[A-Z](?:[a-z]|\s))")

_SENTENCE_END = re.compile(
    r"""[.!?\u2026\u0964\u061f]+ (?:\ ?["\u201d\u00bb)\]]|['\u2019*])* (?=\s|$)
      | [\u3002\uff01\uff1f]+ [\u300d\u300f\u201d\uff09]*""",
    re.VERBOSE,
)
# An abbreviation, an initial or a list's number.
_NO_END = re.compile(
    r"(?:\b(?i:mrs?|ms|dr|jr|sr|st|mt|vs|prof|approx|e\.g|i\.e)|(?<!\w)[A-Z]|(?:^|\n)\s*\d+)\.$"
)
_CLAUSE = re.compile(r"[,;:\uff0c\u3001](?=\D)|\n")
_DANGLING = re.compile(
    r"(?:\s+(?:an?|the|and|or|but|of|in|on|at|to|with|for|from|by|that|which|while|is|are))+$"
)
_LONGEST_ABBREVIATION = 12

# Not "by", "around" and the like, with which people do end captions, nor "her" or "another".
_UNFINISHED = (
    DETERMINERS - {"her", "another"}
    | CONJUNCTIONS
    | AUXILIARIES
    | {"of", "in", "on", "at", "with", "to", "for", "from", "into", "onto", "near", "while", "'s"}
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


def split_sentences(paragraph: str) -> list[str]:
    """Each sentence has at least one word, and has spaces between its tokens."""
    sentences: list[list[str]] = [[]]
    for line in _MISSING_SPACE.sub(" ", paragraph).splitlines():
        tokens = tokenize(line)
        for earlier, last, token in zip(["", "", *tokens], ["", *tokens], tokens, strict=False):
            if _begins_sentence(earlier, last, token):
                sentences.append([])
            sentences[-1].append(token)
        if sentences[-1] and sentences[-1][-1] in _STOPS:
            sentences.append([])
    return [" ".join(tokens) for tokens in sentences if any(map(normalise_token, tokens))]


def _begins_sentence(earlier: str, last: str, token: str) -> bool:
    """Whether `token` does, after the two tokens before it in its line."""
    is_initial = len(earlier) == 1 and earlier.isupper()
    is_number = earlier.lower() == "no" and token.isdigit()
    shortened = last == "." and (is_initial or is_number or earlier.lower() in _SHORT_FORMS)
    if last in _STOPS and not shortened:
        return True
    return bool(_OPENER.fullmatch(token)) and (not last or last.endswith("."))


def sentence_ends(text: str) -> list[int]:
    """The index after each sentence. A stop inside quotation marks ends none."""
    return [
        end
        for end in (found.end() for found in _SENTENCE_END.finditer(text))
        if not _NO_END.search(text, max(end - _LONGEST_ABBREVIATION, 0), end)
        and not _in_quotes(text[:end])
    ]


def _in_quotes(text: str) -> bool:
    # A quotation mark after a digit means inches.
    straight = text.count('"') % 2 and re.search(r'(?:^|[\s(])"[^"]*$', text)
    return bool(straight) or text.count("\u201c") > text.count("\u201d") + text.count("\u201e")


def whole_sentences(text: str, most: int, was_cut: bool) -> str:
    """Up to `most` sentences. Of a text that `was_cut` at a limit, the broken end is dropped."""
    text = text.strip()
    ends = sentence_ends(text)[:most]
    if len(ends) == most or (ends and was_cut):
        return text[: ends[-1]]
    if not was_cut:
        return text
    clauses = [found.start() for found in _CLAUSE.finditer(text) if found.start() > len(text) / 3]
    # The last word may be half a word, or half a character.
    kept = text[: clauses[-1]] if clauses else text.rpartition(" ")[0] or text
    kept = _DANGLING.sub("", kept.rstrip("\ufffd ,;:"))
    stop = "" if kept.endswith(".") else "."
    quote = '"' if kept.count('"') % 2 else ""
    return kept + quote + stop


def ends_badly(text: str) -> bool:
    """Whether any sentence of a normalised caption ends in a word such as "a" or "with"."""
    return any(sentence.rpartition(" ")[2] in _UNFINISHED for sentence in text.split("."))
