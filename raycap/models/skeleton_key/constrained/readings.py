"""The user's words as a decoder would write them: which pass writes each, and by which tokens."""

import re
from dataclasses import dataclass, replace
from functools import cache

from raycap.models.generation.constrained_search import Forced
from raycap.models.generation.constraints import Words, words_of
from raycap.models.skeleton_key.constrained.stand_ins import NOUNS, kind_of, stand_ins
from raycap.models.skeleton_key.decoders import Decoder
from raycap.models.skeleton_key.vocabulary import UNKNOWN
from raycap.text import trailing
from raycap.text.decompose import Decomposition
from raycap.text.lexicon import ARTICLES
from raycap.text.parsers import Parser, load_parser
from raycap.text.tokens import normalise, tokenize

_NEXT = "dog"  # Stands for the skeleton word that the model will add.
# Up to the last colon, dash, closing bracket or sentence's end.
_LABEL = re.compile(r".*(?:[:;|.!?\u2013\u2014)\]]\s|\s-\s|[\u3002\uff1a])")


@dataclass(frozen=True)
class Given:
    """Attributes that must be written."""

    words: Words = ()
    tokens: Forced = ()
    trails: bool = False  # They follow their noun, so they fit before no other.


@dataclass(frozen=True)
class Slot:
    """A skeleton word, and what is already settled about its attributes."""

    word: str
    tokens: Forced = ()
    first: Given = Given()
    last: Given = Given()
    is_open: bool = True  # Whether the model may add attributes between those.
    reads: int = 1  # The words that the skeleton decoder reads for it.


@dataclass(frozen=True)
class Reading:
    slots: tuple[Slot, ...] = ()
    rest: Given = Given()  # The first attributes of the next skeleton word.

    @property
    def words(self) -> Words:
        return (*(w for x in self.slots for w in (*x.last.words, x.word)), *self.rest.words)


def split_label(prefix: str) -> tuple[str, str]:
    """A label such as "Alt text:", which the decoder does not read, and the caption's start."""
    if prefix and not words_of(prefix[-1]):  # It ends in punctuation.
        return prefix, ""
    label = found[0] if (found := _LABEL.match(prefix)) else ""
    return label, prefix[len(label) :]


class Reader:
    def __init__(self, decoder: Decoder) -> None:
        self.vocabularies, self.config = decoder.vocabularies, decoder.config

    def of_prefix(self, text: str) -> list[Reading]:
        return self._readings(text, is_prefix=True) if normalise(text) else [Reading()]

    def of_phrase(self, text: str) -> list[Reading]:
        """One without slots is left to the attribute pass."""
        return self._readings(text, is_prefix=False)

    def _readings(self, text: str, is_prefix: bool) -> list[Reading]:
        """Two if the model knows the last word equally well in both roles."""
        words, found = normalise(text), []
        capitals = {w for token in tokenize(text) if token[0].isupper() for w in normalise(token)}
        if self.config.is_flat:
            return [self._flat(words, capitals - ARTICLES, is_prefix)]
        as_head, as_attribute = (self._known(words[-1], x) for x in ("skeleton", "attributes"))
        if not (as_head or as_attribute) and kind_of(words[-1]) in ("modifier", "number"):
            as_attribute = 1
        if as_head >= as_attribute or self._trails(words):
            found.append(self._parsed(text, ends_in_head=True))
        if as_attribute and as_attribute >= as_head:
            floats = not is_prefix and all(self._known(x, "attributes") for x in words[:-1])
            found.append(Decomposition([_NEXT], [words]) if floats else self._parsed(text, False))
        return [self._reading(parts, capitals - ARTICLES, is_prefix) for parts in found]

    def _trails(self, words: list[str]) -> bool:
        is_moved = self.config.moves_trailing_attributes and words and words[-1] in trailing.WORDS
        return bool(is_moved) and kind_of(words[-1]) == "thing"

    def _known(self, word: str, part: str) -> int:
        """2 for a whole word, 1 for a rare one, and 0 for an unknown one."""
        ids = self.vocabularies[part].ids_of(word)
        return 0 if ids == [UNKNOWN] else 3 - len(ids)

    def _parsed(self, text: str, ends_in_head: bool) -> Decomposition:
        """It ends with `_NEXT`. A word known in only one role has that, whatever its parse."""
        [parsed] = _parser().parse([text if ends_in_head else f"{text} {_NEXT}"])
        is_head = [x for own in parsed.attributes for x in (*[False] * len(own), True)]
        words, parts = normalise(text), Decomposition([], [[]])
        for place, (word, head) in enumerate(zip(words, is_head, strict=False), 1):
            known = [bool(self._known(word, part)) for part in ("skeleton", "attributes")]
            if ends_in_head if place == len(words) else known[0] if sum(known) == 1 else head:
                parts.skeleton.append(word)
                parts.attributes.append([])
            else:
                parts.attributes[-1].append(word)
        parts.skeleton.append(_NEXT)
        moves = self.config.moves_trailing_attributes
        return trailing.with_trailing_attributes(parts) if moves else parts

    def _reading(self, parts: Decomposition, capitals: set[str], is_prefix: bool) -> Reading:
        *pairs, (_, rest) = zip(parts.skeleton, parts.attributes, strict=True)
        slots: list[Slot] = []
        for word, attributes in pairs:
            last, is_name = self._given(attributes), self._is_name([*attributes, word], capitals)
            if is_name:  # It takes no article, but the decoder expects one.
                last = replace(last, tokens=self._article("attributes"))
            tokens = self._head(word, is_name and len(pairs) == 1, is_prefix or bool(slots))
            is_open = not (is_prefix or slots or is_name or ARTICLES.intersection(attributes))
            slots.append(Slot(word, tokens, last=last, is_open=is_open))
        return Reading(tuple(slots), self._given(rest))

    def _flat(self, words: list[str], capitals: set[str], is_prefix: bool) -> Reading:
        start = len(words)
        while start and self._is_name(words[start - 1 :], capitals):
            start -= 1
        slots = [Slot(x, self._head(x, False, is_prefix or len(words) > 1)) for x in words[:start]]
        if name := words[start:]:
            article = () if start and words[start - 1] in ARTICLES else self._article("skeleton")
            tokens = article + self._head(name[-1], not start, True)
            slots += [Slot(word, reads=0) for word in name[:-1]]
            slots.append(Slot(name[-1], tokens, reads=len(tokens)))
        return Reading(tuple(slots))

    def _is_name(self, words: list[str], capitals: set[str]) -> bool:
        return capitals.issuperset(words) and not self._known(words[-1], "skeleton")

    def _head(self, word: str, acts: bool, is_placed: bool) -> Forced:
        """A name alone is who acts. A noun that other words place may stand for any noun."""
        kind = kind_of(word)
        kinds = ("actor",) if acts else NOUNS if is_placed and kind in NOUNS else (kind,)
        return self._tokens(word, "skeleton", *kinds)

    def _given(self, words: list[str]) -> Given:
        kinds = ("number" if kind_of(word) == "number" else "modifier" for word in words)
        pairs = zip(words, kinds, strict=True)
        tokens = (x for word, kind in pairs for x in self._tokens(word, "attributes", kind))
        return Given(tuple(words), tuple(tokens), self._trails(words))

    def _tokens(self, word: str, part: str, *kinds: str) -> Forced:
        if self._known(word, part):
            return tuple((token,) for token in self.vocabularies[part].ids_of(word))
        return (stand_ins(self.vocabularies[part], *kinds),)

    def _article(self, part: str) -> Forced:
        known = [word for word in sorted(ARTICLES) if self._known(word, part) == 2]
        return (tuple(self.vocabularies[part].encode(known)),) if known else ()


@cache
def _parser() -> Parser:
    return load_parser("chunker")
