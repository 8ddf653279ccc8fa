"""Beam search under constraints, for any sequence model.

A hypothesis that has paid for an unlikely required word would lose to those that have not. So
hypotheses compete only within their bank, which says what they have met, and the banks share the
rows (grid beam search, with dynamic beam allocation). None is ever cut or made to end: one that
breaks a rule dies, and an ending competes by its own probability.

The rules are Python on each candidate, so this is far slower than `beam_search`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice, zip_longest
from typing import Generic, NamedTuple, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from raycap.models.generation import search
from raycap.models.generation.config import GenerationConfig
from raycap.models.generation.sampling import NucleusSampler
from raycap.models.generation.search import NEG_INF, SequenceModel, State

Choice = tuple[int, ...]  # Any one of these tokens.
Forced = tuple[Choice, ...]  # One after the other.

# Label smoothing gives an ending some probability anywhere, and the shortest fragment would win.
# So below this probability, an ending's log-probability counts three times in the ranking.
LIKELY_ENDING, ABRUPTNESS = math.log(0.2), 2.0
_CHOICES_TRIED = 3
_DEEPEST = 2000  # Candidates that a bank looks through for one that is allowed.


class Draft(ABC):
    """A caption so far, which knows its family's rules. It never changes."""

    is_free = True  # Whether the model may choose the next token. If not, no mask stops a move.
    is_closed = False  # Whether its last token ended a sentence or a phrase.

    @property
    @abstractmethod
    def bank(self) -> tuple[int, Hashable]:
        """How far it is from meeting the constraints, and what else sets it apart."""

    @abstractmethod
    def follow(self, token: int) -> Self | None:
        """With a token that the model chose. None if that breaks a rule."""

    @abstractmethod
    def moves(self) -> Iterable[tuple[Forced, Self | None]]:
        """The continuations to try however unlikely they are, each with its result."""

    @abstractmethod
    def may_end(self) -> bool: ...


D = TypeVar("D", bound=Draft)


@dataclass(frozen=True)
class Beam(Generic[D]):
    draft: D  # As it will be after `forced`.
    tokens: tuple[int, ...] = ()
    forced: Forced = ()  # The rest of a move.
    score: float = 0.0  # As in `beam_search`.
    rank: float = 0.0  # What it competes by.
    log_q: float = 0.0  # Under the sampler.
    parent: int = 0  # Its row in the step before.

    @property
    def is_free(self) -> bool:
        return not self.forced and self.draft.is_free

    @property
    def bank(self) -> tuple[int, int, Hashable]:
        distance, kind = self.draft.bank
        return distance, len(self.forced), kind


class _Values(NamedTuple):
    """[rows, V] for each next token."""

    gain: np.ndarray  # What it adds to the score.
    rank: np.ndarray
    log_q: np.ndarray
    free: np.ndarray  # The rank, if the model may choose it.


class ConstrainedSearch(Generic[D]):
    """One search for each draft. It is fed logits, so that transformers' loop can drive it too.

    With a sampler it is stochastic beam search (Kool et al. 2019): given enough rows, the best
    result is a sample from the captions that meet the constraints.
    """

    def __init__(
        self,
        drafts: Sequence[D],
        config: GenerationConfig,
        rows: int,
        keep: int = 1,
        sampler: NucleusSampler | None = None,
    ) -> None:
        self.config, self.rows, self.keep, self.sampler = config, rows, keep, sampler
        self.live = {group: [Beam(draft)] for group, draft in enumerate(drafts)}
        self.ended: list[list[Beam[D]]] = [[] for _ in drafts]  # Best first.

    @torch.no_grad()
    def run(self, model: SequenceModel[State], state: State, last: Tensor) -> list[list[Beam[D]]]:
        """As for `beam_search`. A draft that cannot be finished gets an empty list."""
        while True:
            logits, state = model.step(state, last)
            places = {group: place for place, group in enumerate(self.live)}
            self.advance(logits)
            if not (grid := self._grid()):
                return self.ended
            groups = last.new_tensor([places[group] for group in self.live])
            parents = last.new_tensor([[beam.parent for beam in beams] for beams in grid])
            last = last.new_tensor([beam.tokens[-1] for beams in grid for beam in beams])
            state = model.reorder(state, groups, parents)

    def advance(self, logits: Tensor) -> None:
        """`logits` has a row for each live beam, with each group padded to the widest."""
        grid = self._grid()
        values, width = self._values(logits, list(chain(*grid))), len(grid[0])
        for place, (group, beams) in enumerate(list(self.live.items())):
            own = _Values(*(x[place * width :][: len(beams)] for x in values))
            self._end(beams, own, self.ended[group])
            if longer := self._extend(beams, own, self._floor(beams, self.ended[group])):
                self.live[group] = longer
            else:
                del self.live[group]

    def _grid(self) -> list[list[Beam[D]]]:
        width = max(map(len, self.live.values()), default=0)
        return [beams + beams[:1] * (width - len(beams)) for beams in self.live.values()]

    def _values(self, logits: Tensor, beams: list[Beam[D]]) -> _Values:
        config, log_p = self.config, logits.float().log_softmax(-1)
        so_far = torch.tensor([x.tokens for x in beams], dtype=torch.long, device=log_p.device)
        gain = log_p + config.gamma
        gain[:, config.tokens.end] = log_p[:, config.tokens.end]
        forced = [row for row, beam in enumerate(beams) if not beam.is_free]
        unmasked = gain[forced]
        if config.adjust:
            config.adjust(gain, so_far)
        gain[forced] = gain[forced].where(gain[forced] > NEG_INF, unmasked)
        allowed = gain.clone()
        search.suppress_tokens(allowed, so_far, config)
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

    def _end(self, beams: list[Beam[D]], values: _Values, ended: list[Beam[D]]) -> None:
        for row, beam in enumerate(beams):
            if beam.forced or len(beam.tokens) < self.config.min_length:
                continue
            closes = not beam.draft.is_closed
            done = _child(beam, row, self.config.tokens.end, beam.draft, (), values, closes)
            if done.rank > self._to_beat(ended) and beam.draft.may_end():
                ended.append(replace(done, tokens=beam.tokens))
                ended.sort(key=lambda one: -one.rank)
                del ended[self.keep :]

    def _to_beat(self, ended: list[Beam[D]]) -> float:
        return ended[-1].rank if len(ended) == self.keep else NEG_INF

    def _floor(self, beams: list[Beam[D]], ended: list[Beam[D]]) -> float:
        """The rank that a longer beam needs, to overtake one that is kept."""
        config = self.config
        if (left := config.max_length - len(beams[0].tokens) - 1) < 0:
            return math.inf
        reach = 0 if self.sampler else max(config.gamma, 0) * left + config.headroom
        return self._to_beat(ended) - reach

    def _extend(self, beams: list[Beam[D]], values: _Values, floor: float) -> list[Beam[D]]:
        free = _by_bank((beam.bank, row) for row, beam in enumerate(beams) if beam.is_free)
        quota = self.rows // max(len(free), 1) + 1
        chosen = (_chosen(beams, rows, values, floor, quota) for rows in free.values())
        children = chain(_moved(beams, values), *chosen)
        distinct = {(x.tokens, x.forced, x.bank): x for x in children if x.rank > floor}
        best_first = sorted(distinct.values(), key=lambda beam: -beam.rank)
        banks = _by_bank((beam.bank, beam) for beam in best_first)
        # Each bank's best, then each one's second. If there are too many, the nearest go on.
        turns = zip_longest(*(banks[key] for key in sorted(banks, key=lambda key: key[:2])))
        return list(islice(filter(None, chain(*turns)), self.rows))


_Item = TypeVar("_Item")
_Key = TypeVar("_Key")


def _by_bank(pairs: Iterable[tuple[_Key, _Item]]) -> dict[_Key, list[_Item]]:
    banks: dict[_Key, list[_Item]] = {}
    for key, item in pairs:
        banks.setdefault(key, []).append(item)
    return banks


def _child(
    beam: Beam[D], row: int, token: int, draft: D, forced: Forced, values: _Values, closes: bool
) -> Beam[D]:
    gain, rank, log_q = (x.item(row, token) for x in values[:3])
    cost = ABRUPTNESS * max(LIKELY_ENDING - gain, 0) if closes else 0
    tokens = (*beam.tokens, token)
    return Beam(draft, tokens, forced, beam.score + gain, rank - cost, log_q - cost, row)


def _moved(beams: list[Beam[D]], values: _Values) -> Iterator[Beam[D]]:
    for row, beam in enumerate(beams):
        for forced, draft in [(beam.forced, beam.draft)] if beam.forced else beam.draft.moves():
            if draft is None:
                continue
            choice, rest = forced[0], forced[1:]
            if len(choice) > _CHOICES_TRIED:
                likeliest = np.argsort(-values.rank[row, list(choice)])[:_CHOICES_TRIED]
                choice = tuple(choice[place] for place in likeliest)
            for token in choice:
                yield _child(beam, row, token, draft, rest, values, draft.is_closed and not rest)


def _chosen(
    beams: list[Beam[D]], rows: list[int], values: _Values, floor: float, quota: int
) -> Iterator[Beam[D]]:
    """One bank's best continuations, until `quota` of them are no further from the goal."""
    ranks, distance, found = values.free[rows].ravel(), beams[rows[0]].bank[0], 0
    for tried, place in enumerate(_descending(ranks, 8 * quota)):
        if not ranks[place] > floor or found == quota or (found and tried >= 8 * quota):
            return
        index, token = divmod(place, values.free.shape[1])
        beam = beams[row := rows[index]]
        if (draft := beam.draft.follow(token)) is not None:
            found += draft.bank[0] <= distance
            yield _child(beam, row, token, draft, (), values, draft.is_closed)


def _descending(values: np.ndarray, first: int) -> Iterator[int]:
    """The places of the largest. Mostly the `first` few are enough."""
    for start, stop in ((0, first), (first, _DEEPEST)):
        yield from torch.from_numpy(values).topk(min(stop, len(values))).indices[start:].tolist()


def _gumbels_with_maximum(locations: Tensor, maximum: Tensor) -> Tensor:
    """Gumbel noise on `locations` [rows, V], given that each row's largest is its `maximum`."""
    noisy = locations - torch.empty_like(locations).exponential_().clamp(min=1e-20).log()
    below = (-(noisy - noisy.amax(1, keepdim=True)).expm1()).log()
    return (-torch.logaddexp(-maximum, below - noisy)).nan_to_num(NEG_INF, neginf=NEG_INF)
