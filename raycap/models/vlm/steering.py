"""The dials on tokens (Skeleton Key's Eq. 7), and the other rules of one search.

A token earns each γ by the share of its uses in which it begins a skeleton word or an attribute.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from raycap.config import DecodeConfig
from raycap.models.generation.config import GenerationConfig, SpecialTokens
from raycap.models.generation.search import NEG_INF, repeats
from raycap.models.vlm.template import Template
from raycap.text.sentences import sentence_ends

Scored = tuple[list[int], float]  # A caption's tokens, without the end token, and its score.

# A search ends when no live caption would win even with the bonus of this many more words.
_WORDS_AHEAD = 2
# Completing a run of tokens for a second time costs this many bonuses.
_LOOP_LENGTH, _LOOP_COST = 3, 3.0
# Bonuses fade out between these shares of the token limit, so that captions end before it.
_FADE_FROM, _FADE_TO = 0.25, 0.6


def token_roles(template: Template, words: Mapping[str, Sequence[float]]) -> Tensor:
    """[tokens, 2] From each word's counts as a skeleton word and as an attribute."""
    spellings = [(text, counts) for word, counts in words.items() for text in _spellings(word)]
    totals = torch.zeros(len(template.tokenizer), 2)
    if spellings:
        texts, counts = zip(*spellings, strict=True)
        encoded = template.tokenizer(list(texts), add_special_tokens=False)["input_ids"]
        firsts = [ids[0] if ids else template.ends[0] for ids in encoded]
        totals.index_add_(0, torch.tensor(firsts), torch.tensor(counts, dtype=torch.float))
    totals[template.ends] = 0
    return totals / totals.sum(1, keepdim=True).clamp(min=1e-9)


def _spellings(word: str) -> list[str]:
    """A word without a space or a capital would be the rest of another, except in Chinese."""
    capital = word[:1].upper() + word[1:]
    return list(dict.fromkeys([f" {word}", f" {capital}", capital]))


@dataclass(frozen=True)
class Steering:
    template: Template
    roles: Tensor
    settings: DecodeConfig
    max_tokens: int

    @property
    def headroom(self) -> float:
        return _WORDS_AHEAD * max(self.settings.skeleton_gamma, self.settings.attribute_gamma, 0)

    @property
    def generation_config(self) -> GenerationConfig:
        return GenerationConfig(
            SpecialTokens(self.template.ends[0]),
            gamma=0,
            max_length=self.max_tokens,
            min_length=1,
            no_repeat=self.settings.no_repeat,
            adjust=self,
            headroom=self.headroom,
        )

    def __call__(self, log_p: Tensor, tokens: Tensor) -> None:
        """Change `log_p` [rows, V] of what follows `tokens` [rows, length], in place."""
        template, (end, *_) = self.template, self.template.ends
        tokens = tokens.where(tokens >= 0, end)
        ending = log_p[:, template.ends].logsumexp(1)
        log_p[:, template.never_written + template.ends] = NEG_INF
        log_p[:, len(self.roles) :] = NEG_INF  # Embeddings are often padded to a round number.
        log_p[:, end] = ending
        complete = self._complete(tokens, log_p.argmax(1, keepdim=True))
        self._add_bonuses(log_p[:, : len(self.roles)], tokens)
        log_p[complete] = NEG_INF
        log_p[complete, end] = 0

    def bonus(self, tokens: list[int]) -> float:
        """What the dials added to the score of that caption."""
        ids = torch.tensor([tokens], dtype=torch.long, device=self.roles.device)
        added = self.roles.new_zeros(len(tokens), len(self.roles))
        for length, row in enumerate(added):
            self._add_bonuses(row[None], ids[:, :length])
        return float(added.gather(1, ids.T).sum())

    def _add_bonuses(self, log_p: Tensor, tokens: Tensor) -> None:
        roles, settings = self.roles[: log_p.shape[1]], self.settings
        spent = tokens.shape[1] / self.max_tokens
        fade = min(max((_FADE_TO - spent) / (_FADE_TO - _FADE_FROM), 0), 1)
        gammas = [min(x, x * fade) for x in (settings.skeleton_gamma, settings.attribute_gamma)]
        bonus = roles[:, 0] * gammas[0] + roles[:, 1] * gammas[1]
        # Saying a word again earns nothing, so no loop can raise a score.
        again = log_p.gather(1, tokens) + bonus[tokens].clamp(max=0)
        log_p.add_(bonus).scatter_(1, tokens, again)
        # A cost on one role favours the other, so a negative γ can start a loop too.
        push = max(abs(settings.skeleton_gamma), abs(settings.attribute_gamma))
        if push and tokens.shape[1] >= _LOOP_LENGTH:
            following, is_repeat = repeats(tokens, _LOOP_LENGTH)
            # Only where a word begins: within one, the alternative would be to misspell it.
            cost = is_repeat * roles[following].sum(-1) * _LOOP_COST * push
            log_p.scatter_add_(1, following, -cost)

    def _complete(self, tokens: Tensor, likeliest: Tensor) -> list[int]:
        """The rows that have written all their sentences. The next token tells "3." from "3.5"."""
        wanted, decode, rows = self.settings.sentences, self.template.decode, []
        if tokens.shape[1] < 2 * wanted:
            return []
        for row, ids in enumerate(torch.cat([tokens, likeliest], dim=1).tolist()):
            ends = sentence_ends(decode(ids))
            if len(ends) >= wanted and ends[wanted - 1] <= len(decode(ids[:-1])):
                rows.append(row)
        return rows
