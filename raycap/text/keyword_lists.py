"""Lists of tags or keywords, as stock sites and taggers put them in captions.

Parsers learn from sentences, where a comma may lie inside a noun phrase: "a big, brown dog". In
"Teamwork, Success, Partnership" each comma parts two things, so a phrase is cut there.
"""

import itertools
import re

from raycap.text.lexicon import DETERMINERS
from raycap.text.tokens import normalise_token
from raycap.text.word_counts import FUNCTION_WORDS, is_mostly_attribute

_COMMAS = frozenset(",\uff0c\u3001\u060c")
_BARS = frozenset(";|\uff1b\uff5c\u2022\u00b7#")  # No noun phrase holds one, in a list or not.
_SEPARATOR = re.compile(f"[{''.join(sorted(_COMMAS | _BARS))}]")
_MAX_KEYWORD_WORDS = 4


def may_hold_list(caption: str) -> bool:
    return bool(_SEPARATOR.search(caption))


def cut_between_keywords(
    tokens: list[str], phrases: list[tuple[int, int]]
) -> list[tuple[int, int]]:
    """The phrases, as spans of the tokens' normalised words, with none across two keywords."""
    words: list[str] = []
    commas, bars = set(), set()  # Each is the number of words before it.
    for token in tokens:
        if token in _COMMAS:
            commas.add(len(words))
        elif token in _BARS:
            bars.add(len(words))
        if word := normalise_token(token):
            words.append(word)
            if token in _BARS:  # As a word, it stands alone.
                bars.add(len(words))
    listing = _list_commas(words, commas | bars)
    pieces: list[tuple[int, int]] = []
    for start, end in phrases:
        inside = [at for at in range(start + 1, end) if at in listing or at in bars]
        if inside and _joins_adjectives(words, start, end, inside, commas | bars):
            inside = [at for at in inside if at in bars]
        pieces += itertools.pairwise([start, *inside, end])
    return [(start, end) for start, end in pieces if words[start] not in _BARS]


def _list_commas(words: list[str], separators: set[int]) -> set[int]:
    """The separators before and after each item in a run of two keywords or more."""
    items = list(itertools.pairwise(sorted({0, *separators, len(words)})))
    found: set[int] = set()
    for is_keyword, run in itertools.groupby(items, lambda item: _is_keyword(words[slice(*item)])):
        keywords = list(run)
        if is_keyword and len(keywords) > 1:
            found.update(*keywords)
    return found


def _is_keyword(words: list[str]) -> bool:
    return len(words) <= _MAX_KEYWORD_WORDS and FUNCTION_WORDS.isdisjoint(words)


def _joins_adjectives(
    words: list[str], start: int, end: int, commas: list[int], separators: set[int]
) -> bool:
    """Whether the phrase is like that in "a man with long, dark, curly hair"."""
    edges = {0, *separators, len(words)}
    is_in_sentence = words[start] in DETERMINERS or not {start, end} <= edges
    has_adjectives = all(is_mostly_attribute(words[at - 1]) for at in commas)
    return is_in_sentence and has_adjectives and end - commas[-1] > 1
