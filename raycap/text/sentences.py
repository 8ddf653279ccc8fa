"""Split paragraphs into sentences by rules, since people often omit capitals and full stops."""

import re
from collections.abc import Iterator

from raycap.text.tokens import normalise_token, tokenize

# Capitalised, these begin a sentence even after an abbreviation, an initial or a line break.
_OPENER = re.compile(
    r"An?|The|There|This|That|These|Those|Its?|He|She|They|His|Her|Their|One|Two|Three|Some|[IO]n|At"
)
# The tokenizer keeps the stop of commoner abbreviations, such as "Mr." and "e.g.", in their token.
_SHORT_FORMS = frozenset({"approx", "capt", "dept", "fig", "prof", "sgt", "vol"})
_STOPS = (".", "!", "?", "\u3002")
_MISSING_SPACE = re.compile(r"(?<=[a-z]{2}\.)(?=[A-Z](?:[a-z]|\s))")


def split_sentences(paragraph: str) -> list[str]:
    """Each sentence has at least one word, and has spaces between its tokens."""
    sentences: list[list[str]] = [[]]
    for line in _MISSING_SPACE.sub(" ", paragraph).splitlines():
        for token, begins in _mark_starts(tokenize(line)):
            if begins:
                sentences.append([])
            sentences[-1].append(token)
        if sentences[-1] and sentences[-1][-1] in _STOPS:
            sentences.append([])
    return [" ".join(tokens) for tokens in sentences if any(map(normalise_token, tokens))]


def _mark_starts(tokens: list[str]) -> Iterator[tuple[str, bool]]:
    """Each token, and whether a sentence begins with it."""
    for earlier, last, token in zip(["", "", *tokens], ["", *tokens], tokens, strict=False):
        is_initial = len(earlier) == 1 and earlier.isupper()
        is_number = earlier.lower() == "no" and token.isdigit()
        shortened = last == "." and (is_initial or is_number or earlier.lower() in _SHORT_FORMS)
        if last in _STOPS and not shortened:
            yield token, True
        else:
            yield token, bool(_OPENER.fullmatch(token)) and (not last or last.endswith("."))
