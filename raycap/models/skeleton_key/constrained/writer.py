"""The text of a constrained caption, with the prefix and the required words as they were typed."""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from raycap.models.generation.constraints import Constraints, shown
from raycap.models.outputs import Hypothesis
from raycap.models.skeleton_key.constrained.readings import split_label
from raycap.text.decompose import Decomposition
from raycap.text.style import Alignment, align, starts_sentence
from raycap.text.tokens import is_unspaced, normalise

_VOWEL_SOUND = re.compile(r"(?!eu|one\b|uni|us[eu]|uk|uti)[aeiou]|hour|honest|8")


def size_of(words: Iterable[str]) -> int:
    """The least that they add to a caption's length: a clitic or a sign may need no space."""
    return sum(len(x) + (x[0].isalnum() and not is_unspaced(x[0]) and x != "n't") for x in words)


class Writer:
    def __init__(
        self, constraints: Constraints, styled: Callable[[Hypothesis], Hypothesis], english: bool
    ) -> None:
        """`styled` writes a caption as the model does without constraints."""
        self.constraints, self._styled, self._english = constraints, styled, english
        label, self.start = split_label(constraints.settings.prefix or "")
        self.label, self._started = normalise(label), len(normalise(self.start))
        self._phrases = [(phrase, normalise(phrase)) for phrase in constraints.required]

    def write(self, caption: Hypothesis) -> Hypothesis:
        """`caption` starts with the words of `start`. The label gets the mean attention."""
        caption = self._styled(replace(caption, parts=self._with_agreement(caption.parts)))
        parts, attention = caption.parts, caption.attention
        text = self._as_typed(caption.text, parts.words())
        if self.label:
            attributes = [*([] for _ in self.label), *parts.attributes]
            parts = Decomposition([*self.label, *parts.skeleton], attributes)
            if attention.size:
                attention = np.vstack([*[attention.mean(0)] * len(self.label), attention])
        return replace(caption, parts=parts, written=text, attention=attention)

    def text(self, parts: Decomposition) -> str:
        return shown(self.write(Hypothesis(parts, 0)), self.constraints.settings)

    def _places(self, words: list[str]) -> Iterable[tuple[str, int, int]]:
        """Each required phrase after the prefix, with its first word's place and its last's."""
        for phrase, own in self._phrases:
            for start in range(self._started, len(words)):
                if words[start : start + len(own)] == own:
                    yield phrase, start, start + len(own) - 1

    def _with_agreement(self, parts: Decomposition) -> Decomposition:
        """The model chose between "a" and "an" for a stand-in, or for a word that it never saw."""
        words = parts.words()
        for _, start, _ in self._places(words) if self._english else ():
            if start > self._started and words[start - 1] in ("a", "an"):
                words[start - 1] = "an" if _VOWEL_SOUND.match(words[start]) else "a"
        return parts.with_words(words)

    def _as_typed(self, text: str, words: list[str]) -> str:
        if not (found := align(text, words)):
            return text
        # The gap before word n is piece 2n, and its form the next.
        pieces = [x for pair in zip(found.gaps, [*found.forms, ""], strict=True) for x in pair]
        if self.constraints.prefix and not self._started:
            self._follow_label(pieces, found)
        for phrase, first, last in self._places(words):
            span = slice(2 * first + 1, 2 * last + 2)
            if (written := "".join(pieces[span])).lower() != phrase and written != phrase:
                capital = written[:1].isupper() and phrase.islower()
                typed = phrase[0].upper() + phrase[1:] if capital else phrase
                pieces[span] = [typed, *[""] * 2 * (last - first)]
                if phrase.endswith("."):
                    pieces[span.stop] = re.sub(r"^ ?\.", "", pieces[span.stop])
        return self.constraints.prefix + "".join(pieces[2 * self._started :])

    def _follow_label(self, pieces: list[str], found: Alignment) -> None:
        last = self.constraints.prefix[-1]
        pieces[0] = "" if is_unspaced(found.words[0][0]) else f" {pieces[0]}"
        if not starts_sentence(["", last], 1):
            # Only the middle of a sentence shows whether the word has a capital of its own.
            inner = self._styled(Hypothesis(Decomposition.flat(["x", found.words[0]]), 0))
            if again := align(inner.text, inner.parts.words()):
                pieces[1] = again.forms[1]
