"""Where sentences end, by rules.

People's paragraphs are split by their tokens, since they often omit capitals and full stops. A
model's text is cut as it is written, so that generation can stop at the end of a sentence.
"""

import re

from raycap.text.lexicon import AUXILIARIES, CONJUNCTIONS, DETERMINERS
from raycap.text.tokens import normalise_token, tokenize

# Capitalised, these begin a sentence even after an abbreviation, an initial or a line break.
_OPENER = re.compile(
    r"An?|The|There|This|That|These|Those|Its?|He|She|They|His|Her|Their|One|Two|Three|Some|[IO]n|At"
)
# The tokenizer keeps the stop of commoner abbreviations, such as "Mr." and "e.g.", in their token.
_SHORT_FORMS = frozenset({"approx", "capt", "dept", "fig", "prof", "sgt", "vol"})
_STOPS = (".", "!", "?", "\u3002")
_MISSING_SPACE = re.compile(r"(?<=[a-z]{2}\.)(?=[A-Z](?:[a-z]|\s))")

_END = re.compile(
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
        for end in (found.end() for found in _END.finditer(text))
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
