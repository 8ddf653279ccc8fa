"""Noun phrases from Universal Dependencies' part-of-speech tags, which all languages share.

Constituency treebanks exist for few languages, and each has labels of its own.
"""

import re
from collections.abc import Sequence

from raycap.text.decompose import Span

_LETTERS = {"DET": "d", "NUM": "d", "ADJ": "a", "ADV": "v", "CCONJ": "c", "NOUN": "n", "PROPN": "p"}
_ADJECTIVES = r"(?:v*a(?:c?v*a)*)"
_PHRASE = re.compile(rf"(?P<before>d*{_ADJECTIVES}?(?:n|p+))(?P<after>{_ADJECTIVES}(?![anp]))?")


def noun_phrases(tags: Sequence[str]) -> list[Span]:
    """For words without punctuation. All but a span's last word are that word's attributes.

    An adjective after its noun, as in "un perro negro corre", goes with the next skeleton word.
    """
    is_attribute = [False] * len(tags)
    for found in _PHRASE.finditer("".join(_LETTERS.get(tag, "-") for tag in tags)):
        for place in range(*found.span()):
            is_attribute[place] = place != found.end("before") - 1
    runs = re.finditer("1+0", "".join(str(int(x)) for x in is_attribute))
    return [run.span() for run in runs]
