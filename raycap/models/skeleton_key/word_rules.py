"""The rules that a search keeps, beyond the paper's: rare words, limits in words, and repeats.

A search sees only tokens, so each rule changes the log-probabilities of the next token in place.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from raycap.config import DecodeConfig
from raycap.models.generation.config import PAD, GenerationConfig, SpecialTokens
from raycap.models.generation.search import NEG_INF, repeats
from raycap.models.skeleton_key.vocabulary import END, START, UNKNOWN, Vocabulary, is_in
from raycap.text.decompose import Decomposition
from raycap.text.word_counts import FUNCTION_WORDS

Attributes = tuple[list[list[str]], float]  # Those of some skeleton words, and their score.

_REPEAT_COST = 30.0  # Finite, as a skeleton may leave no way around a repeat.
_WORDS_OF_HEADROOM = 8
_OTHER_PHRASES = 8  # Tried for each word of a caption that repeats itself.


def with_word_rules(
    config: GenerationConfig,
    vocabulary: Vocabulary,
    settings: DecodeConfig,
    device: torch.device,
    skeletons: Sequence[list[str]] | None = None,
) -> GenerationConfig:
    """`config.max_length` is in words. With `skeletons`, the search is for all their attributes."""
    penalty = settings.repeat_penalty
    repeat_cost = penalty + max(config.gamma, 0) if penalty else 0  # A repeat also loses its γ.
    rules = _WordRules(vocabulary, config.max_length, repeat_cost, device)
    config = replace(
        config,
        max_length=config.max_length * (2 if vocabulary.rare else 1),
        no_repeat=settings.no_repeat,
        rules=rules if vocabulary.rare or penalty else None,
    )
    return _through_sentences(config, rules, skeletons) if skeletons else config


class _WordRules:
    """A repeated word costs, the limit counts words, and a rare word's two tokens stay together."""

    def __init__(
        self, vocabulary: Vocabulary, max_words: int, repeat_cost: float, device: torch.device
    ) -> None:
        self.vocabulary, self.max_words, self.device = vocabulary, max_words, device
        self._repeat_costs = None  # [V]
        if repeat_cost:
            costs = [0 if word in FUNCTION_WORDS else repeat_cost for word in vocabulary.words]
            self._repeat_costs = torch.zeros(len(vocabulary), device=device)
            self._repeat_costs[UNKNOWN + 1 : vocabulary.rows.start] = torch.tensor(costs)

    def __call__(self, log_p: Tensor, so_far: Tensor, groups: Tensor) -> None:
        """so_far [rows, length] may be padded on the left or the right."""
        rows, columns = self.vocabulary.rows, self.vocabulary.columns
        if self._repeat_costs is not None:
            seen = so_far.clamp(min=0)
            log_p.scatter_(1, seen, log_p.gather(1, seen) - self._repeat_costs[seen])
        if so_far.shape[1] >= self.max_words:
            is_full = self.vocabulary.ends_word(so_far).sum(1, keepdim=True) >= self.max_words
            _forbid(log_p[:, UNKNOWN + 1 :], is_full)
        if rows:
            in_word = is_in(so_far[:, -1:], rows).any(1, keepdim=True)
            _forbid(log_p[:, : columns.start], in_word)
            _forbid(log_p[:, columns.start :], ~in_word)


def _forbid(log_p: Tensor, rows: Tensor) -> None:
    """A CPU adds whole vectors, and would apply a mask one number at a time."""
    log_p.add_(torch.where(rows, NEG_INF, 0.0))


def _through_sentences(
    config: GenerationConfig, rules: _WordRules, skeletons: Sequence[list[str]]
) -> GenerationConfig:
    """From the search for one word's attributes, make the search for those of whole skeletons.

    END then closes a word's attributes, so START, which is never written, closes the sentence.
    `no_repeat` applies to the merged caption.
    """
    vocabulary = rules.vocabulary
    # A skeleton word that is also an attribute has that id, and any other gets a new one.
    ids = {word: index for index, word in enumerate(vocabulary.words, UNKNOWN + 1)}
    numbered = [
        torch.tensor([*(ids.setdefault(x, len(vocabulary) + len(ids)) for x in words), PAD])
        for words in skeletons
    ]
    all_heads = pad_sequence(numbered, batch_first=True, padding_value=PAD).to(rules.device)

    def sentence_rules(log_p: Tensor, so_far: Tensor, groups: Tensor) -> None:
        heads, is_end = all_heads[groups], so_far == END
        last_head = heads.shape[1] - 1
        is_of_earlier_word = is_end.flip(1).cumsum(1).flip(1) > 0
        rules(log_p, so_far.masked_fill(is_of_earlier_word, PAD), groups)
        head = heads.gather(1, is_end.sum(1, keepdim=True).clamp(max=last_head))  # [rows, 1]
        if 0 < config.no_repeat <= so_far.shape[1]:
            # In the merged caption, each END stands for its skeleton word.
            closed = heads.gather(1, (is_end.cumsum(1) - 1).clamp(0, last_head))
            last, is_repeat = repeats(torch.where(is_end, closed, so_far), config.no_repeat)
            is_attribute = is_in(last, range(UNKNOWN + 1, len(vocabulary)))
            costs = -_REPEAT_COST * (is_repeat & is_attribute)
            log_p.scatter_add_(1, last.where(is_attribute, 0), costs)
            log_p[:, END] -= _REPEAT_COST * (is_repeat & (last == head)).any(1)
        # Only constraints write UNKNOWN, in the place of a word whose γ they add afterwards.
        log_p[:, UNKNOWN] -= config.gamma
        is_done = head == PAD
        log_p.masked_fill_(is_done, NEG_INF)
        log_p[:, START] = torch.where(is_done[:, 0], 0, NEG_INF)

    return replace(
        config,
        tokens=SpecialTokens(end=START, suppressed=(UNKNOWN,)),
        gamma=0,  # END is now an ordinary token, so only `bonus` knows which ones earn γ.
        max_length=max(map(len, skeletons)) * (2 * rules.max_words + 1),
        no_repeat=0,
        rules=sentence_rules,
        headroom=max(config.gamma, 0) * _WORDS_OF_HEADROOM,
    )


def with_fewer_repeats(
    skeletons: list[list[str]],
    chosen: list[list[Attributes]],
    size: int,
    search: Callable[[np.ndarray, int], Iterator[list[Attributes]]],
) -> list[list[Attributes]]:
    """`no_repeat` for words that are described apart, and so cannot see a repeat that spans them.

    Where a caption repeats itself, each word in order takes the first of its choices that repeats
    least. `search(rows, count)` gives the choices for each word of those skeletons.
    """

    def count_repeats(row: int, attributes: list[Attributes]) -> int:
        phrases = [phrase for (phrase,), _ in attributes]
        words = Decomposition(skeletons[row][: len(phrases)], phrases).words()
        runs = [tuple(words[start : start + size]) for start in range(len(words) - size + 1)]
        return len(runs) - len(set(runs))

    repeating = np.flatnonzero([count_repeats(row, x) for row, x in enumerate(chosen)])
    others, results = search(repeating, _OTHER_PHRASES), list(chosen)
    for row in repeating.tolist():
        results[row] = []
        for best in chosen[row]:
            options = [[*results[row], option] for option in (best, *next(others))]
            results[row] = min(options, key=partial(count_repeats, row))
    return results
