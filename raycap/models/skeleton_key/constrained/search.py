"""The two passes under constraints, an image at a time.

The skeleton pass keeps several skeletons, and each gets the best attributes that it has room for.
A paragraph is put together from some such choices for each of its sentences.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate, product

import numpy as np
import torch

from raycap.config import DecodeConfig
from raycap.models.devices import autocast
from raycap.models.generation.constrained_search import Beam, ConstrainedSearch
from raycap.models.generation.constraints import Constraints, Ranked, enforce, holds, words_of
from raycap.models.generation.sampling import NucleusSampler
from raycap.models.outputs import Hypothesis
from raycap.models.skeleton_key.constrained.given_words import (
    Given,
    Reader,
    Reading,
    Styled,
    Writer,
)
from raycap.models.skeleton_key.constrained.rules import (
    PartialAttributes,
    PartialSkeleton,
    Rules,
    size_of,
)
from raycap.models.skeleton_key.generator import Features, Generator, Sentences
from raycap.models.skeleton_key.sequences import Memory, SkeletonWords
from raycap.models.skeleton_key.variants.paragraphs import (
    Paragraphs,
    Passage,
    best_paragraphs,
    joined,
)
from raycap.models.skeleton_key.vocabulary import padded
from raycap.text.decompose import Decomposition

_SKELETONS = 5  # At least these many get attributes, as the best may have no good ones.
_ALL_ENDINGS = 200
_MOST_ATTRIBUTE_ROWS = 40  # Each skeleton has as many.
# A planned sentence is left out when all that fit are this far behind its best, in nats.
_OMISSION_COST = 4.0
_SPARE_PARAGRAPHS = 3  # The whole text may break a rule that no sentence does.


def generate_constrained(
    generator: Generator, features: Features, settings: DecodeConfig, count: int, styled: Styled
) -> list[list[Hypothesis]]:
    constraints = Constraints(settings)
    english = any("the" in vocabulary.words for vocabulary in generator.vocabularies.values())
    writer = Writer(constraints, styled, english)

    @cache
    def sentence_search(is_first: bool, require: tuple[str, ...]) -> _SentenceSearch:
        of_sentence = settings.updated(require=require, prefix=None if is_first else "")
        return _SentenceSearch(generator, Writer(Constraints(of_sentence), styled, english))

    def paragraphs(memories: list[Memory], plan: Paragraphs, count: int) -> list[Ranked]:
        """Any sentence may hold any one required phrase, and the first may hold them all."""
        required, choices = tuple(constraints.required), []
        for place in range(len(plan.place)):
            shares = [(), *((phrase,) for phrase in required)]
            if place == 0 and len(required) > 1:
                shares.append(required)
            sentence, found = plan[np.array([place])], []
            for share in shares:
                found += sentence_search(place == 0, share).run(memories, sentence, count)
            choices.append([(plan.with_full_stop(place, x), rank) for x, rank in found])
        return _best_paragraphs(choices, writer, count)

    @torch.no_grad()
    def search(image: int, count: int) -> list[Ranked]:
        with autocast(generator.device):
            memories = generator.encode([x[image : image + 1] for x in features], settings)
            plan = generator.plan(memories, settings, 1)
            if isinstance(plan, Paragraphs):
                found = paragraphs(memories, plan, count)
            else:
                found = sentence_search(True, settings.require).run(memories, plan, count)
        return [(writer.write(caption), rank) for caption, rank in found]

    # A label goes before the ordinary captions, as the decoder would not read it anyway.
    write = writer.write if constraints.prefix and not writer.start else styled
    ordinary = [list(map(write, some)) for some in generator.generate(features, settings, count)]
    return enforce(constraints, ordinary, search, count)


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


class _SentenceSearch:
    """One sentence of one image, under the writer's constraints."""

    def __init__(self, generator: Generator, writer: Writer) -> None:
        self.generator, self.writer = generator, writer
        self.constraints, self.settings = writer.constraints, writer.constraints.settings
        self._sampler = NucleusSampler.of(self.settings)
        reader = Reader(generator.members[0])
        phrases = map(reader.of_phrase, self.constraints.required)
        self._plans = list(product(reader.of_prefix(writer.start), *phrases))
        self._label = words_of(" ".join(writer.label))

    def run(self, memories: list[Memory], sentence: Sentences, count: int) -> list[Ranked]:
        """Captions that are not yet written. Each way to read the user's words has its search."""
        count = max(count, self.settings.candidates)
        return [x for plan in self._plans for x in self._by_plan(memories, sentence, plan, count)]

    def _by_plan(
        self, memories: list[Memory], sentence: Sentences, plan: Sequence[Reading], count: int
    ) -> list[Ranked]:
        skeletons = self._skeletons(memories, sentence, plan, max(count, _SKELETONS))
        if not skeletons:
            return []
        tokens = padded([beam.tokens for beam in skeletons])
        maps, words = self.generator.replay(memories, sentence[np.zeros(len(tokens), int)], tokens)
        bare = [self._bare(beam, alpha) for beam, alpha in zip(skeletons, maps, strict=True)]
        if self.generator.is_flat:
            return bare
        heads = [caption.parts.skeleton for caption, _ in bare]
        floating = tuple(reading.rest for reading in plan[1:] if not reading.slots)
        found = self._attributes(words, heads, [beam.caption for beam in skeletons], floating)
        if count == 1 and not self._sampler:
            # Without reranking the best skeleton wins, so attributes count only by what they lose.
            free = self.generator.search_attributes(words, self.settings, heads)
            found = [
                [replace(beam, rank=min(beam.rank - score, 0)) for beam in beams]
                for beams, [(_, score)] in zip(found, free, strict=True)
            ]
        return [
            self._described(*x, beams[0]) for x, beams in zip(bare, found, strict=True) if beams
        ]

    def _skeletons(
        self, memories: list[Memory], sentence: Sentences, plan: Sequence[Reading], wanted: int
    ) -> list[Beam[PartialSkeleton]]:
        generator, settings = self.generator, self.settings
        prefix, *phrases = plan
        fits = self._fits if generator.is_flat else None
        empty = PartialSkeleton(
            rules=Rules(self.constraints, generator.vocabularies["skeleton"], fits),
            room=self._room(prefix) - size_of(word for x in phrases for word in x.words),
            seen=self._label,
            prefix=prefix if prefix.slots else None,
            rest=Given() if prefix.slots else prefix.rest,
            unmet=tuple(reading for reading in phrases if reading.slots),
        )
        # The user's words do not count towards the limit.
        most = settings.skeleton_words + sum(slot.reads for x in plan for slot in x.slots)
        longer = settings.model_copy(update={"skeleton_words": most})
        model, state, first, config = generator.skeleton_search(memories, sentence, longer)
        is_varied = settings.max_chars or any(x.rest.words for x in (prefix, *empty.unmet))
        keep = max(wanted, _ALL_ENDINGS) if is_varied else wanted
        rows = max(self.constraints.rows(settings.skeleton_beam), wanted)
        search = ConstrainedSearch([empty], config, rows, keep, self._sampler)
        return _shortlist(search.run(model, state, first)[0], wanted)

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
            PartialAttributes(
                rules=Rules(self.constraints, vocabulary, self._fits),
                room=skeleton.room,
                seen=self._label,
                slots=skeleton.slots,
                unmet=floating,
                has_choice=settings.attribute_words > 0,
            )
            for skeleton in skeletons
        ]
        model, state, first, config = self.generator.attribute_search(words, settings, heads)
        given = len(settings.prefix or "") + sum(map(len, settings.require))  # At most, in tokens.
        config = replace(config, max_length=config.max_length + 2 * given)
        rows = min(max(settings.attribute_beam, 2) * 4 * (1 + len(floating)), _MOST_ATTRIBUTE_ROWS)
        return ConstrainedSearch(empty, config, rows, 1, self._sampler).run(model, state, first)

    def _room(self, prefix: Reading) -> float:
        """The characters that are left besides the prefix and the closing punctuation."""
        if not self.settings.max_chars:
            return math.inf
        least = self.writer.text(Decomposition.flat([*prefix.words, "x"]))
        return self.settings.max_chars - len(least) + size_of("x")

    def _fits(self, parts: Decomposition) -> bool:
        is_paragraph = self.generator.members[0].config.level == "paragraph"
        whole = Decomposition.paragraph([parts]) if is_paragraph else parts
        return self.constraints.allow(self.writer.text(whole))

    def _bare(self, beam: Beam[PartialSkeleton], alpha: np.ndarray) -> Ranked:
        """γ is for the words that are written, which for a name are not those that were read."""
        slots, read = beam.caption.slots, len(alpha)
        rows = [max(end - 1, 0) for end in accumulate(slot.reads for slot in slots)]
        score = beam.score + self.settings.skeleton_gamma * (len(slots) - read)
        parts = Decomposition.flat([slot.word for slot in slots])
        return Hypothesis(parts, score, alpha[rows]), beam.rank

    def _described(self, bare: Hypothesis, rank: float, beam: Beam[PartialAttributes]) -> Ranked:
        parts = beam.caption.parts
        read = int(beam.caption.rules.vocabulary.ends_word(np.array(beam.tokens)).sum())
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
