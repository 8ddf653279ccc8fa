"""What the chunker sees of a caption.

Case and final punctuation are left out, so neither can change a decomposition. Stored chunkers
depend on these exact strings: a change needs a new format in `chunker_file`, beside this one.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from raycap.text.tokens import word_of

_PAUSE = "<pause>"
_PAUSES = frozenset({",", ";", ":", ".", "!", "?", "(", ")", "-", "--", "..."})
_ENDINGS = ("ing", "ed", "ly", "ss", "s")


class _Word(NamedTuple):
    """One word's features, as seen from itself and from each of its four neighbours."""

    text: bytes
    kind: bytes
    own: tuple[bytes, ...]
    two_back: tuple[bytes, ...]
    one_back: tuple[bytes, ...]
    one_ahead: tuple[bytes, ...]
    two_ahead: tuple[bytes, ...]


class Features:
    """Word, affix, word-class and neighbour features. Bytes spare CRFsuite an encoding each."""

    def __init__(self, word_classes: Mapping[str, str]) -> None:
        self._classes = word_classes
        self._describe = lru_cache(maxsize=1 << 15)(self._describe_uncached)

    def __call__(self, tokens: Sequence[str]) -> tuple[list[str], list[tuple[bytes, ...]]]:
        """The normalised words among the tokens, and the features of each."""
        items = _words_and_pauses(tokens)
        padded = list(map(self._describe, ("<s>", "<s>", *items, "</s>", "</s>")))
        rows = [_row(*padded[at : at + 5]) for at, item in enumerate(items) if item != _PAUSE]
        return [item for item in items if item != _PAUSE], rows

    def _describe_uncached(self, word: str) -> _Word:
        text, kind = word.encode(), self._kind(word).encode()
        # A short word has no suffix, or "hat" would be treated like "that".
        suffix = word[-3:].encode() if len(word) > 3 else b"^" + text
        affixes = (b"s3=" + suffix, b"s2=" + word[-2:].encode(), b"p3=" + word[:3].encode())
        return _Word(
            text,
            kind,
            own=(b"w=" + text, b"k=" + kind, *affixes),
            two_back=(b"w-2=" + text, b"k-2=" + kind),
            one_back=(b"w-1=" + text, b"s-1=" + suffix),
            one_ahead=(b"w+1=" + text, b"s+1=" + suffix),
            two_ahead=(b"w+2=" + text, b"k+2=" + kind),
        )

    def _kind(self, word: str) -> str:
        if word in self._classes:
            return self._classes[word]
        if word in ("<s>", "</s>", _PAUSE, "and", "of", "is", "are", "'s"):
            return word
        if word[0].isdigit():
            return "number"
        # The ending must follow a stem: "bed", "sled" and "ring" are not verb forms.
        return next((f"-{end}" for end in _ENDINGS if word[3:].endswith(end)), "other")


def _row(far_left: _Word, left: _Word, word: _Word, right: _Word, far: _Word) -> tuple[bytes, ...]:
    return (
        *word.own,
        *far_left.two_back,
        *left.one_back,
        *right.one_ahead,
        *far.two_ahead,
        b"ww-=%b %b" % (left.text, word.text),
        b"ww+=%b %b" % (word.text, right.text),
        b"kk-=%b %b" % (left.kind, word.kind),
        b"kk+=%b %b" % (word.kind, right.kind),
        b"kkk=%b %b %b" % (left.kind, word.kind, right.kind),
    )


def _words_and_pauses(tokens: Sequence[str]) -> list[str]:
    """The words, with a marker wherever punctuation parts two of them.

    The marker is a neighbour like any word, so "toilet, sink" does not look like a compound.
    """
    items: list[str] = []
    paused = False
    for token in tokens:
        if word := word_of(token):
            items += (_PAUSE, word) if paused and items else (word,)
            paused = False
        elif token in _PAUSES:
            paused = True
    return items
