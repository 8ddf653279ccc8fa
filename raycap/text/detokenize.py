"""Removing the spaces that a tokenizer left in captions, as in "a man 's dog , running ."

Such a space is no style, so a model should not learn it. Some spaces are a style in one language
and a trace in another: French has one before ! ? : and ;, and Dutch writes "loopt 's avonds". So
the rules follow the language of the whole dataset, which one short caption would not show.
Spaces whose removal would make other words stay, as in "t - shirt" and "l' homme".
"""

import re
from dataclasses import dataclass, replace
from typing import Self

from raycap.text.decompose import ParsedCaption
from raycap.text.word_counts import Counts, is_english, is_french

# A mark belongs to the word before it only if no word follows at once, as one does in ".5".
_ENDS = r"""(?=[\s"'\u201d)\]]|$)"""
_STOPS = re.compile(rf"(?<=\S) +(?=[.,]{_ENDS})")
_HIGH_MARKS = re.compile(r"(?<=\S) +(?=(?:[!?]+|;|:(?! \d))(?:[\s\"]|$))")
_INSIDE_BRACKETS = re.compile(r"([(\[]) ([^()\[\]]+) ([)\]])")
_INSIDE_QUOTES = re.compile(r'(?<!\S)" ([^"]+) "(?!\w)')
_ENGLISH_CLITICS = re.compile(r"(?i)(?<=\w) (?=(?:n['\u2019]t|['\u2019](?:s|re|ve|ll|m|d))\b(?!'))")
_PLURAL_POSSESSIVE = re.compile(r"(?<=s) (?=' )")


@dataclass(frozen=True)
class Detokenizer:
    english: bool
    french: bool

    @classmethod
    def for_words(cls, counts: Counts) -> Self:
        """The one for a dataset with these counts of words."""
        french = is_french(counts)
        return cls(is_english(counts) and not french, french)

    def __call__(self, caption: ParsedCaption) -> ParsedCaption:
        return replace(caption, written=self.mend(caption.text))

    def mend(self, text: str) -> str:
        text = _INSIDE_BRACKETS.sub(r"\1\2\3", text)
        if self.french:
            return _STOPS.sub("", text)
        text = _INSIDE_QUOTES.sub(r'"\1"', text)
        if self.english:
            if text.count(" ' ") == 1:  # Of two, it may close a quotation.
                text = _PLURAL_POSSESSIVE.sub("", text)
            text = _ENGLISH_CLITICS.sub("", text)
        return _STOPS.sub("", _HIGH_MARKS.sub("", text))
