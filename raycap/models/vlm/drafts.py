"""The constraints on tokens. Checked on the decoded text, they hold for any tokenisation."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property

from raycap.models.generation.constrained_search import Draft, Forced
from raycap.models.generation.constraints import Constraints, dangles, holds, is_in_word, words_of
from raycap.models.vlm.template import Template
from raycap.text.sentences import sentence_ends
from raycap.text.tokens import is_unspaced

Tokens = tuple[int, ...]
_PART_OF_A_CHARACTER = "\ufffd"
_STOPS, _CHINESE_STOPS = (".", " ."), ("\u3002",)  # Flickr's captions have a space before theirs.


class TokenRules:
    def __init__(
        self, template: Template, constraints: Constraints, finish: Callable[[str], str]
    ) -> None:
        """`finish` makes of a whole text what the user will see."""
        self.template, self.constraints, self.finish = template, constraints, finish
        self._typed = constraints.settings.prefix or ""
        self.prefix = self._at_start(self._typed) if self._typed else ()
        self._decoded = len(template.decode(list(self.prefix)).strip())
        self.stops = {stop: self._inside(stop) for stop in _STOPS + _CHINESE_STOPS}
        self.phrases: dict[str, tuple[Tokens, Tokens]] = {}  # At the start, and inside.
        self._respelled = {}  # Some tokenizers decode "t-shirt" as "t - shirt".
        for phrase in constraints.required:
            inside = self._inside(phrase if is_unspaced(phrase[0]) else f" {phrase}")
            capital = phrase[0].upper() + phrase[1:] if phrase.islower() else phrase
            self.phrases[phrase] = self._at_start(capital), inside
            if decoded := template.decode(list(inside)).strip():
                self._respelled[decoded] = phrase

    @property
    def given_tokens(self) -> int:
        return len(self.prefix) + sum(len(inside) for _, inside in self.phrases.values())

    @property
    def given_sentences(self) -> int:
        """Those that end in the user's words, as in "Figure 3.", do not count as the model's."""
        return sum(len(sentence_ends(text)) for text in (self._typed, *self.phrases))

    def text(self, tokens: Tokens) -> str:
        own = self.template.decode(list(tokens)).lstrip()[self._decoded :]
        for decoded, phrase in self._respelled.items():
            own = own.replace(decoded, phrase)
        return self._typed + own

    def draft(self, tokens: Tokens) -> "TokenDraft | None":
        constraints, text = self.constraints, self.text(tokens).rstrip(_PART_OF_A_CHARACTER)
        shown = constraints.as_shown(text.rstrip())
        words, is_unfinished = words_of(shown), is_in_word(text[-1:])
        if constraints.banned_in(words[: len(words) - is_unfinished]):
            return None
        if len(shown) > (constraints.max_chars or len(shown)) or not constraints.keeps_prefix(
            shown
        ):
            return None
        # A banned word may yet grow into another, as "man" does into "mango".
        is_risky = bool(is_unfinished and constraints.banned_in(words, len(words) - 1))
        unmet = tuple(x for x in self.phrases if not holds(shown, constraints.as_shown(x)))
        is_given = text.rstrip() == self._typed
        is_closed = not is_given and sentence_ends(text)[-1:] == [len(text.rstrip())]
        if is_closed and dangles(text):
            return None
        return TokenDraft(self, tokens, text, unmet, is_risky, is_closed)

    def start(self) -> "TokenDraft":
        return TokenDraft(self, (), "", tuple(self.phrases), is_free=not self.prefix)

    def _at_start(self, text: str) -> Tokens:
        return tuple(self.template.encode(text)[:-1])

    def _inside(self, text: str) -> Tokens:
        """After a word, as tokenizers treat the start of a text in their own ways."""
        alone, both = self._at_start("a"), self._at_start(f"a{text}")
        return both[len(alone) :] if both[: len(alone)] == alone else self._at_start(text)


@dataclass(frozen=True)
class TokenDraft(Draft):
    rules: TokenRules
    tokens: Tokens
    text: str
    unmet: tuple[str, ...]
    is_risky: bool = False
    is_closed: bool = False
    is_free: bool = True

    @cached_property
    def bank(self) -> tuple[int, Hashable]:
        """Neither a full stop nor a word that may be banned displaces the beams that go on."""
        aside = self.is_risky or self.is_closed
        return 2 * len(self.unmet) + aside, (self.unmet, self.is_risky, self.is_closed)

    def follow(self, token: int) -> "TokenDraft | None":
        return self.rules.draft((*self.tokens, token))

    def moves(self) -> Iterator[tuple[Forced, "TokenDraft | None"]]:
        """No required word is put after a full stop, where it would stand alone."""
        rules, options = self.rules, []
        if not self.is_free:
            options = [rules.prefix]
        elif not self.is_closed:
            options = [rules.phrases[phrase][bool(self.tokens)] for phrase in self.unmet]
            if self.text and not self.unmet:
                stops = _CHINESE_STOPS if is_unspaced(self.text[-1]) else _STOPS
                options = [rules.stops[stop] for stop in stops]
        for tokens in filter(None, options):
            yield tuple((token,) for token in tokens), rules.draft(self.tokens + tokens)

    def may_end(self) -> bool:
        rules = self.rules
        is_label = (
            self.text.rstrip() == rules.constraints.settings.prefix and not self.text[-1].isalnum()
        )
        if self.unmet or self.is_risky or is_label or dangles(self.text):
            return False
        return rules.constraints.allow(rules.finish(rules.text(self.tokens)))
