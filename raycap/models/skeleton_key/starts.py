"""How a decoder goes on from the user's `prefix`, which may be unlike any caption that it knows.

| Part | Example | The decoder |
| --- | --- | --- |
| A label | "Alt text:", "In this photo," | Does not read it, and writes an ordinary caption |
| A lead-in | "This picture shows", "A photo of" | Does not read it, and writes a noun phrase |
| The start | "A man in", "Two" | Reads it, and continues |

Apart from labels that end in punctuation, the patterns are English.
"""

import re
from dataclasses import dataclass
from functools import lru_cache

from raycap.errors import RaycapError
from raycap.models.generation.constraints import words_of
from raycap.models.skeleton_key.vocabulary import UNKNOWN, Vocabularies, Vocabulary
from raycap.text import lexicon
from raycap.text.tokens import normalise, tokenize

NUMBERS = frozenset({"one", "two", "three", "four", "five", "six", "many", "each"})
_PICTURE = (
    r"(?:photo(?:graph)?|picture|pic|image|scene|view|shot|snapshot|screenshot|close-?\s?up|"
    r"portrait|drawing|sketch|painting|illustration|rendering|figure|frame|still|video|clip)s?"
)
# Up to the last colon, dash, closing bracket or sentence's end.
_LABEL = re.compile(r".*(?:[:;|.!?\u2013\u2014)\]]\s|\s-\s|[\u3002\uff1a])")
# What may stand before a whole sentence.
_OPENING = re.compile(
    rf"(?:(?:in|on) (?:this|the) (?:\S+ )*?{_PICTURE}|here|today|yesterday|now)(?:,? |$)"
    rf"|(?:{'|'.join(sorted(lexicon.PREPOSITIONS))}) [^,]*, ",
    re.IGNORECASE,
)
_LEAD_IN = re.compile(
    rf""".*\b(?:
        {_PICTURE}\ (?:of|with|has|is(?:\ of|\ about)?)
      | (?:show|depict|portray|illustrat|featur|captur|contain|display|present|represent|includ|
          reveal|highlight|showcas)(?:e?s|ing)
      | (?:{_PICTURE}|to)\ (?:show|depict|feature|contain) | looks\ like | (?:appears|seems)\ to\ be
      | (?:we|you|i|one)\ (?:can\ )?(?:see|have) | look\ at
      | (?:here|there|this|that|it|these|pictured|shown)(?:\ is|\ are|\ was|\ were|['\u2019]s)
    )(?:\ |$)""",
    re.IGNORECASE | re.VERBOSE,
)
# A lead-in of words that are this common is the dataset's own, and the decoder has learnt it.
_COMMONEST = 50
_BEGIN_CLAUSES = lexicon.AUXILIARIES | {"as", "while", "whilst", "that", "who", "which", "does"}
_PRONOUNS = frozenset({"i", "you", "we", "they"})
_BEFORE_NOUNS = lexicon.DETERMINERS | lexicon.PREPOSITIONS | lexicon.MODIFIERS | NUMBERS


@dataclass(frozen=True)
class Prefix:
    unread: str  # The label and the lead-in.
    start: str
    lead_in: str = ""

    def allows(self, skeleton: list[str], word: str, vocabulary: Vocabulary) -> bool:
        """Whether `word` may come next. A lead-in takes "a dog running", and not "a dog runs"."""
        if not self.lead_in:
            return True
        if word in _BEGIN_CLAUSES:
            return False
        if not skeleton:
            return bool(self.start) or self._agrees(word)
        last = skeleton[-1]
        return last in _BEFORE_NOUNS or last.endswith("ing") or word not in _verbs(vocabulary)

    def _agrees(self, word: str) -> bool:
        if re.search(r"\b(?:are|were)$", self.lead_in):
            return _is_plural(word)
        return not (
            _is_plural(word) and re.search(r"(?:here|this|it)(?: is| was|.s)$", self.lead_in)
        )


def split_prefix(prefix: str, vocabularies: Vocabularies) -> Prefix:
    """Raises RaycapError if the decoder could only guess how to go on."""
    if prefix and not words_of(prefix[-1]):  # It ends in punctuation.
        return Prefix(prefix, "")
    start = prefix[len(_matched(_LABEL, prefix)) :]
    lead_in = ""
    if is_english(vocabularies):
        lead_in = _unless_learnt(_matched(_LEAD_IN, start), vocabularies)
        if (lexicon.ACTOR | lexicon.ACTORS).intersection(normalise(lead_in)):
            lead_in = ""  # "A man shows" is about the man.
        start = start[len(lead_in or _unless_learnt(_matched(_OPENING, start), vocabularies)) :]
        _check_last_word(start, vocabularies)
    return Prefix(prefix.removesuffix(start), start, lead_in.strip().lower())


def is_english(vocabularies: Vocabularies) -> bool:
    return any(vocabulary.ids_of("the") != [UNKNOWN] for vocabulary in vocabularies.values())


def _is_plural(word: str) -> bool:
    looks_plural = lexicon.plural(word) == word and not word.endswith("is")
    return looks_plural or word in NUMBERS - {"one", "each"}


def _matched(pattern: re.Pattern[str], text: str) -> str:
    found = pattern.match(text)
    return found[0] if found else ""


def _unless_learnt(text: str, vocabularies: Vocabularies) -> str:
    common = {word for x in vocabularies.values() for word in x.words[:_COMMONEST]}
    return "" if common.issuperset(normalise(text)) else text


def _check_last_word(start: str, vocabularies: Vocabularies) -> None:
    """The decoder reads a noun in the place of an unknown word, which fails if that is a verb."""
    before, last = ["", "", *normalise(start)][-2:]
    if not last.isalpha() or any(x.ids_of(last) != [UNKNOWN] for x in vocabularies.values()):
        return
    typed = tokenize(start)[-1]
    if typed[0].isupper() or before in _BEFORE_NOUNS or last in _BEFORE_NOUNS:
        return
    follows_plural = before in _PRONOUNS or _is_plural(before)
    if last.endswith(("s", "ly")) or (follows_plural and not last.endswith(("ing", "ed"))):
        raise RaycapError(
            f"prefix: the model does not know the word '{typed}', and cannot go on from it. "
            "Choose another word, or add a colon to put the text before an ordinary caption."
        )


@lru_cache(maxsize=8)
def _verbs(vocabulary: Vocabulary) -> frozenset[str]:
    """The words that may be a finite verb, as "run" and "runs" may if "running" is known."""
    stems = set(lexicon.VERB)
    for word in (*vocabulary.words, *vocabulary.rare):
        if len(word) > 4 and word.endswith("ing"):
            stem = word.removesuffix("ing")
            stems |= {stem, f"{stem}e", stem[:-1] if stem[-1] == stem[-2] else stem}
    return frozenset(form for stem in stems for form in (stem, f"{stem}es", lexicon.plural(stem)))
