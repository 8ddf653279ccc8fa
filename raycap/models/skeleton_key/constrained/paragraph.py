"""A paragraph under constraints, from some choices for each of its sentences."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from raycap.models.generation.constraints import Ranked, holds
from raycap.models.outputs import Hypothesis
from raycap.models.skeleton_key.constrained.writer import Writer
from raycap.models.skeleton_key.sentence_plan import joined
from raycap.text.decompose import Decomposition

# A planned sentence is left out when all that fit are this far behind its best, in nats.
_OMISSION_COST = 4.0
_LENGTH_STEP = 20  # Characters. Paragraphs of about one length compete with each other.
_SPARE = 3  # The whole text may break a rule that no sentence does.


@dataclass(frozen=True)
class _Sentences:
    own: tuple[Hypothesis, ...] = ()
    rank: float = 0.0
    length: int = 0
    met: frozenset[str] = frozenset()  # The required phrases that they hold.

    def __add__(self, more: "_Sentences") -> "_Sentences":
        sums = self.rank + more.rank, self.length + more.length, self.met | more.met
        return _Sentences(self.own + more.own, *sums)


def best_paragraphs(choices: Sequence[list[Ranked]], writer: Writer, count: int) -> list[Ranked]:
    """The first sentence always stays."""
    if not choices[0]:
        return []
    constraints, drafts = writer.constraints, [_Sentences()]
    for place, options in enumerate(choices):
        measured = _measured(options, [choices[0][0][0].parts] if place else [], writer)
        longer = [replace(x, rank=x.rank - _OMISSION_COST) for x in drafts if place]
        for draft in drafts:
            said = [sentence.parts for sentence in draft.own]
            longer += [draft + x for x in measured if x.own[0].parts not in said]
        drafts = _best_of_each_kind(longer, constraints.max_chars or math.inf, count + _SPARE)
    whole = [draft for draft in drafts if len(draft.met) == len(constraints.required)]
    return [(joined(list(draft.own)), draft.rank) for draft in whole[: count + _SPARE]]


def _measured(
    options: list[Ranked], before: list[Decomposition], writer: Writer
) -> list[_Sentences]:
    """Each different sentence, as it is written after those `before`."""
    constraints, found = writer.constraints, dict[str, _Sentences]()
    start = len(writer.text(Decomposition.paragraph(before))) if before else 0
    options = sorted(options, key=lambda option: -option[1])
    for sentence, rank in options:
        text = writer.text(Decomposition.paragraph([*before, sentence.parts]))[start:]
        met = frozenset(x for x in constraints.required if holds(text, constraints.as_shown(x)))
        found.setdefault(text, _Sentences((sentence,), rank - options[0][1], len(text), met))
    return list(found.values())


def _best_of_each_kind(drafts: list[_Sentences], limit: float, count: int) -> list[_Sentences]:
    """Best first, of those within the limit: for each length and each set of required phrases."""
    kept, taken = [], dict[object, int]()
    for draft in sorted(drafts, key=lambda draft: -draft.rank):
        kind = draft.met, limit < math.inf and draft.length // _LENGTH_STEP
        if draft.length <= limit and taken.setdefault(kind, 0) < count:
            taken[kind] += 1
            kept.append(draft)
    return kept
