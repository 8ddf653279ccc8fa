"""How a dataset writes its captions: capitals, punctuation and spacing, put on normalised words.

A decoder that wrote these itself would split "Dog", "dog" and "dog," into three rarer words, and
where a sentence's capital goes is known only once its attributes are.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from pydantic import TypeAdapter

from raycap.text.alignment import Alignment, align, starts_sentence, unsigned, word_of
from raycap.text.decision_list import DecisionList, Example
from raycap.text.decompose import FULL_STOP, Decomposition, ParsedCaption
from raycap.text.tokens import is_unspaced, normalise

_EDGE = "^"  # Beyond a caption's ends.
_PAIRS = {"(": ")", "[": "]", "\uff08": "\uff09", "\u300c": "\u300d", "\u300e": "\u300f"}
_QUOTES = '"\u201c\u201d\u201e\u00ab\u00bb'
# One writer's slip is no rule, unless it is all that is known of a word.
_SUPPORT = 2


@dataclass(frozen=True)
class Style:
    forms: dict[str, str]  # A word's usual spelling, where that is not the word itself.
    capitalises: bool  # Whether sentences start with a capital.
    form_rules: DecisionList
    gap_rules: DecisionList

    @classmethod
    def learn(cls, captions: Sequence[ParsedCaption], form_counts: Mapping[str, int]) -> Self:
        """`captions` may be a sample. `form_counts` is `count_forms` of all, so no name is lost."""
        pairs = ((align(x.text, x.parts.words()), _breaks(x.parts)) for x in captions)
        aligned = [(found, breaks) for found, breaks in pairs if found and found.words]
        usual = {word_of(x): x for x in sorted(form_counts, key=lambda x: (form_counts[x], x))}
        firsts = [found.forms[0][0] for found, _ in aligned]
        capitalises = sum(map(str.isupper, firsts)) > sum(map(str.islower, firsts))
        forms = {word: form for word, form in usual.items() if word != form}
        bare = cls(forms, capitalises, DecisionList(), DecisionList())
        counts = Counter(word for found, _ in aligned for word in found.words)
        of_forms = [x for found, _ in aligned for x in bare._form_examples(found, counts)]
        of_gaps = [x for found, breaks in aligned for x in _gap_examples(found, breaks, counts)]
        return cls(forms, capitalises, DecisionList.learn(of_forms), DecisionList.learn(of_gaps))

    @classmethod
    def from_json(cls, stored: object) -> Self:
        return TypeAdapter(cls).validate_python(stored)

    def write(self, parts: Decomposition) -> str:
        """Normalising the result gives the same words again, so that scores do not change."""
        words, breaks = parts.words(), _breaks(parts)
        if not words:
            return ""
        places, plain = range(len(words) + 1), list(map(unsigned, words))
        gaps = [self.gap_rules(_gap_contexts(words, breaks, n), " ") for n in places]
        gaps, forms = _balanced(gaps), []
        for place, word in enumerate(words):
            first = starts_sentence(gaps, place)
            forms.append(
                self.form_rules(_form_contexts(words, place, first), self._form(word, first))
            )
            pair = plain[place - 1 : place + 1]
            if place and normalise(forms[-2] + gaps[place] + forms[-1]) != pair:
                gaps[place] = " "
        text = "".join(map(str.__add__, gaps, [*forms, ""])).strip()
        return text if normalise(text) == plain else " ".join(forms)

    def _form(self, word: str, is_first: bool) -> str:
        form = self.forms.get(word, word)
        if not (is_first and self.capitalises and form == form.lower()):  # "iPad" stays.
            return form
        capital = form[0].upper() + form[1:]
        return capital if word_of(capital) == word else form

    def _form_examples(self, found: Alignment, counts: Counter[str]) -> Iterator[Example]:
        for place, (word, form) in enumerate(zip(found.words, found.forms, strict=True)):
            first = starts_sentence(found.gaps, place)
            contexts = _form_contexts(found.words, place, first)
            yield Example(contexts, form, self._form(word, first), min(_SUPPORT, counts[word]))


def _breaks(parts: Decomposition) -> set[int]:
    """The places among a paragraph's words at which a sentence has ended."""
    breaks, place = set(), 0
    for word, attributes in zip(parts.skeleton, parts.attributes, strict=True):
        place += len(attributes) + (word != FULL_STOP)
        if word == FULL_STOP:
            breaks.add(place)
    return breaks


def _at(words: Sequence[str], place: int) -> str:
    return words[place] if 0 <= place < len(words) else _EDGE


def _form_contexts(words: Sequence[str], place: int, is_first: bool) -> tuple[str, ...]:
    own = f"{FULL_STOP * is_first}{words[place]}"
    before, after = _at(words, place - 1), _at(words, place + 1)
    return own, f"{own} {after}", f"{before} {own}", f"{before} {own} {after}"


def _gap_contexts(words: Sequence[str], breaks: Collection[int], place: int) -> tuple[str, ...]:
    earlier, left, right, later = (_at(words, place + n) for n in (-2, -1, 0, 1))
    gap = " . " if place in breaks else " "
    pair, left_kind, right_kind = left + gap + right, _kind(left), _kind(right)
    return (
        _script(left) + gap + _script(right),
        left_kind + gap + right_kind,
        left_kind + gap + right,
        left + gap + right_kind,
        pair,
        f"{pair} {later}",
        f"{earlier} {pair}",
        f"{earlier} {pair} {later}",
        f"{words[0]} {len(words)} {earlier} {pair} {later}",  # A question ends otherwise.
    )


def _script(word: str) -> str:
    return word if word == _EDGE else "\u5b57" if is_unspaced(word[0]) else "a"


def _kind(word: str) -> str:
    """Signs and clitics are each a kind of their own."""
    if unsigned(word)[0].isdigit():
        return "0"
    return _script(word) if word[0].isalpha() and word != "n't" else word


def _gap_examples(found: Alignment, breaks: set[int], counts: Counter[str]) -> Iterator[Example]:
    for place, gap in enumerate(found.gaps):
        around = [counts[word] for word in found.words[max(place - 1, 0) : place + 1]]
        contexts = _gap_contexts(found.words, breaks, place)
        yield Example(contexts, re.sub(r"\s+", " ", gap), " ", min(_SUPPORT, *around))


def _balanced(gaps: list[str]) -> list[str]:
    """Without brackets and quotation marks that lack their partner."""
    text, lonely = "".join(gaps), set()
    for opening, closing in _PAIRS.items():
        steps = [1 if char == opening else -1 for char in text if char in (opening, closing)]
        if steps != [1, -1] * (len(steps) // 2):
            lonely |= {opening, closing}
    if sum(char in _QUOTES for char in text) % 2:
        lonely |= set(_QUOTES)
    kept = ("".join(char for char in gap if char not in lonely) for gap in gaps)
    return [re.sub(" +", " ", gap) for gap in kept]
