"""The rules of a search on subword tokens: the dials, the sentence limit and the constraints.

The dials are Skeleton Key's Eq. 7: a token earns each γ by the share of its uses in which it begins
a skeleton word or an attribute. Constraints are checked on the decoded text, so that they hold for
any tokenisation.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from raycap.config import DecodeConfig
from raycap.models.generation.config import GenerationConfig, SpecialTokens
from raycap.models.generation.constrained_search import Forced, PartialCaption
from raycap.models.generation.constraints import Constraints, dangles, holds, is_in_word, words_of
from raycap.models.generation.search import NEG_INF, repeats
from raycap.models.vlm.backbone import Template
from raycap.text.tokens import is_unspaced, sentence_ends

Tokens = tuple[int, ...]
Scored = tuple[list[int], float]  # A caption's tokens, without the end token, and its score.

# A search ends when no live caption would win even with the bonus of this many more words.
_WORDS_AHEAD = 2
# Completing a run of tokens for a second time costs this many bonuses.
_LOOP_LENGTH, _LOOP_COST = 3, 3.0
# Bonuses fade out between these shares of the token limit, so that captions end before it.
_FADE_FROM, _FADE_TO = 0.25, 0.6
_PART_OF_A_CHARACTER = "\ufffd"
_STOPS, _CHINESE_STOPS = (".", " ."), ("\u3002",)  # Flickr's captions have a space before theirs.


def token_roles(template: Template, words: Mapping[str, Sequence[float]]) -> Tensor:
    """[tokens, 2] Each token's shares, by the words' counts as skeleton words and as attributes."""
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
    """What one search adds to the model's log-probabilities, and which tokens it rules out."""

    template: Template
    roles: Tensor
    settings: DecodeConfig
    max_tokens: int

    @property
    def generation_config(self) -> GenerationConfig:
        largest = max(self.settings.skeleton_gamma, self.settings.attribute_gamma, 0)
        return GenerationConfig(
            SpecialTokens(self.template.ends[0]),
            gamma=0,
            max_length=self.max_tokens,
            min_length=1,
            no_repeat=self.settings.no_repeat,
            rules=self._apply,
            headroom=_WORDS_AHEAD * largest,
        )

    def total_bonus(self, tokens: Sequence[int]) -> float:
        """What the dials added to the score of that caption."""
        ids = torch.tensor([tokens], dtype=torch.long, device=self.roles.device)
        return float(sum(self._bonus(ids[:, :n])[0, token] for n, token in enumerate(tokens)))

    def _bonus(self, so_far: Tensor) -> Tensor:
        """[rows, tokens] for each token that may follow `so_far` [rows, length]."""
        gammas = self.settings.skeleton_gamma, self.settings.attribute_gamma
        spent = so_far.shape[1] / self.max_tokens
        fade = min(max((_FADE_TO - spent) / (_FADE_TO - _FADE_FROM), 0), 1)
        skeleton, attribute = (min(gamma, gamma * fade) for gamma in gammas)  # A cost never fades.
        by_token = skeleton * self.roles[:, 0] + attribute * self.roles[:, 1]
        # Saying a word again earns nothing, so no loop can raise a score.
        bonus = by_token.repeat(len(so_far), 1).scatter_(1, so_far, by_token[so_far].clamp(max=0))
        # A cost on one role favours the other, so a negative γ can start a loop too.
        strongest = max(map(abs, gammas))
        if strongest and so_far.shape[1] >= _LOOP_LENGTH:
            following, is_repeat = repeats(so_far, _LOOP_LENGTH)
            # Only where a word begins: within one, the alternative would be to misspell it.
            cost = is_repeat * self.roles[following].sum(-1) * _LOOP_COST * strongest
            bonus.scatter_add_(1, following, -cost)
        return bonus

    def _apply(self, log_p: Tensor, so_far: Tensor, groups: Tensor) -> None:
        """Join the end tokens, ban other special ones, add bonuses, and end the last sentence."""
        template, end = self.template, self.template.ends[0]
        known = min(len(self.roles), log_p.shape[1])  # Embeddings are often padded.
        so_far = so_far.where((so_far >= 0) & (so_far < known), end)
        ending = log_p[:, template.ends].logsumexp(1)
        log_p[:, template.never_written + template.ends] = NEG_INF
        log_p[:, known:] = NEG_INF
        log_p[:, end] = ending
        complete = self._complete(so_far, log_p.argmax(1, keepdim=True))
        log_p[:, :known] += self._bonus(so_far)[:, :known]
        log_p[complete] = NEG_INF
        log_p[complete, end] = 0

    def _complete(self, so_far: Tensor, likeliest: Tensor) -> list[int]:
        """The rows that have written all their sentences. The next token tells "3." from "3.5"."""
        wanted, decode = self.settings.sentences, self.template.decode
        if so_far.shape[1] < 2 * wanted:
            return []
        rows = []
        for row, ids in enumerate(torch.cat([so_far, likeliest], dim=1).tolist()):
            ends = sentence_ends(decode(ids))
            if len(ends) >= wanted and ends[wanted - 1] <= len(decode(ids[:-1])):
                rows.append(row)
        return rows


class TokenConstraints:
    """The constraints, with the tokens that spell the prefix and each required phrase."""

    def __init__(
        self, template: Template, constraints: Constraints, finish: Callable[[str], str]
    ) -> None:
        """`finish` turns a whole text into what the user will see."""
        self.template, self.constraints, self.finish = template, constraints, finish
        self.typed_prefix = constraints.settings.prefix or ""
        self.prefix = self._at_start(self.typed_prefix) if self.typed_prefix else ()
        self._prefix_length = len(template.decode(list(self.prefix)).strip())
        self.stops = {stop: self._inside(stop) for stop in _STOPS + _CHINESE_STOPS}
        self.opening: dict[str, Tokens] = {}  # Each phrase as a caption's first words.
        self.following: dict[str, Tokens] = {}  # Each phrase after another word.
        self._respelled = {}  # Some tokenizers decode "t-shirt" as "t - shirt".
        for phrase in constraints.required:
            spaced = phrase if is_unspaced(phrase[0]) else f" {phrase}"
            self.following[phrase] = self._inside(spaced)
            capital = phrase[0].upper() + phrase[1:] if phrase.islower() else phrase
            self.opening[phrase] = self._at_start(capital)
            if decoded := template.decode(list(self.following[phrase])).strip():
                self._respelled[decoded] = phrase

    @property
    def given_tokens(self) -> int:
        return len(self.prefix) + sum(map(len, self.following.values()))

    @property
    def given_sentences(self) -> int:
        """The sentences that end in the user's words, as in "Figure 3.", are not the model's."""
        return sum(len(sentence_ends(text)) for text in (self.typed_prefix, *self.following))

    def text(self, tokens: Tokens) -> str:
        rest = self.template.decode(list(tokens)).lstrip()[self._prefix_length :]
        for decoded, phrase in self._respelled.items():
            rest = rest.replace(decoded, phrase)
        return self.typed_prefix + rest

    def caption(self, tokens: Tokens) -> "PartialText | None":
        """None if those tokens already break a constraint."""
        constraints = self.constraints
        text = self.text(tokens).rstrip(_PART_OF_A_CHARACTER)
        shown = constraints.as_shown(text.rstrip())
        words = words_of(shown)
        # The last word may yet grow into another, as "man" does into "mango".
        is_growing = is_in_word(text[-1:])
        if constraints.banned_in(words[:-1] if is_growing else words):
            return None
        is_too_long = constraints.max_chars and len(shown) > constraints.max_chars
        if is_too_long or not constraints.keeps_prefix(shown):
            return None
        ends_in_banned_word = bool(is_growing and constraints.banned_in(words, len(words) - 1))
        unmet = tuple(x for x in self.following if not holds(shown, constraints.as_shown(x)))
        is_given = text.rstrip() == self.typed_prefix
        is_closed = not is_given and sentence_ends(text)[-1:] == [len(text.rstrip())]
        if is_closed and dangles(text):
            return None
        return PartialText(self, tokens, text, unmet, ends_in_banned_word, is_closed)

    def start(self) -> "PartialText":
        return PartialText(self, (), "", tuple(self.following), is_free=not self.prefix)

    def _at_start(self, text: str) -> Tokens:
        return tuple(self.template.encode(text)[:-1])

    def _inside(self, text: str) -> Tokens:
        """The tokens of `text` after a word: tokenizers treat the start of a text differently."""
        alone, both = self._at_start("a"), self._at_start(f"a{text}")
        return both[len(alone) :] if both[: len(alone)] == alone else self._at_start(text)


@dataclass(frozen=True)
class PartialText(PartialCaption):
    rules: TokenConstraints
    tokens: Tokens
    text: str
    unmet: tuple[str, ...]  # The required phrases that it lacks.
    ends_in_banned_word: bool = False
    is_closed: bool = False
    is_free: bool = True

    @cached_property
    def partition(self) -> tuple[int, Hashable]:
        """Neither a full stop nor a word that may be banned displaces the beams that go on."""
        flags = self.ends_in_banned_word, self.is_closed
        return 2 * len(self.unmet) + int(any(flags)), (self.unmet, *flags)

    def follow(self, token: int) -> "PartialText | None":
        return self.rules.caption((*self.tokens, token))

    def moves(self) -> Iterator[tuple[Forced, "PartialText | None"]]:
        """No required word is put after a full stop, where it would stand alone."""
        rules = self.rules
        options = []
        if not self.is_free:
            options = [rules.prefix]
        elif self.unmet and not self.is_closed:
            spellings = rules.following if self.tokens else rules.opening
            options = [spellings[phrase] for phrase in self.unmet]
        elif self.text and not self.is_closed:
            stops = _CHINESE_STOPS if is_unspaced(self.text[-1]) else _STOPS
            options = [rules.stops[stop] for stop in stops]
        for tokens in filter(None, options):
            yield tuple((token,) for token in tokens), rules.caption(self.tokens + tokens)

    def may_end(self) -> bool:
        rules = self.rules
        is_only_prefix = self.text.rstrip() == rules.constraints.settings.prefix
        is_label = is_only_prefix and not self.text[-1].isalnum()
        if self.unmet or self.ends_in_banned_word or is_label or dangles(self.text):
            return False
        return rules.constraints.allow(rules.finish(rules.text(self.tokens)))
