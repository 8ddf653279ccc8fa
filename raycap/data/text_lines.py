"""Whether the lines of an image's text file are a caption each, or make up one text.

The layout tells, and so do the lines' first words: each caption begins afresh, as in "A dog",
while a paragraph refers back, as in "It". The words are English, so other languages stop sooner.
"""

import re

from raycap.data.samples import Ambiguous
from raycap.text.lexicon import AUXILIARIES, CONJUNCTIONS, PREPOSITIONS
from raycap.text.tokens import sentence_ends

_LIST_ITEM = re.compile(r"\s*([-*•]|\d+[.)]) ")
_MARKDOWN_LINE = re.compile(r"^(#+ |\*\*)|:$", re.MULTILINE)
_FULL_STOP = re.compile(r"[.!?\u3002][\"'\u201d)]?$")
_BEGINS_AFRESH = re.compile(
    r"(an?|one|two|three|four|five|several|some|many|there (is|are)|(it|this) is an?"
    r"|(in )?th(e|is) (image|photo(graph)?|picture))\b",
    re.IGNORECASE,
)
_CONTINUES = re.compile(
    r"(its?|they|their|he|his|she|her|overall|also|additionally|in addition|furthermore|moreover"
    r"|finally|meanwhile|behind (it|him|her|them)|(in|on|to) the (\w+ground|distance|left|right)"
    r"|the (\w+ground|light(ing)?|overall|mood|atmosphere|composition))\b",
    re.IGNORECASE,
)
_WRAPPED_LINE = 55  # Characters. An editor wraps no shorter line.
_RAGGED = 0.8  # A wrapped line is at least this share of the longest.
_NO_LAST_WORDS = AUXILIARIES | CONJUNCTIONS | PREPOSITIONS


def is_one_text(text: str, lines: list[str]) -> bool:
    """`lines` are those of `text` that are not blank. Raises Ambiguous if it could be either."""
    is_list = lines[0].rstrip().endswith(":") and _LIST_ITEM.match(lines[1])
    if is_list or _is_wrapped(lines):
        return True
    blocks = re.split(r"\n\s*\n", text.strip())
    is_spaced = len(blocks) > 1
    parts = [part.strip() for part in (blocks if is_spaced else lines)]
    long = sum(len(sentence_ends(part[:2000])) > 1 for part in parts)
    if is_spaced and (2 * long >= len(parts) or _MARKDOWN_LINE.search(text)):
        return True
    if not all(_FULL_STOP.search(part[-2:]) for part in parts):
        return False
    later = parts[1:]
    others = [part for part in later if not _BEGINS_AFRESH.match(part)]
    continuing = sum(bool(_CONTINUES.match(part)) for part in others)
    # "The dog" may refer back, but many a caption begins so too.
    referring = sum(bool(_CONTINUES.match(part)) or part.startswith("The ") for part in others)
    if 2 * continuing > len(later) or (referring == len(later) and (continuing or long)):
        return True
    looks_like_paragraphs = is_spaced or 2 * long > len(parts)
    if looks_like_paragraphs and (continuing or 2 * len(others) > len(later)):
        raise Ambiguous(
            "its text's lines could be a caption each, or the paragraphs of one. Choose with "
            "--set data.text_lines=captions or --set data.text_lines=paragraphs"
        )
    return False


def _is_wrapped(lines: list[str]) -> bool:
    """A sentence begins with a capital, runs over the ends of long lines, and has a full stop."""
    unended = [at for at, line in enumerate(lines[:-1]) if line.rstrip()[-1] not in ".!?"]
    if 2 * len(unended) < len(lines) - 1:
        return False
    runs_on = any(_runs_on(lines[at], lines[at + 1].lstrip()) for at in unended)
    width = max(_WRAPPED_LINE, _RAGGED * max(map(len, lines)))
    is_full = all(len(lines[at]) >= width for at in unended)
    return runs_on and is_full and lines[0][0].isupper() and lines[-1].rstrip().endswith(".")


def _runs_on(line: str, following: str) -> bool:
    """People also type a caption without its full stop, and the next without its capital."""
    is_new = _BEGINS_AFRESH.match(following) or following.startswith("the ")
    return following[0].islower() and (not is_new or line.split()[-1] in _NO_LAST_WORDS)
