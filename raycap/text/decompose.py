"""A caption as skeleton words and their attributes (Wang et al. 2017, section 3.1)."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Self

from raycap.text.lexicon import ARTICLES, NEVER_HEADS
from raycap.text.tokens import normalise_token

# Raise this whenever the same tree or tags may decompose differently: parses are cached by it.
RULES_VERSION = 1

# The start and the exclusive end of a noun phrase.
Span = tuple[int, int]

# In a paragraph, the skeleton word that ends each sentence. No normalised word is like it.
FULL_STOP = "."

_LEAN_FORWARD = ARTICLES | {"'s"}


@dataclass(frozen=True)
class Decomposition:
    """The skeleton words, and for each the attribute words that stand before it."""

    skeleton: list[str]
    attributes: list[list[str]]

    @classmethod
    def flat(cls, words: list[str]) -> Self:
        """Without attributes."""
        return cls(words, [[] for _ in words])

    @classmethod
    def paragraph(cls, sentences: Iterable["Decomposition"]) -> Self:
        whole = cls([], [])
        for sentence in sentences:
            whole.skeleton.extend([*sentence.skeleton, FULL_STOP])
            whole.attributes.extend([*sentence.attributes, []])
        return whole

    def sentences(self) -> list["Decomposition"]:
        """Without their full stops. A caption that is no paragraph is one sentence."""
        ends = [index for index, word in enumerate(self.skeleton) if word == FULL_STOP]
        spans = zip([0, *(end + 1 for end in ends)], ends, strict=False)
        return [Decomposition(self.skeleton[a:b], self.attributes[a:b]) for a, b in spans] or [self]

    def with_words(self, words: Iterable[str]) -> "Decomposition":
        """The same structure, with others in the places of `words()`."""
        new, result = iter(words), Decomposition([], [])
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


def decompose(words: Sequence[str], phrases: Iterable[Span], english: bool = True) -> Decomposition:
    """Keep the last word of each noun phrase, and every word outside one, in the skeleton."""
    is_attribute = [english and word in _LEAN_FORWARD for word in words]
    for start, end in phrases:
        head = end - 1
        while english and head > start and words[head] in NEVER_HEADS:
            head -= 1
        is_attribute[start:head] = [True] * (head - start)

    skeleton, attributes, start = [], [], 0
    for index, word in enumerate(words):
        # Attributes precede their word, so the caption's last word cannot be one.
        if not is_attribute[index] or index == len(words) - 1:
            skeleton.append(word)
            attributes.append(list(words[start:index]))
            start = index + 1
    return Decomposition(skeleton, attributes)


def drop_punctuation(
    tokens: Sequence[str], phrases: Iterable[Span]
) -> tuple[list[str], list[Span]]:
    """Turn tokens into normalised words, and spans of tokens into spans of those words."""
    words: list[str] = []
    words_before = [0]
    for token in tokens:
        if word := normalise_token(token):
            words.append(word)
        words_before.append(len(words))
    spans = ((words_before[start], words_before[end]) for start, end in phrases)
    return words, [(start, end) for start, end in spans if start < end]
