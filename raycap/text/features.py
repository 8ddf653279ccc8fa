"""The chunker's CRF features.

Case and final punctuation are left out, so neither can change a decomposition. Stored chunkers
depend on these exact strings: a change needs a new format in `chunker_file`, beside this one.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import compress

from raycap.text.tokens import normalise_token

_PAUSE = "<pause>"
_PAUSES = frozenset({",", ";", ":", ".", "!", "?", "(", ")", "-", "--", "..."})
_ENDINGS = ("ing", "ed", "ly", "ss", "s")


@dataclass(slots=True)
class _Word:
    """One word's features, as seen from itself and from each of its four neighbours."""

    text: bytes
    kind: bytes
    own: tuple[bytes, ...]
    two_back: tuple[bytes, ...]
    one_back: tuple[bytes, ...]
    one_ahead: tuple[bytes, ...]
    two_ahead: tuple[bytes, ...]
    # Prefixes of the bigram features that start with this word.
    pair_back: bytes
    pair_ahead: bytes


class Features:
    """Word, affix, word-class and neighbour features, as bytes so CRFsuite need not encode them."""

    def __init__(self, word_classes: Mapping[str, str]) -> None:
        self._classes = word_classes
        self._describe = lru_cache(maxsize=1 << 15)(self._describe_uncached)

    def __call__(self, tokens: Sequence[str]) -> tuple[list[str], list[list[bytes]]]:
        """The normalised words among the tokens, and the features of each."""
        items = _words_and_pauses(tokens)
        padded = list(map(self._describe, ("<s>", "<s>", *items, "</s>", "</s>")))
        rows = list(map(_row, padded, padded[1:], padded[2:], padded[3:], padded[4:]))
        if _PAUSE not in items:
            return items, rows
        kept = [item != _PAUSE for item in items]
        return list(compress(items, kept)), list(compress(rows, kept))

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
            pair_back=b"ww-=%b " % text,
            pair_ahead=b"ww+=%b " % text,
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


def _row(far_left: _Word, left: _Word, word: _Word, right: _Word, far: _Word) -> list[bytes]:
    return [
        *word.own,
        *far_left.two_back,
        *left.one_back,
        *right.one_ahead,
        *far.two_ahead,
        left.pair_back + word.text,
        word.pair_ahead + right.text,
        *_kinds(left.kind, word.kind, right.kind),
    ]


@cache  # There are a few dozen kinds.
def _kinds(left: bytes, own: bytes, right: bytes) -> tuple[bytes, ...]:
    return (
        b"kk-=%b %b" % (left, own),
        b"kk+=%b %b" % (own, right),
        b"kkk=%b %b %b" % (left, own, right),
    )


def _words_and_pauses(tokens: Sequence[str]) -> list[str]:
    """The words, with a marker wherever punctuation separates two of them.

    The marker is a neighbour like any word, so "toilet, sink" does not look like a compound.
    """
    items: list[str] = []
    paused = False
    for token in tokens:
        if word := normalise_token(token):
            items += (_PAUSE, word) if paused and items else (word,)
            paused = False
        elif token in _PAUSES:
            paused = True
    return items
