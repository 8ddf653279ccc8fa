"""The constraints in each pass, word by word.

The skeleton pass counts the characters of its own words and of all that the user gave. The
attribute pass then knows what is left, and a finished caption is checked as it is written.
"""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from raycap.models.generation.constrained_search import Forced, PartialCaption
from raycap.models.generation.constraints import Constraints, Words, dangles, words_of
from raycap.models.skeleton_key.constrained.given_words import NOUNS, Given, Reading, Slot, kind_of
from raycap.models.skeleton_key.vocabulary import END, Vocabulary
from raycap.text.decompose import Decomposition
from raycap.text.tokens import is_unspaced


def size_of(words: Iterable[str]) -> int:
    """The least that the words add to a caption's length: a clitic or a sign may need no space."""
    return sum(len(x) + (x[0].isalnum() and not is_unspaced(x[0]) and x != "n't") for x in words)


@dataclass(frozen=True)
class Rules:
    constraints: Constraints
    vocabulary: Vocabulary
    fits: Callable[[Decomposition], bool] | None  # In the last pass: the check of the text.


@dataclass(frozen=True, kw_only=True)
class _PartialWords(PartialCaption):
    rules: Rules
    room: float  # Characters left for words of the model's choice.
    seen: Words  # The text so far, as bans are matched.
    row: int | None = None  # The first token of a rare word.

    def follow(self, token: int) -> Self | None:
        vocabulary = self.rules.vocabulary
        if token in vocabulary.rows:
            return replace(self, row=token)
        if token == END:
            return None
        [word] = vocabulary.decode([token] if self.row is None else [self.row, token])
        return self._with_chosen(word) if size_of([word]) <= self.room else None

    @abstractmethod
    def _with_chosen(self, word: str) -> Self | None:
        """The caption after a word of the model's choice."""

    def _with(self, words: Words, **changes: object) -> Self | None:
        seen = self._seen_with(words)
        if self.rules.constraints.banned_in(seen, len(self.seen)):
            return None
        return replace(self, seen=seen, row=None, **changes)  # type: ignore[arg-type]

    def _seen_with(self, words: Words) -> Words:
        return sum(map(words_of, words), self.seen)


@dataclass(frozen=True, kw_only=True)
class PartialSkeleton(_PartialWords):
    """It avoids a banned phrase among its own words too, as few attributes could part them."""

    prefix: Reading | None  # Until it is written.
    unmet: tuple[Reading, ...]
    rest: Given
    slots: tuple[Slot, ...] = ()
    described: Words = ()  # The words that were chosen for a `rest`, without knowing of it.

    @property
    def is_free(self) -> bool:  # type: ignore[override]
        return not self.prefix and self.room > 0

    @cached_property
    def partition(self) -> tuple[int, Hashable]:
        return len(self.unmet), (tuple(map(id, self.unmet)), self.described, bool(self.rest.words))

    def moves(self) -> Iterator[tuple[Forced, Self | None]]:
        if self.row is not None:
            return
        for reading in [self.prefix] if self.prefix else self.unmet:
            unmet = tuple(other for other in self.unmet if other is not reading)
            tokens = tuple(choice for slot in reading.slots for choice in slot.tokens)
            yield tokens, self._with_reading(reading, prefix=None, unmet=unmet)

    def may_end(self) -> bool:
        if self.prefix or self.unmet or self.rest.words or self.row is not None or not self.slots:
            return False
        words, fits = [slot.word for slot in self.slots], self.rules.fits
        return not dangles(words[-1]) and (not fits or fits(Decomposition.flat(words)))

    def _with_chosen(self, word: str) -> Self | None:
        if any(reading.words == (word,) for reading in self.unmet):
            return None  # It is a move.
        described = (*self.described, word) if self.rest.words else self.described
        room = self.room - size_of([word])
        return self._with_reading(Reading((Slot(word),)), room=room, described=described)

    def _with_reading(self, reading: Reading, **changes: object) -> Self | None:
        first, *others = reading.slots
        slots = (*self.slots, replace(first, first=self.rest), *others)
        return self._with(reading.words, slots=slots, rest=reading.rest, **changes)


@dataclass(frozen=True, kw_only=True)
class PartialAttributes(_PartialWords):
    slots: tuple[Slot, ...]
    unmet: tuple[Given, ...]
    has_choice: bool  # False with attribute_words at 0.
    done: tuple[Words, ...] = ()  # For each slot so far.
    current: Words = ()
    is_closed: bool = False

    @property
    def parts(self) -> Decomposition:
        return Decomposition([slot.word for slot in self.slots], list(map(list, self.done)))

    @property
    def is_free(self) -> bool:  # type: ignore[override]
        return self._is_open and self.has_choice and self.room > 0

    @cached_property
    def partition(self) -> tuple[int, Hashable]:
        """Attributes that would complete a banned phrase must not displace those that can close."""
        left, slot = len(self.slots) - len(self.done), self._slot
        closed = self._seen_with((*slot.last.words, slot.word) if slot else ())
        is_stuck = bool(self.rules.constraints.banned_in(closed, len(self.seen)))
        return len(self.unmet) + left + is_stuck, (tuple(map(id, self.unmet)), is_stuck)

    def moves(self) -> Iterator[tuple[Forced, Self | None]]:
        slot = self._slot
        if not slot or self.row is not None:
            return
        if slot.first.words and not self.current:
            yield slot.first.tokens, self._with_attributes(slot.first.words)
            return
        for given in self.unmet:
            if not slot.is_open or (given.trails and kind_of(slot.word) in NOUNS):
                continue
            unmet = tuple(other for other in self.unmet if other is not given)
            yield given.tokens, self._with_attributes(given.words, unmet=unmet)
        done, words = (*self.done, self.current + slot.last.words), (*slot.last.words, slot.word)
        yield (*slot.last.tokens, (END,)), self._with(words, done=done, current=(), is_closed=True)

    def may_end(self) -> bool:
        assert self.rules.fits
        return not self._slot and not self.unmet and self.rules.fits(self.parts)

    @property
    def _slot(self) -> Slot | None:
        return self.slots[len(self.done)] if len(self.done) < len(self.slots) else None

    @property
    def _is_open(self) -> bool:
        slot = self._slot
        return bool(slot and slot.is_open and (self.current or not slot.first.words))

    def _with_chosen(self, word: str) -> Self | None:
        if any(given.words == (word,) for given in self.unmet):
            return None  # It is a move.
        return self._with_attributes((word,), room=self.room - size_of([word]))

    def _with_attributes(self, words: Words, **changes: object) -> Self | None:
        return self._with(words, current=self.current + words, is_closed=False, **changes)
