"""The two passes under `max_chars`, `ban`, `require` and `prefix`, an image at a time.

The skeleton pass counts the characters of its own words and of all that the user gave, and keeps
several skeletons. Each then gets the best attributes that it has room for, and the finished caption
is checked as it is written. A paragraph is put together from such choices for each sentence.
"""

import math
from abc import abstractmethod
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, product
from typing import Self

import numpy as np
import torch

from raycap.config import DecodeConfig
from raycap.models.devices import autocast
from raycap.models.generation.constrained_search import (
    Beam,
    ConstrainedSearch,
    Forced,
    PartialCaption,
)
from raycap.models.generation.constraints import Ranked, Words, dangles, enforce, holds, words_of
from raycap.models.generation.search import NucleusSampler
from raycap.models.outputs import Hypothesis
from raycap.models.skeleton_key.ensemble import Features, Sentences
from raycap.models.skeleton_key.generator import Generator
from raycap.models.skeleton_key.given_words import (
    NOUNS,
    Given,
    Reader,
    Reading,
    Slot,
    Styled,
    Writer,
    kind_of,
)
from raycap.models.skeleton_key.paragraphs import Paragraphs, Passage, best_paragraphs, joined
from raycap.models.skeleton_key.sequences import Memory, SkeletonWords
from raycap.models.skeleton_key.vocabulary import END, UNKNOWN, Vocabulary, padded
from raycap.text.decompose import Decomposition
from raycap.text.tokens import is_unspaced

_SKELETONS = 5  # At least these many get attributes, as the best may have no good ones.
_ALL_ENDINGS = 200
_MOST_ATTRIBUTE_ROWS = 40  # Each skeleton has as many.
# A planned sentence is left out when all that fit are this far behind its best, in nats.
_OMISSION_COST = 4.0
_SPARE_PARAGRAPHS = 3  # The whole text may break a rule that no sentence does.


def generate_constrained(
    generator: Generator, features: Features, settings: DecodeConfig, count: int, styled: Styled
) -> list[list[Hypothesis]]:
    writer = Writer(settings, styled, generator.decoders)
    constraints = writer.constraints

    def paragraphs(memories: list[Memory], plan: Paragraphs, count: int) -> list[Ranked]:
        """Any sentence may hold any one required phrase, and the first may hold them all."""
        required, choices = tuple(constraints.required), []
        for place in range(len(plan.place)):
            shares = [(), *((phrase,) for phrase in required)]
            if place == 0 and len(required) > 1:
                shares.append(required)
            sentence, found = plan[np.array([place])], []
            for share in shares:
                narrowed = settings.updated(require=share, prefix=None if place == 0 else "")
                of_sentence = Writer(narrowed, styled, generator.decoders)
                found += _SentenceSearch(generator, of_sentence, memories, sentence, count).run()
            choices.append([(plan.with_full_stop(place, x), rank) for x, rank in found])
        return _best_paragraphs(choices, writer, count)

    @torch.no_grad()
    def search(image: int, count: int) -> list[Ranked]:
        with autocast(generator.device):
            memories = generator.decoders.encode([x[image : image + 1] for x in features], settings)
            plan = generator.plan(memories, settings, 1)
            if isinstance(plan, Paragraphs):
                found = paragraphs(memories, plan, count)
            else:
                found = _SentenceSearch(generator, writer, memories, plan, count).run()
        return [(writer.write(caption), rank) for caption, rank in found]

    # A label goes before the ordinary captions, as the decoder would not read it anyway.
    is_label = writer.prefix.unread and not (writer.prefix.lead_in or writer.prefix.start)
    write = writer.write if is_label else styled
    ordinary = [list(map(write, some)) for some in generator.generate(features, settings, count)]
    return enforce(constraints, ordinary, search, count)


def _size_of(words: Iterable[str]) -> int:
    """The least that the words add to a caption's length: a clitic or a sign may need no space."""
    return sum(len(x) + (x[0].isalnum() and not is_unspaced(x[0]) and x != "n't") for x in words)


@dataclass(frozen=True)
class _PartialWords(PartialCaption):
    writer: Writer
    vocabulary: Vocabulary
    room: float  # Characters left for words of the model's choice.
    seen: Words = ()  # The text after the label, as bans are matched.
    row: int | None = None  # The first token of a rare word.

    def follow(self, token: int) -> Self | None:
        if token in self.vocabulary.rows:
            return replace(self, row=token)
        if token == END:
            return None
        [word] = self.vocabulary.decode([token] if self.row is None else [self.row, token])
        return self._with_chosen(word) if _size_of([word]) <= self.room else None

    @abstractmethod
    def _with_chosen(self, word: str) -> Self | None:
        """The caption after a word of the model's choice."""

    def _with(self, words: Words, **changes: object) -> Self | None:
        if self._is_banned(words):
            return None
        seen = sum(map(words_of, words), self.seen)
        return replace(self, seen=seen, row=None, **changes)  # type: ignore[arg-type]

    def _is_banned(self, words: Words) -> bool:
        """Whether they would complete a banned phrase."""
        before = self.writer.label_words + self.seen
        after = sum(map(words_of, words), before)
        return bool(self.writer.constraints.banned_in(after, len(before)))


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
        words = [slot.word for slot in self.slots]
        if dangles(words[-1]):
            return False
        return not self.writer.config.is_flat or self.writer.fits(Decomposition.flat(words))

    def _with_chosen(self, word: str) -> Self | None:
        if any(reading.words == (word,) for reading in self.unmet):
            return None  # It is a move.
        if not self.writer.prefix.allows([x.word for x in self.slots], word, self.vocabulary):
            return None
        described = (*self.described, word) if self.rest.words else self.described
        room = self.room - _size_of([word])
        return self._with_reading(Reading((Slot(word),)), room=room, described=described)

    def _with_reading(self, reading: Reading, **changes: object) -> Self | None:
        first, *others = reading.slots
        slots = (*self.slots, replace(first, first=self.rest), *others)
        return self._with(reading.words, slots=slots, rest=reading.rest, **changes)


@dataclass(frozen=True, kw_only=True)
class PartialAttributes(_PartialWords):
    slots: tuple[Slot, ...]
    unmet: tuple[Given, ...]
    done: tuple[Words, ...] = ()  # For each slot so far.
    current: Words = ()
    is_closed: bool = False

    @property
    def parts(self) -> Decomposition:
        return Decomposition([slot.word for slot in self.slots], list(map(list, self.done)))

    @property
    def is_free(self) -> bool:  # type: ignore[override]
        slot = self._slot
        if not slot or not slot.is_open or (slot.first.words and not self.current):
            return False
        return self.writer.constraints.settings.attribute_words > 0 and self.room > 0

    @cached_property
    def partition(self) -> tuple[int, Hashable]:
        """Attributes that would complete a banned phrase must not displace those that can close."""
        left, slot = len(self.slots) - len(self.done), self._slot
        is_stuck = slot is not None and self._is_banned((*slot.last.words, slot.word))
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
        return not self._slot and not self.unmet and self.writer.fits(self.parts)

    @property
    def _slot(self) -> Slot | None:
        return self.slots[len(self.done)] if len(self.done) < len(self.slots) else None

    def _with_chosen(self, word: str) -> Self | None:
        if any(given.words == (word,) for given in self.unmet):
            return None  # It is a move.
        return self._with_attributes((word,), room=self.room - _size_of([word]))

    def _with_attributes(self, words: Words, **changes: object) -> Self | None:
        return self._with(words, current=self.current + words, is_closed=False, **changes)


@dataclass(frozen=True)
class _SentenceSearch:
    """One sentence of one image, under the writer's constraints."""

    generator: Generator
    writer: Writer
    memories: list[Memory]
    sentence: Sentences
    count: int

    @property
    def settings(self) -> DecodeConfig:
        return self.writer.constraints.settings

    def run(self) -> list[Ranked]:
        """Captions that are not yet written. Each way to read the user's words has its search."""
        reader = Reader(self.generator.vocabularies, self.generator.decoders.config)
        phrases = map(reader.readings, self.writer.constraints.required)
        ways = product(reader.readings(self.writer.prefix.start, is_prefix=True), *phrases)
        return [caption for prefix, *others in ways for caption in self._captions(prefix, others)]

    def _captions(self, prefix: Reading, phrases: list[Reading]) -> list[Ranked]:
        generator, settings = self.generator, self.settings
        count = max(self.count, settings.candidates)
        skeletons = self._skeletons(prefix, phrases, max(count, _SKELETONS))
        if not skeletons:
            return []
        tokens = padded([beam.tokens for beam in skeletons])
        sentences = self.sentence[np.zeros(len(tokens), int)]
        maps, words = generator.decoders.replay(self.memories, sentences, tokens)
        bare = [self._bare(beam, alpha) for beam, alpha in zip(skeletons, maps, strict=True)]
        if generator.is_flat:
            return bare
        heads = [caption.parts.skeleton for caption, _ in bare]
        floating = tuple(reading.rest for reading in phrases if not reading.slots)
        found = self._attributes(words, heads, [beam.caption for beam in skeletons], floating)
        if count == 1 and not settings.top_p:
            # Without reranking the best skeleton wins, so attributes count only by what they lose.
            free = generator.search_attributes(words, settings, heads)
            found = [
                [replace(beam, rank=min(beam.rank - score, 0)) for beam in beams]
                for beams, [(_, score)] in zip(found, free, strict=True)
            ]
        return [
            self._described(*x, beams[0]) for x, beams in zip(bare, found, strict=True) if beams
        ]

    def _skeletons(
        self, prefix: Reading, phrases: list[Reading], wanted: int
    ) -> list[Beam[PartialSkeleton]]:
        generator, settings = self.generator, self.settings
        empty = PartialSkeleton(
            writer=self.writer,
            vocabulary=generator.vocabularies["skeleton"],
            room=self._room(prefix) - _size_of(word for x in phrases for word in x.words),
            prefix=prefix if prefix.slots else None,
            rest=Given() if prefix.slots else prefix.rest,
            unmet=tuple(reading for reading in phrases if reading.slots),
        )
        # The user's words do not count towards the limit.
        most = settings.skeleton_words + sum(x.reads for y in (prefix, *phrases) for x in y.slots)
        config = generator.skeleton_config(settings.model_copy(update={"skeleton_words": most}))
        is_varied = settings.max_chars or any(x.rest.words for x in (prefix, *empty.unmet))
        keep = max(wanted, _ALL_ENDINGS) if is_varied else wanted
        rows = max(self.writer.constraints.rows(settings.skeleton_beam), wanted)
        search = ConstrainedSearch([empty], config, rows, keep, NucleusSampler.of(settings))
        [found] = search.run(*generator.decoders.start_skeletons(self.memories, self.sentence))
        return _shortlist(found, wanted)

    def _attributes(
        self,
        words: list[SkeletonWords],
        heads: list[list[str]],
        skeletons: list[PartialSkeleton],
        floating: tuple[Given, ...],
    ) -> list[list[Beam[PartialAttributes]]]:
        """`floating` are the required attributes that any skeleton word may take."""
        settings, vocabulary = self.settings, self.generator.vocabularies["attributes"]
        empty = [
            PartialAttributes(self.writer, vocabulary, x.room, slots=x.slots, unmet=floating)
            for x in skeletons
        ]
        config = self.generator.attribute_config(settings, heads)
        given = len(settings.prefix or "") + sum(map(len, settings.require))  # At most, in tokens.
        config = replace(config, max_length=config.max_length + 2 * given)
        rows = min(max(settings.attribute_beam, 2) * 4 * (1 + len(floating)), _MOST_ATTRIBUTE_ROWS)
        search = ConstrainedSearch(empty, config, rows, 1, NucleusSampler.of(settings))
        return search.run(*self.generator.decoders.start_attributes(words))

    def _room(self, prefix: Reading) -> float:
        """The characters that are left besides the prefix and the closing punctuation."""
        if not self.settings.max_chars:
            return math.inf
        least = self.writer.text(Decomposition.flat([*prefix.words, "x"]))
        return self.settings.max_chars - len(least) + _size_of("x")

    def _bare(self, beam: Beam[PartialSkeleton], alpha: np.ndarray) -> Ranked:
        """γ is for the words that are written, which for a name are not those that were read."""
        slots, read = beam.caption.slots, len(alpha)
        rows = [max(end - 1, 0) for end in accumulate(slot.reads for slot in slots)]
        score = beam.score + self.settings.skeleton_gamma * (len(slots) - read)
        parts = Decomposition.flat([slot.word for slot in slots])
        return Hypothesis(parts, score, alpha[rows]), beam.rank

    def _described(self, bare: Hypothesis, rank: float, beam: Beam[PartialAttributes]) -> Ranked:
        parts = beam.caption.parts
        known = [token for token in beam.tokens if token != UNKNOWN]
        read = len(beam.caption.vocabulary.decode(known))
        unread = sum(map(len, parts.attributes)) - read
        score = bare.score + beam.score + self.settings.attribute_gamma * unread
        return replace(bare, parts=parts, score=score), rank + beam.rank


def _shortlist(best_first: list[Beam[PartialSkeleton]], count: int) -> list[Beam[PartialSkeleton]]:
    """The best skeletons, and those that may do better once they have attributes.

    These leave more room than any better one, for the articles at least. Or they are the best with
    their word after a prefix such as "Two", which the skeleton decoder did not read.
    """
    chosen, room, described = [], -math.inf, set()
    for place, beam in enumerate(best_first):
        caption = beam.caption
        if place < count or caption.room > room or caption.described not in described:
            chosen.append(beam)
            room = max(room, caption.room)
            described.add(caption.described)
    return chosen


def _best_paragraphs(choices: list[list[Ranked]], writer: Writer, count: int) -> list[Ranked]:
    """Measure each different sentence as it would be written, and find the best combinations."""
    if not choices[0]:
        return []
    constraints, options = writer.constraints, []
    for place, ranked in enumerate(choices):
        before = [choices[0][0][0].parts] if place else []
        start = len(writer.text(Decomposition.paragraph(before))) if before else 0
        ranked = sorted(ranked, key=lambda pair: -pair[1])
        by_text: dict[str, Passage] = {}
        for sentence, rank in ranked:
            text = writer.text(Decomposition.paragraph([*before, sentence.parts]))[start:]
            met = frozenset(x for x in constraints.required if holds(text, constraints.as_shown(x)))
            by_text.setdefault(text, Passage((sentence,), rank - ranked[0][1], len(text), met))
        options.append(list(by_text.values()))
    count += _SPARE_PARAGRAPHS
    found = best_paragraphs(options, count, constraints.max_chars, _OMISSION_COST)
    whole = [x for x in found if len(x.required) == len(constraints.required)]
    return [(joined(x.sentences), x.rank) for x in whole[:count]]
