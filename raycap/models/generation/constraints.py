"""What `max_chars`, `ban`, `require` and `prefix` ask of a caption's text, in any family.

The ordinary search runs first, and `enforce` searches again only where a caption breaks them.
"""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache

from raycap.config import DecodeConfig
from raycap.errors import ConstraintsNotMet, RaycapError
from raycap.models.outputs import Hypothesis, as_asked, best_first
from raycap.text.lexicon import plural
from raycap.text.tokens import comparable, is_unspaced, normalise
from raycap.text.word_counts import FUNCTION_WORDS

Words = tuple[str, ...]
Ranked = tuple[Hypothesis, float]  # A caption, and its rank in a constrained search.

_NEVER_LAST = FUNCTION_WORDS | {"as", "that", "which", "who"}
_MOST_ROWS = 100  # As many as the widest beam, so memory is bounded as it is without constraints.
_LISTED = 5  # Banned words in a message.
# English plurals that `plural` lacks. A form that is no word bans nothing.
_NO_PLURAL = FUNCTION_WORDS | {"it", "hi", "do", "go", "new"}
_OTHER_PLURALS = {"man$": "men", "person$": "people", "o$": "oes", "(?<=[ailr])fe?$": "ves"}


@lru_cache(maxsize=1 << 14)
def words_of(text: str) -> Words:
    """Runs of letters and digits, as for `grep -iw`: "man's" holds "man", and "mango" does not."""
    return tuple("".join(map(_separated, _folded(text))).split())


def is_in_word(char: str) -> bool:
    """Whether a letter beside it would belong to the same word."""
    return bool(char) and _separated(char) == char != " "


def dangles(text: str) -> bool:
    """Whether it stops where no sentence does, as in "A dog in a"."""
    words = normalise(text)
    return not words or words[-1] in _NEVER_LAST or text.rstrip(" .").endswith((",", ";", ":", "-"))


def holds(text: str, phrase: str) -> bool:
    """Whether the text has the phrase, in any case, but with the phrase's own punctuation."""
    whole_words = f" {' '.join(words_of(phrase))} " in f" {' '.join(words_of(text))} "
    return whole_words and _folded(phrase) in _folded(text)


class Constraints:
    """Raises if they cannot all hold. With `plain`, they apply to the normalised words."""

    def __init__(self, settings: DecodeConfig) -> None:
        self.settings, self.max_chars = settings, settings.max_chars
        self.prefix = self.as_shown(settings.prefix or "")
        # Normalising splits "isn't" elsewhere, and a model may write either.
        typed = {words_of(y): x for x in settings.ban for y in (x, _plain(x))}
        self._banned = {form: x for words, x in typed.items() for form in _plurals(words)} | typed
        self._sizes = sorted(set(map(len, self._banned)) - {0})
        self.required: list[str] = []  # As typed, without those that come with another.
        for phrase in sorted(settings.require, key=len, reverse=True):
            others = [self.prefix, *map(self.as_shown, self.required)]
            if not any(holds(other, self.as_shown(phrase)) for other in others):
                self.required.append(phrase)
        self._check()

    def as_shown(self, text: str) -> str:
        return _plain(text) if self.settings.plain else text

    def banned_in(self, words: Sequence[str], start: int = 0) -> str | None:
        """A banned phrase whose last word is one of `words[start:]`."""
        for stop in range(max(start, 0) + 1, len(words) + 1):
            for size in self._sizes:
                phrase = tuple(words[max(stop - size, 0) : stop])
                if phrase in self._banned:
                    return self._banned[phrase]
        return None

    def allow(self, text: str) -> bool:
        """Whether a finished caption meets them all."""
        return (
            len(text) <= (self.max_chars or len(text))
            and self.keeps_prefix(text)
            and not self.banned_in(words_of(text))
            and all(holds(text, self.as_shown(phrase)) for phrase in self.required)
        )

    def keeps_prefix(self, text: str) -> bool:
        """As whole words: "A man" does not start "A mango"."""
        last, following = self.prefix[-1:], text[len(self.prefix) :][:1]
        return text.startswith(self.prefix) and not (is_in_word(last) and is_in_word(following))

    def rows(self, beam: int) -> int:
        """A search's width. Most beams run into a limit, and each required phrase has its own."""
        return min(max(beam, 3) * 2 * (1 + bool(self.max_chars) + len(self.required)), _MOST_ROWS)

    def not_met(self) -> ConstraintsNotMet:
        settings = self.settings
        banned = _quoted(settings.ban[:_LISTED]) + (", …" if len(settings.ban) > _LISTED else "")
        clauses = {
            "max_chars": f"has at most {settings.max_chars} characters",
            "ban": f"avoids {banned}",
            "require": f"holds {_quoted(settings.require)}",
            "prefix": f"starts with '{settings.prefix}'",
        }
        asked = " and ".join(clauses[name] for name in settings.constraints)
        fix = "Allow more characters, or ask less" if self.max_chars else "Ask less"
        return ConstraintsNotMet(f"The model found no caption that {asked}. {fix}.")

    def _check(self) -> None:
        if banned := self.banned_in(words_of(self.prefix)):
            raise RaycapError(f"prefix: '{self.prefix}' holds '{banned}', which is banned.")
        for phrase in self.settings.require:
            if banned := self.banned_in(words_of(self.as_shown(phrase))):
                inside = "" if banned == phrase else f" holds '{banned}', which"
                raise RaycapError(f"require: '{phrase}'{inside} is also banned.")
        if not self.max_chars:
            return
        limit = f"max_chars: {self.max_chars}"
        if len(self.prefix) > self.max_chars:
            raise RaycapError(f"{limit} is less than the start's {len(self.prefix)} characters.")
        given = [text for text in (self.prefix, *map(self.as_shown, self.required)) if text]
        spaces = sum(not is_unspaced(text[0]) for text in given[1:])
        least = sum(map(len, given)) + spaces
        if least > self.max_chars:
            what = "the start and the required words" if self.prefix else "the required words"
            raise RaycapError(f"{limit} leaves no room for {what}, which take {least} characters.")


def shown(caption: Hypothesis, settings: DecodeConfig) -> str:
    """The text that the user will see."""
    return as_asked([caption], settings)[0].text


def enforce(
    constraints: Constraints,
    unconstrained: list[list[Hypothesis]],
    search: Callable[[int, int], Iterable[Ranked]],
    count: int,
) -> list[list[Hypothesis]]:
    """Replace the captions that break a constraint by those of `search(image, count)`."""
    settings = constraints.settings

    def allowed(caption: Hypothesis) -> bool:
        return constraints.allow(shown(caption, settings))

    def searched(image: int, count: int) -> list[Hypothesis]:
        ranked = sorted(search(image, count), key=lambda pair: -pair[1])
        found = [caption for caption, _ in ranked if allowed(caption)]
        # One that ranks below the best but scores above it ends abruptly.
        return [caption for caption in found if caption.score <= found[0].score]

    results = []
    for image, captions in enumerate(unconstrained):
        kept = list(filter(allowed, captions))
        if settings.top_p:
            for _ in range(len(captions) - len(kept)):
                kept += searched(image, 1)[:1]
            kept = (kept * count)[:count]  # A search may fail where another did not.
        elif len(kept) < len(captions):
            distinct: dict[str, Hypothesis] = {}
            for caption in [*kept, *searched(image, count)]:
                distinct.setdefault(shown(caption, settings), caption)
            kept = best_first(list(distinct.values())[:count])
        if not kept:
            raise constraints.not_met()
        results.append(kept)
    return results


@lru_cache(maxsize=1 << 12)
def _plurals(phrase: Words) -> list[Words]:
    """The phrase with each plural that its last word may have. "As" is no plural of "a"."""
    if not phrase or len(word := phrase[-1]) < 2 or word in _NO_PLURAL:
        return []
    others = (re.sub(ending, instead, word) for ending, instead in _OTHER_PLURALS.items())
    return [(*phrase[:-1], form) for form in {plural(word), f"{word}s", *others}]


def _quoted(phrases: Iterable[str]) -> str:
    return ", ".join(f"'{phrase}'" for phrase in phrases)


def _plain(text: str) -> str:
    return " ".join(normalise(text))


def _folded(text: str) -> str:
    if text.isascii():
        return text.lower()
    return unicodedata.normalize("NFKC", comparable(text)).casefold()


@lru_cache(maxsize=1 << 14)
def _separated(char: str) -> str:
    """By category, because \\w leaves out the vowel signs of many scripts."""
    if is_unspaced(char):
        return f" {char} "
    return char if unicodedata.category(char)[0] in "LMN" else " "
