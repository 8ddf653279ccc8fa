"""Finding a caption's normalised words in its text, and so how each was written."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from raycap.text.tokens import comparable

# Normalising drops these, but "-10" and ".5" are other numbers than "10" and "5".
_SIGN = re.compile(r"(?:^|(?<=[\s(\u2e80-\uffff]))[-\u2013]?\.?\Z")
_SIGNED = re.compile(r"[-.]+(?=\d)")
_STOP = re.compile(r"[.!?\u2026\u3002\uff01\uff1f\n]")


@dataclass(frozen=True)
class Alignment:
    """gaps[0] + forms[0] + gaps[1] + … + gaps[-1] is the text."""

    words: list[str]  # Normalised, but a number keeps its sign.
    forms: list[str]
    gaps: list[str]  # The spaces and punctuation before each word, and after the last.


def align(text: str, words: Sequence[str]) -> Alignment | None:
    """None if `words` are not those of `text`."""
    text = unicodedata.normalize("NFC", text.strip())
    places = [place for place, char in enumerate(text) if _fold(char)]
    folded, searched, done = "".join(map(_fold, text)), 0, 0
    found = Alignment([], [], [])
    for word in words:
        if not word or (first := folded.find(word.replace("ς", "σ"), searched)) < 0:  # noqa: RUF001
            return None
        searched = first + len(word)
        start, end = places[first], places[searched - 1] + 1
        if word[0].isdigit() and (sign := _SIGN.search(text, done, start)):
            word, start = sign[0].replace("\u2013", "-") + word, sign.start()
        found.words.append(word)
        found.forms.append(text[start:end])
        found.gaps.append(text[done:start])
        done = end
    found.gaps.append(text[done:])
    return found


def may_have_signs(text: str) -> bool:
    return bool(re.search(r"[-\u2013.]\d", text))


def unsigned(word: str) -> str:
    return word[sign.end() :] if (sign := _SIGNED.match(word)) else word


def word_of(form: str) -> str:
    """As in `Alignment.words`."""
    return comparable(form).replace("\u2013", "-")


def starts_sentence(gaps: Sequence[str], place: int) -> bool:
    return not place or bool(_STOP.search(gaps[place]))


def count_forms(alignments: Iterable[Alignment | None]) -> Counter[str]:
    """How words are written, apart from the capital that any word gets at a sentence's start."""
    return Counter(
        form
        for found in filter(None, alignments)
        for place, form in enumerate(found.forms)
        if not (form[0].isupper() and form[1:] == form[1:].lower())
        or not starts_sentence(found.gaps, place)
    )


@lru_cache(maxsize=1 << 14)
def _fold(char: str) -> str:
    return comparable(char).replace("ς", "σ")  # noqa: RUF001
