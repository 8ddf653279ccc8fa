"""How a dataset writes its captions: capitals, punctuation and spacing, put on normalised words.

A decoder that wrote these itself would split "Dog", "dog" and "dog," into three rarer words, and
where a sentence's capital goes is known only once its attributes are.
"""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple, Self

from pydantic import TypeAdapter

from raycap.text.decompose import FULL_STOP, Decomposition, ParsedCaption
from raycap.text.tokens import comparable, is_unspaced, normalise

# Normalising drops these, but "-10" and ".5" are other numbers than "10" and "5".
_SIGN = re.compile(r"(?:^|(?<=[\s(\u2e80-\uffff]))[-\u2013]?\.?\Z")
_SIGNED = re.compile(r"^[-.]+(?=\d)")
_STOP = re.compile(r"[.!?\u2026\u3002\uff01\uff1f\n]")
_EDGE = "^"  # Beyond a caption's ends.
_PAIRS = {"(": ")", "[": "]", "\uff08": "\uff09", "\u300c": "\u300d", "\u300e": "\u300f"}
_QUOTES = '"\u201c\u201d\u201e\u00ab\u00bb'
# One writer's slip is no rule, unless it is all that is known of a word.
_SUPPORT = 2


@dataclass(frozen=True)
class Alignment:
    """gaps[0] + forms[0] + gaps[1] + … + gaps[-1] is the text."""

    words: list[str]  # Normalised, but a number keeps its sign.
    forms: list[str]
    gaps: list[str]  # The spaces and punctuation before each word, and after the last.


def align(text: str, words: Sequence[str]) -> Alignment | None:
    """Find how each normalised word is written in `text`. None if they are not its words."""
    text = unicodedata.normalize("NFC", text.strip())
    places = [place for place, char in enumerate(text) if _fold(char)]
    folded = "".join(map(_fold, text))
    searched = done = 0  # In `folded`, and in `text`.
    found = Alignment([], [], [])
    for word in words:
        first = folded.find(word.replace("ς", "σ"), searched)  # noqa: RUF001
        if not word or first < 0:
            return None
        searched = first + len(word)
        start, end = places[first], places[searched - 1] + 1
        if word[0].isdigit() and (sign := _SIGN.search(text, done, start)):
            word = sign[0].replace("\u2013", "-") + word
            start = sign.start()
        found.words.append(word)
        found.forms.append(text[start:end])
        found.gaps.append(text[done:start])
        done = end
    found.gaps.append(text[done:])
    return found


def may_have_signs(text: str) -> bool:
    return bool(re.search(r"[-\u2013.]\d", text))


def unsigned(word: str) -> str:
    return _SIGNED.sub("", word)


def word_of(form: str) -> str:
    """The normalised word for a written form. A number keeps its sign."""
    return comparable(form).replace("\u2013", "-")


def starts_sentence(gaps: Sequence[str], place: int) -> bool:
    return not place or bool(_STOP.search(gaps[place]))


def count_forms(alignments: Iterable[Alignment | None]) -> Counter[str]:
    """How words are written, apart from the capital that any word gets at a sentence's start."""
    counts: Counter[str] = Counter()
    for found in filter(None, alignments):
        for place, form in enumerate(found.forms):
            is_capitalised = form[0].isupper() and form[1:] == form[1:].lower()
            if not (is_capitalised and starts_sentence(found.gaps, place)):
                counts[form] += 1
    return counts


@lru_cache(maxsize=1 << 14)
def _fold(char: str) -> str:
    return comparable(char).replace("ς", "σ")  # noqa: RUF001


class Example(NamedTuple):
    contexts: Sequence[str]  # One for each level, from general to specific.
    label: str
    default: str  # The answer where no rule applies.
    support: int  # A rule must mend this many more examples than it spoils.


@dataclass(frozen=True)
class DecisionList:
    """The most specific context that has a rule decides (Yarowsky 1994).

    It keeps only the rules that correct more general ones, so it is small.
    """

    levels: list[dict[str, str]] = field(default_factory=list)

    @classmethod
    def learn(cls, examples: Sequence[Example]) -> Self:
        answers = [example.default for example in examples]
        levels = []
        for contexts in zip(*(example.contexts for example in examples), strict=True):
            levels.append(_corrections(examples, contexts, answers))
            answers = list(map(levels[-1].get, contexts, answers))
        return cls(levels)

    def __call__(self, contexts: Sequence[str], default: str) -> str:
        for rules, context in zip(self.levels, contexts, strict=False):
            default = rules.get(context, default)
        return default


def _corrections(
    examples: Sequence[Example], contexts: Sequence[str], answers: Sequence[str]
) -> dict[str, str]:
    """A rule for each context whose commonest label beats the `answers` so far by enough."""
    rows = zip(contexts, examples, answers, strict=True)
    wrong = {context for context, example, answer in rows if example.label != answer}
    labels: defaultdict[str, Counter[str]] = defaultdict(Counter)
    right: Counter[str] = Counter()
    support: dict[str, int] = {}
    for context, example, answer in zip(contexts, examples, answers, strict=True):
        if context in wrong:
            labels[context][example.label] += 1
            right[context] += example.label == answer
            support[context] = max(support.get(context, 1), example.support)
    best = {context: counts.most_common(1)[0] for context, counts in labels.items()}
    return {x: label for x, (label, count) in best.items() if count - right[x] >= support[x]}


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
        rarest_first = sorted(form_counts, key=lambda form: (form_counts[form], form))
        usual = {word_of(form): form for form in rarest_first}
        firsts = [found.forms[0][0] for found, _ in aligned]
        capitalises = sum(map(str.isupper, firsts)) > sum(map(str.islower, firsts))
        forms = {word: form for word, form in usual.items() if word != form}
        without_rules = cls(forms, capitalises, DecisionList(), DecisionList())
        counts = Counter(word for found, _ in aligned for word in found.words)
        of_forms: list[Example] = []
        of_gaps: list[Example] = []
        for found, breaks in aligned:
            of_forms += without_rules._form_examples(found, counts)
            of_gaps += _gap_examples(found, breaks, counts)
        return cls(forms, capitalises, DecisionList.learn(of_forms), DecisionList.learn(of_gaps))

    @classmethod
    def from_json(cls, stored: object) -> Self:
        return TypeAdapter(cls).validate_python(stored)

    def write(self, parts: Decomposition) -> str:
        """Normalising the result gives the same words again, so that scores do not change."""
        words, breaks = parts.words(), _breaks(parts)
        if not words:
            return ""
        plain = list(map(unsigned, words))
        contexts = (_gap_contexts(words, breaks, place) for place in range(len(words) + 1))
        gaps = _balanced([self.gap_rules(context, " ") for context in contexts])
        forms = []
        for place, word in enumerate(words):
            first = starts_sentence(gaps, place)
            usual = self._form(word, first)
            forms.append(self.form_rules(_form_contexts(words, place, first), usual))
            pair = plain[place - 1 : place + 1]
            if place and normalise(forms[-2] + gaps[place] + forms[-1]) != pair:
                gaps[place] = " "
        text = "".join(gap + form for gap, form in zip(gaps, [*forms, ""], strict=True)).strip()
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
    if FULL_STOP not in parts.skeleton:
        return set()
    return set(accumulate(len(sentence.words()) for sentence in parts.sentences()))


def _at(words: Sequence[str], place: int) -> str:
    return words[place] if 0 <= place < len(words) else _EDGE


def _form_contexts(words: Sequence[str], place: int, is_first: bool) -> tuple[str, ...]:
    word = FULL_STOP + words[place] if is_first else words[place]
    before, after = _at(words, place - 1), _at(words, place + 1)
    return word, f"{word} {after}", f"{before} {word}", f"{before} {word} {after}"


def _gap_contexts(words: Sequence[str], breaks: Collection[int], place: int) -> tuple[str, ...]:
    earlier, left, right, later = (_at(words, place + n) for n in (-2, -1, 0, 1))
    gap = " . " if place in breaks else " "
    pair = left + gap + right
    left_kind, right_kind = _kind(left), _kind(right)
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
    if word == _EDGE:
        return word
    return "\u5b57" if is_unspaced(word[0]) else "a"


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
    """Remove brackets and quotation marks that lack their partner."""
    text = "".join(gaps)
    unpaired = set()
    for opening, closing in _PAIRS.items():
        steps = [1 if char == opening else -1 for char in text if char in (opening, closing)]
        if steps != [1, -1] * (len(steps) // 2):
            unpaired |= {opening, closing}
    if sum(char in _QUOTES for char in text) % 2:
        unpaired |= set(_QUOTES)
    kept = ("".join(char for char in gap if char not in unpaired) for gap in gaps)
    return [re.sub(" +", " ", gap) for gap in kept]
