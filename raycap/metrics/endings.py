"""Captions that break off, as in "a man with a": the known failure of self-critical training."""

from collections.abc import Sequence

from raycap.text.lexicon import AUXILIARIES, CONJUNCTIONS, DETERMINERS

# Not "by", "around" and the like, with which people do end captions, nor "her" or "another".
_UNFINISHED = (
    DETERMINERS - {"her", "another"}
    | CONJUNCTIONS
    | AUXILIARIES
    | {"of", "in", "on", "at", "with", "to", "for", "from", "into", "onto", "near", "while", "'s"}
)


def ends_badly(words: Sequence[str]) -> bool:
    return bool(words) and words[-1] in _UNFINISHED
