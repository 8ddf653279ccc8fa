"""Beam search under constraints, for any sequence model.

A hypothesis that has paid for an unlikely required word would lose to those that have not. So
hypotheses are partitioned by what they have met, and compete only within their partition. The
partitions share the rows (grid beam search, with dynamic beam allocation). No hypothesis is ever
cut or made to end: one that breaks a rule dies, and an ending competes by its own probability.

The rules are Python on each candidate, so this is far slower than `beam_search`.
"""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice, zip_longest
from typing import Generic, NamedTuple, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from raycap.models.generation.config import GenerationConfig
from raycap.models.generation.search import (
    NEG_INF,
    NucleusSampler,
    SequenceModel,
    State,
    score_tokens,
    suppress_tokens,
)

Choice = tuple[int, ...]  # Any one of these tokens.
Forced = tuple[Choice, ...]  # One after the other.

# Label smoothing gives an ending some probability anywhere, and the shortest fragment would win.
# So below this probability, an ending's log-probability counts three times in the ranking.
LIKELY_ENDING, ABRUPTNESS = math.log(0.2), 2.0
_CHOICES_TRIED = 3
_DEEPEST = 2000  # Candidates that a partition looks through for one that is allowed.


class PartialCaption(ABC):
    """A caption so far, which knows its family's rules. It never changes."""

    is_free = True  # Whether the model may choose the next token. If not, no mask stops a move.
    is_closed = False  # Whether its last token ended a sentence or a phrase.

    @property
    @abstractmethod
    def partition(self) -> tuple[int, Hashable]:
        """How far it is from meeting the constraints, and what else sets it apart."""

    @abstractmethod
    def follow(self, token: int) -> Self | None:
        """The caption after a token that the model chose. None if that breaks a rule."""

    @abstractmethod
    def moves(self) -> Iterable[tuple[Forced, Self | None]]:
        """The continuations to try however unlikely they are, each with its result."""

    @abstractmethod
    def may_end(self) -> bool: ...


C = TypeVar("C", bound=PartialCaption)


@dataclass(frozen=True)
class Beam(Generic[C]):
    caption: C  # As it will be after `forced`.
    tokens: tuple[int, ...] = ()
    forced: Forced = ()  # The rest of a move.
    score: float = 0.0  # As in `beam_search`.
    rank: float = 0.0  # What it competes by.
    log_q: float = 0.0  # Under the sampler.
    parent: int = 0  # Its row in the step before.

    @property
    def is_free(self) -> bool:
        return not self.forced and self.caption.is_free

    @property
    def partition(self) -> tuple[int, int, Hashable]:
        distance, kind = self.caption.partition
        return distance, len(self.forced), kind


class _Values(NamedTuple):
    """[rows, V] for each next token."""

    gain: np.ndarray  # What it adds to the score.
    rank: np.ndarray
    log_q: np.ndarray
    free: np.ndarray  # The rank, if the model may choose it.


class ConstrainedSearch(Generic[C]):
    """One search for each caption. It is fed logits, so that transformers' loop can drive it too.

    With a sampler it is stochastic beam search (Kool et al. 2019): given enough rows, the best
    result is a sample from the captions that meet the constraints.
    """

    def __init__(
        self,
        captions: Sequence[C],
        config: GenerationConfig,
        rows: int,
        keep: int = 1,
        sampler: NucleusSampler | None = None,
    ) -> None:
        self.config, self.rows, self.keep, self.sampler = config, rows, keep, sampler
        self.live = {group: [Beam(caption)] for group, caption in enumerate(captions)}
        self.ended: list[list[Beam[C]]] = [[] for _ in captions]  # Best first.

    @torch.no_grad()
    def run(self, model: SequenceModel[State], state: State, last: Tensor) -> list[list[Beam[C]]]:
        """The arguments are `beam_search`'s. A caption that cannot end gets an empty list."""
        while True:
            logits, state = model.step(state, last)
            places = {group: place for place, group in enumerate(self.live)}
            self.advance(logits)
            if not self.live:
                return self.ended
            grid = self._grid()
            groups = last.new_tensor([places[group] for group in self.live])
            parents = last.new_tensor([[beam.parent for beam in beams] for beams in grid])
            last = last.new_tensor([beam.tokens[-1] for beams in grid for beam in beams])
            state = model.reorder(state, groups, parents)

    def advance(self, logits: Tensor) -> None:
        """`logits` has a row for each live beam, with each group padded to the widest."""
        grid = self._grid()
        values, width = self._score(logits, grid), len(grid[0])
        for place, (group, beams) in enumerate(list(self.live.items())):
            of_group = _Values(*(x[place * width :][: len(beams)] for x in values))
            self._end(beams, of_group, self.ended[group])
            if longer := self._extend(beams, of_group, self._floor(beams, self.ended[group])):
                self.live[group] = longer
            else:
                del self.live[group]

    def _grid(self) -> list[list[Beam[C]]]:
        """The live beams, with each group padded to the widest."""
        width = max(map(len, self.live.values()))
        return [beams + beams[:1] * (width - len(beams)) for beams in self.live.values()]

    def _score(self, logits: Tensor, grid: list[list[Beam[C]]]) -> _Values:
        config, beams, device = self.config, list(chain(*grid)), logits.device
        so_far = torch.tensor([beam.tokens for beam in beams], dtype=torch.long, device=device)
        groups = so_far.new_tensor(list(self.live)).repeat_interleave(len(grid[0]))
        gain = score_tokens(logits, so_far, groups, config)
        if rows := [row for row, beam in enumerate(beams) if not beam.is_free]:
            # No rule of the family may stop the user's words.
            no_rules = replace(config, rules=None, bonus=None)
            unmasked = score_tokens(logits[rows], so_far[rows], groups[rows], no_rules)
            gain[rows] = gain[rows].where(gain[rows] > NEG_INF, unmasked)
        allowed = gain.clone()
        suppress_tokens(allowed, so_far, config)
        ranks = gain.new_tensor([[beam.rank] for beam in beams])
        if self.sampler:
            log_q = gain.new_tensor([[beam.log_q] for beam in beams])
            log_q = log_q + self.sampler.log_probabilities(gain, allowed > NEG_INF)
            rank = _gumbels_with_maximum(log_q, ranks)
        else:
            log_q = rank = ranks + gain
        free = rank.masked_fill(allowed == NEG_INF, NEG_INF)
        free[:, config.tokens.end] = NEG_INF
        return _Values(*(x.cpu().numpy() for x in (gain, rank, log_q, free)))

    def _end(self, beams: list[Beam[C]], values: _Values, ended: list[Beam[C]]) -> None:
        for row, beam in enumerate(beams):
            if beam.forced or len(beam.tokens) < self.config.min_length:
                continue
            closes = not beam.caption.is_closed
            done = _child(beam, row, self.config.tokens.end, beam.caption, (), values, closes)
            if done.rank > self._to_beat(ended) and beam.caption.may_end():
                ended.append(replace(done, tokens=beam.tokens))
                ended.sort(key=lambda one: -one.rank)
                del ended[self.keep :]

    def _to_beat(self, ended: list[Beam[C]]) -> float:
        return ended[-1].rank if len(ended) == self.keep else NEG_INF

    def _floor(self, beams: list[Beam[C]], ended: list[Beam[C]]) -> float:
        """The rank that a longer beam needs, to overtake one that is kept."""
        length = len(beams[0].tokens) + 1
        if length > self.config.max_length:
            return math.inf
        return self._to_beat(ended) - (0 if self.sampler else self.config.bonus_ahead(length))

    def _extend(self, beams: list[Beam[C]], values: _Values, floor: float) -> list[Beam[C]]:
        free = defaultdict(list)
        for row, beam in enumerate(beams):
            if beam.is_free:
                free[beam.partition].append(row)
        quota = self.rows // max(len(free), 1) + 1
        chosen = (_chosen(beams, rows, values, floor, quota) for rows in free.values())
        children = chain(_moved(beams, values), *chosen)
        distinct = {(x.tokens, x.forced, x.partition): x for x in children if x.rank > floor}
        partitions = defaultdict(list)
        for beam in sorted(distinct.values(), key=lambda beam: -beam.rank):
            partitions[beam.partition].append(beam)
        # Each partition's best, then each one's second. If there are too many, the nearest go on.
        nearest_first = [partitions[key] for key in sorted(partitions, key=lambda key: key[:2])]
        return list(islice(filter(None, chain(*zip_longest(*nearest_first))), self.rows))


def _child(
    beam: Beam[C], row: int, token: int, caption: C, forced: Forced, values: _Values, closes: bool
) -> Beam[C]:
    gain, rank, log_q = (x.item(row, token) for x in values[:3])
    cost = ABRUPTNESS * max(LIKELY_ENDING - gain, 0) if closes else 0
    tokens = (*beam.tokens, token)
    return Beam(caption, tokens, forced, beam.score + gain, rank - cost, log_q - cost, row)


def _moved(beams: list[Beam[C]], values: _Values) -> Iterator[Beam[C]]:
    """The continuations that take the next token of a move."""
    for row, beam in enumerate(beams):
        moves = [(beam.forced, beam.caption)] if beam.forced else beam.caption.moves()
        for forced, caption in moves:
            if caption is None:
                continue
            choice, rest = forced[0], forced[1:]
            if len(choice) > _CHOICES_TRIED:
                likeliest = np.argsort(-values.rank[row, list(choice)])[:_CHOICES_TRIED]
                choice = tuple(choice[place] for place in likeliest)
            for token in choice:
                yield _child(
                    beam, row, token, caption, rest, values, caption.is_closed and not rest
                )


def _chosen(
    beams: list[Beam[C]], rows: list[int], values: _Values, floor: float, quota: int
) -> Iterator[Beam[C]]:
    """A partition's best continuations, until `quota` of them are no further from the goal."""
    ranks, distance, found = values.free[rows].ravel(), beams[rows[0]].partition[0], 0
    for tried, place in enumerate(_descending(ranks, 8 * quota)):
        if not ranks[place] > floor or found == quota or (found and tried >= 8 * quota):
            return
        index, token = divmod(place, values.free.shape[1])
        row = rows[index]
        beam = beams[row]
        caption = beam.caption.follow(token)
        if caption is not None:
            found += caption.partition[0] <= distance
            yield _child(beam, row, token, caption, (), values, caption.is_closed)


def _descending(values: np.ndarray, first: int) -> Iterator[int]:
    """The places of the largest. Mostly the `first` few are enough."""
    for start, stop in ((0, first), (first, _DEEPEST)):
        yield from torch.from_numpy(values).topk(min(stop, len(values))).indices[start:].tolist()


def _gumbels_with_maximum(locations: Tensor, maximum: Tensor) -> Tensor:
    """Gumbel noise on `locations` [rows, V], given that each row's largest is its `maximum`."""
    noisy = locations - torch.empty_like(locations).exponential_().clamp(min=1e-20).log()
    below = (-(noisy - noisy.amax(1, keepdim=True)).expm1()).log()
    return (-torch.logaddexp(-maximum, below - noisy)).nan_to_num(NEG_INF, neginf=NEG_INF)
