"""Captions that break off, as in "a man with a": the known failure of self-critical training."""

from raycap.text.lexicon import AUXILIARIES, CONJUNCTIONS, DETERMINERS

# Not "by", "around" and the like, with which people do end captions, nor "her" or "another".
_UNFINISHED = (
    DETERMINERS - {"her", "another"}
    | CONJUNCTIONS
    | AUXILIARIES
    | {"of", "in", "on", "at", "with", "to", "for", "from", "into", "onto", "near", "while", "'s"}
)


def ends_badly(text: str) -> bool:
    """Whether any sentence of a normalised caption ends in a word such as "a" or "with"."""
    return any(sentence.rpartition(" ")[2] in _UNFINISHED for sentence in text.split("."))
