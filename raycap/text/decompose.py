"""A caption as skeleton words and their attributes (Wang et al. 2017, section 3.1).

A parser leaves attributes that follow their noun in the skeleton, where the attribute dial cannot
reach them: "a man in a red shirt", and "a cup of coffee". `with_trailing_attributes` moves those.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Self

from raycap.text.keyword_lists import cut_between_keywords, may_hold_list
from raycap.text.lexicon import ACTOR, ACTORS, AMOUNTS, ARTICLES, NEVER_HEADS, WORN
from raycap.text.tokens import tokenize

# Raise this whenever the same tree or tags may decompose differently: parses are cached by it.
RULES_VERSION = 1

# The start and the exclusive end of a noun phrase.
Span = tuple[int, int]
# A caption's normalised words, and its noun phrases as spans of them.
Chunks = tuple[list[str], list[Span]]

# In a paragraph, the skeleton word that ends each sentence. No normalised word is like it.
FULL_STOP = "."

_ALWAYS_ATTRIBUTES = ARTICLES | {"'s"}
_LINKS = frozenset({"in", "wearing", "with", "dressed"})
# All that `with_trailing_attributes` may take out of a skeleton.
TRAILING_WORDS = _LINKS | WORN | AMOUNTS | {"and", "of"}


@dataclass(frozen=True)
class Decomposition:
    """The skeleton words, and for each the attribute words that stand before it."""

    skeleton: list[str]
    attributes: list[list[str]]

    @classmethod
    def flat(cls, words: list[str]) -> Self:
        """A caption whose words are all skeleton words."""
        return cls(words, [[] for _ in words])

    @classmethod
    def paragraph(cls, sentences: Iterable["Decomposition"]) -> Self:
        whole = cls([], [])
        for sentence in sentences:
            whole.skeleton.extend([*sentence.skeleton, FULL_STOP])
            whole.attributes.extend([*sentence.attributes, []])
        return whole

    def sentences(self) -> list["Decomposition"]:
        """The sentences, without full stops. A caption that is no paragraph is one sentence."""
        ends = [index for index, word in enumerate(self.skeleton) if word == FULL_STOP]
        spans = zip([0, *(end + 1 for end in ends)], ends, strict=False)
        return [Decomposition(self.skeleton[a:b], self.attributes[a:b]) for a, b in spans] or [self]

    def with_words(self, words: Iterable[str]) -> "Decomposition":
        """The same structure, with others in the places of `words()`."""
        new = iter(words)
        result = Decomposition([], [])
        for head, attributes in zip(self.skeleton, self.attributes, strict=True):
            result.attributes.append([next(new) for _ in attributes])
            result.skeleton.append(head if head == FULL_STOP else next(new))
        return result

    def words(self) -> list[str]:
        """The merged caption, as it is scored."""
        return [word for word in self._merged() if word != FULL_STOP]

    def text(self) -> str:
        """The merged caption, as it is read."""
        return "".join(w if w == FULL_STOP else f" {w}" for w in self._merged()).lstrip()

    def _merged(self) -> list[str]:
        pairs = zip(self.skeleton, self.attributes, strict=True)
        return [word for head, attributes in pairs for word in (*attributes, head)]


@dataclass(frozen=True)
class ParsedCaption:
    """A reference or a generated caption. Scores use the normalised words of its `parts`."""

    parts: Decomposition
    written: str | None = field(default=None, kw_only=True)  # With its capitals and punctuation.

    @property
    def text(self) -> str:
        return self.parts.text() if self.written is None else self.written


class Parser:
    """A parser only has to find noun phrases."""

    english = True  # Whether `decompose` may apply its English word lists.

    def chunk_all(self, captions: Sequence[list[str]]) -> list[Chunks]:
        """For each list of tokens, its normalised words and their noun phrases."""
        raise NotImplementedError

    def parse(self, captions: Sequence[str]) -> list[Decomposition]:
        """One decomposition per caption, whose `words()` are the normalised caption."""
        tokenized = list(map(tokenize, captions))
        parses = []
        for caption, tokens, chunks in zip(
            captions, tokenized, self.chunk_all(tokenized), strict=True
        ):
            words, phrases = chunks
            if may_hold_list(caption):
                phrases = cut_between_keywords(tokens, phrases)
            parses.append(decompose(words, phrases, self.english))
        return parses


def decompose(words: Sequence[str], phrases: Iterable[Span], english: bool = True) -> Decomposition:
    """Keep the last word of each noun phrase, and every word outside one, in the skeleton."""
    is_attribute = [english and word in _ALWAYS_ATTRIBUTES for word in words]
    for start, end in phrases:
        head = end - 1
        while english and head > start and words[head] in NEVER_HEADS:
            head -= 1
        is_attribute[start:head] = [True] * (head - start)

    if words:  # Attributes precede their word, so the caption's last word cannot be one.
        is_attribute[-1] = False
    return _from_flags(words, is_attribute)


def with_trailing_attributes(parts: Decomposition) -> Decomposition:
    """English only. They join the next skeleton word's attributes, so a sentence's last stay."""
    skeleton = parts.skeleton
    moved: set[int] = set()
    for place, word in enumerate(skeleton):
        if word in ACTOR or word in ACTORS:
            span = range(place + 1, _end_of_clothes(skeleton, place + 1))
        elif word in AMOUNTS and skeleton[place + 1 : place + 2] == ["of"]:
            span = range(place, place + 2)
        else:
            continue
        if span.stop < len(skeleton):
            moved.update(span)
    if not moved:
        return parts
    is_attribute = []
    for place, attributes in enumerate(parts.attributes):
        is_attribute += [True] * len(attributes) + [place in moved]
    return _from_flags(parts._merged(), is_attribute)


def _end_of_clothes(skeleton: list[str], start: int) -> int:
    """The place after "in shirt and jeans", or `start` if no such phrase begins there."""
    end = start
    for place in range(start, len(skeleton)):
        word = skeleton[place]
        if word in WORN and place > start:
            end = place + 1
        elif word not in _LINKS and (word != "and" or place == start):
            break
    return end


def _from_flags(words: Sequence[str], is_attribute: list[bool]) -> Decomposition:
    """Each run of attributes goes with the word after it."""
    skeleton, attributes, start = [], [], 0
    for index, word in enumerate(words):
        if not is_attribute[index]:
            skeleton.append(word)
            attributes.append(list(words[start:index]))
            start = index + 1
    return Decomposition(skeleton, attributes)
