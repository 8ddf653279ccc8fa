"""One sentence of one image: some skeletons, and the best attributes that each has room for."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, product
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from raycap.config import DecodeConfig
from raycap.models.generation.config import PAD
from raycap.models.generation.constrained_search import Beam, ConstrainedSearch
from raycap.models.generation.constraints import Constraints, Ranked, words_of
from raycap.models.generation.sampling import NucleusSampler
from raycap.models.generation.search import ensemble_of
from raycap.models.outputs import Hypothesis
from raycap.models.skeleton_key.attribute_pass import AttributePass
from raycap.models.skeleton_key.constrained.drafts import AttributeDraft, Rules, SkeletonDraft
from raycap.models.skeleton_key.constrained.readings import Given, Reader, Reading
from raycap.models.skeleton_key.constrained.writer import Writer, size_of
from raycap.models.skeleton_key.context_search import around_skeletons, search_attributes
from raycap.models.skeleton_key.decoders import EncoderOutput, SkeletonDecoder
from raycap.models.skeleton_key.generator import Generator
from raycap.models.skeleton_key.vocabulary import START
from raycap.models.skeleton_key.word_rules import WordRules, ends_word
from raycap.text.decompose import Decomposition

_SKELETONS = 5  # At least these many get attributes, as the best may have no good ones.
_ALL_ENDINGS = 200
_MOST_ATTRIBUTE_ROWS = 40  # Each skeleton has as many.


@dataclass(frozen=True)
class Sentence:
    encodings: list[EncoderOutput]  # Of its image alone, for each member.
    place: Tensor  # [1] In its paragraph.


class SentenceSearch:
    def __init__(self, generator: Generator, writer: Writer) -> None:
        self.generator, self.writer, self.members = generator, writer, generator.members
        self.constraints: Constraints = writer.constraints
        self.settings: DecodeConfig = writer.constraints.settings
        self._is_flat = self.members[0].config.is_flat
        self._sampler, reader = NucleusSampler.of(self.settings), Reader(self.members[0])
        phrases = map(reader.of_phrase, self.constraints.required)
        self._plans = list(product(reader.of_prefix(writer.start), *phrases))
        self._label = words_of(" ".join(writer.label))

    def search(self, sentence: Sentence, count: int) -> list[Ranked]:
        """Captions that are not yet written. Each way to read the user's words has its search."""
        count = max(count, self.settings.candidates)
        return [x for plan in self._plans for x in self._by_plan(sentence, plan, count)]

    def _by_plan(self, sentence: Sentence, plan: Sequence[Reading], count: int) -> list[Ranked]:
        if not (skeletons := self._skeletons(sentence, plan, max(count, _SKELETONS))):
            return []
        rows = [sentence.place.new_tensor(beam.tokens) for beam in skeletons]
        words, image = pad_sequence(rows, True, PAD), sentence.place.new_zeros(len(rows))
        alpha, inputs = self.generator.replay(
            sentence.encodings, image, image + sentence.place, words
        )
        maps = alpha.float().cpu().split([sum(x.reads for x in y.draft.slots) for y in skeletons])
        bare = [self._bare(beam, own) for beam, own in zip(skeletons, maps, strict=True)]
        if self._is_flat:
            return bare
        floating = tuple(reading.rest for reading in plan[1:] if not reading.slots)
        attributes = AttributePass(cast("Sequence[SkeletonDecoder]", self.members), self.settings)
        heads = [caption.parts.skeleton for caption, _ in bare]
        values = [encoded.values for encoded in sentence.encodings]
        model = attributes.through_sentences(inputs, heads, values, image)
        found = self._attributes(model, attributes.rules, [x.draft for x in skeletons], floating)
        if count == 1 and not self._sampler:
            # Without reranking the best skeleton wins, so attributes count only by what they lose.
            free = search_attributes(*model, heads, attributes.rules, self.settings)
            pairs = zip(found, free, strict=True)
            found = [[replace(x, rank=min(x.rank - y, 0)) for x in own] for own, (_, y) in pairs]
        return [self._described(*x, own[0]) for x, own in zip(bare, found, strict=True) if own]

    def _skeletons(
        self, sentence: Sentence, plan: Sequence[Reading], wanted: int
    ) -> list[Beam[SkeletonDraft]]:
        settings, (prefix, *phrases) = self.settings, plan
        vocabulary, place = self.members[0].vocabularies["skeleton"], sentence.place
        unmet = tuple(reading for reading in phrases if reading.slots)
        draft = SkeletonDraft(
            rules=Rules(self.constraints, vocabulary, self._fits if self._is_flat else None),
            room=self._room(prefix) - size_of(word for x in phrases for word in x.words),
            seen=self._label,
            prefix=prefix if prefix.slots else None,
            rest=Given() if prefix.slots else prefix.rest,
            unmet=unmet,
        )
        most = settings.skeleton_words + sum(slot.reads for x in plan for slot in x.slots)
        limits = settings.skeleton_gamma, most, settings.repeat_penalty, place.device
        config = WordRules(vocabulary, *limits).generation_config(1, settings.no_repeat)
        varied = settings.max_chars or any(x.rest.words for x in (prefix, *unmet))
        rows = max(self.constraints.rows(settings.skeleton_beam), wanted)
        keep = max(wanted, _ALL_ENDINGS if varied else 0)
        pairs = zip(self.members, sentence.encodings, strict=True)
        states = [member.start(own, torch.zeros_like(place), place) for member, own in pairs]
        start = ensemble_of([member.skeleton for member in self.members], states)
        search = ConstrainedSearch([draft], config, rows, keep, self._sampler)
        return _shortlist(search.run(*start, torch.full_like(place, START))[0], wanted)

    def _attributes(
        self,
        model: tuple[Any, Any],
        rules: WordRules,
        skeletons: list[SkeletonDraft],
        floating: tuple[Given, ...],
    ) -> list[list[Beam[AttributeDraft]]]:
        settings, heads = self.settings, [[slot.word for slot in x.slots] for x in skeletons]
        start, config = around_skeletons(*model, heads, rules, settings.no_repeat)
        new = partial(
            AttributeDraft,
            rules=Rules(self.constraints, rules.vocabulary, self._fits),
            seen=self._label,
            unmet=floating,
            has_choice=settings.attribute_words > 0,
        )
        drafts = [new(room=skeleton.room, slots=skeleton.slots) for skeleton in skeletons]
        given = len(settings.prefix or "") + sum(map(len, settings.require))  # At most, in tokens.
        config = replace(config, max_length=config.max_length + 2 * given)
        rows = min(max(settings.attribute_beam, 2) * 4 * (1 + len(floating)), _MOST_ATTRIBUTE_ROWS)
        return ConstrainedSearch(drafts, config, rows, 1, self._sampler).run(*start)

    def _room(self, prefix: Reading) -> float:
        """Besides the prefix and the closing punctuation."""
        if not self.settings.max_chars:
            return math.inf
        least = self.writer.text(Decomposition.flat([*prefix.words, "x"]))
        return self.settings.max_chars - len(least) + size_of("x")

    def _fits(self, parts: Decomposition) -> bool:
        is_paragraph = self.members[0].config.level == "paragraph"
        whole = Decomposition.paragraph([parts]) if is_paragraph else parts
        return self.constraints.allow(self.writer.text(whole))

    def _bare(self, beam: Beam[SkeletonDraft], alpha: Tensor) -> Ranked:
        """γ is for the words that are written, which for a name are not those that were read."""
        slots, read = beam.draft.slots, len(alpha)
        rows = [max(end - 1, 0) for end in accumulate(slot.reads for slot in slots)]
        score = beam.score + self.settings.skeleton_gamma * (len(slots) - read)
        parts = Decomposition.flat([slot.word for slot in slots])
        return Hypothesis(parts, score, alpha[rows].numpy()), beam.rank

    def _described(self, bare: Hypothesis, rank: float, beam: Beam[AttributeDraft]) -> Ranked:
        parts = beam.draft.parts
        read = int(ends_word(torch.tensor(beam.tokens), beam.draft.rules.vocabulary).sum())
        unread = sum(map(len, parts.attributes)) - read
        score = bare.score + beam.score + self.settings.attribute_gamma * unread
        return replace(bare, parts=parts, score=score), rank + beam.rank


def _shortlist(best_first: list[Beam[SkeletonDraft]], count: int) -> list[Beam[SkeletonDraft]]:
    """The best, and those that may do better once they have attributes.

    These leave more room than any better one, for the articles at least. Or they are the best with
    their word after a prefix such as "Two", which the skeleton decoder did not read.
    """
    chosen, room, described = [], -math.inf, set()
    for place, beam in enumerate(best_first):
        draft = beam.draft
        if place < count or draft.room > room or draft.described not in described:
            chosen.append(beam)
            room = max(room, draft.room)
            described.add(draft.described)
    return chosen
