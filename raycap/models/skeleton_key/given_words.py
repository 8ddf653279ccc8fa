"""The user's words, on their way into a decoder and out of it.

A `Reader` works out which pass writes each word of a prefix or a required phrase, and by which
tokens. A `Writer` puts them into the finished text as they were typed.

For a word that it does not know, such as a name, a decoder reads a stand-in of the same kind: one
with rare words never saw the unknown token. The kinds are English. In another language, any word
may stand in.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from itertools import accumulate

import numpy as np

from raycap.config import DecodeConfig
from raycap.models.generation.constrained_search import Choice, Forced
from raycap.models.generation.constraints import Constraints, Words, shown, words_of
from raycap.models.outputs import Hypothesis
from raycap.models.skeleton_key.config import SkeletonKeyConfig
from raycap.models.skeleton_key.ensemble import DecoderEnsemble
from raycap.models.skeleton_key.starts import NUMBERS, is_english, split_prefix
from raycap.models.skeleton_key.vocabulary import UNKNOWN, Vocabularies, Vocabulary
from raycap.text import lexicon
from raycap.text.decompose import TRAILING_WORDS, Decomposition, with_trailing_attributes
from raycap.text.lexicon import ARTICLES
from raycap.text.parsers import Parser, load_parser
from raycap.text.style import Alignment, align, starts_sentence
from raycap.text.tokens import is_unspaced, normalise, tokenize
from raycap.text.word_counts import FUNCTION_WORDS

_PARTS = "skeleton", "attributes"
_NEXT = "dog"  # Stands for the skeleton word that the model will add.
_VOWEL_SOUND = re.compile(r"(?!eu|one\b|uni|us[eu]|uk|uti)[aeiou]|hour|honest|8")
_GROUPS = lexicon.ACTORS | {"couple", "crowd", "family", "group"}
_NO_NOUNS = lexicon.VERB | lexicon.VERBS | lexicon.TRAILERS | {"off", "out", "front", "as", "it"}
Styled = Callable[[Hypothesis], Hypothesis]  # Writes a caption as the model does by itself.
NOUNS = "actor", "group", "thing"


def kind_of(word: str) -> str:
    if word in FUNCTION_WORDS or word in _NO_NOUNS:
        return "other"
    if word in NUMBERS or word.isdigit():
        return "number"
    if word in lexicon.MODIFIERS:
        return "modifier"
    if word in _GROUPS:
        return "group"
    if word in lexicon.ACTOR:
        return "actor"
    if len(word) > 5 and word.endswith(("ing", "ed")) and word not in lexicon.ING_NOUNS:
        return "participle"
    return "thing"


@lru_cache(maxsize=32)
def _stand_ins(vocabulary: Vocabulary, *kinds: str) -> Choice:
    """The whole words of those kinds, and the unknown token if the model has learnt it."""
    words = [word for word in vocabulary.words if kind_of(word) in kinds]
    words = words or [word for word in vocabulary.words if word not in FUNCTION_WORDS]
    ids = tuple(vocabulary.encode(words))
    return ids if vocabulary.rare and ids else (*ids, UNKNOWN)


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
    """One way to split the user's words into skeleton words and attributes."""

    slots: tuple[Slot, ...] = ()  # Without any, a phrase is left to the attribute pass.
    rest: Given = Given()  # The first attributes of the next skeleton word.

    @property
    def words(self) -> Words:
        return (*(w for x in self.slots for w in (*x.last.words, x.word)), *self.rest.words)


@dataclass(frozen=True)
class Reader:
    vocabularies: Vocabularies
    config: SkeletonKeyConfig

    def readings(self, text: str, is_prefix: bool = False) -> list[Reading]:
        """There are two if the model knows the last word equally well in both roles."""
        words, found = normalise(text), []
        if not words:
            return [Reading()]
        capitals = {w for token in tokenize(text) if token[0].isupper() for w in normalise(token)}
        capitals -= ARTICLES
        if self.config.is_flat:
            return [self._flat(words, capitals, is_prefix)]
        as_head, as_attribute = (self._known(words[-1], x) for x in _PARTS)
        if not (as_head or as_attribute) and kind_of(words[-1]) in ("modifier", "number"):
            as_attribute = 1
        if as_head >= as_attribute or self._trails(words):
            found.append(self._parsed(text, ends_in_head=True))
        if as_attribute and as_attribute >= as_head:
            floats = not is_prefix and all(self._known(x, "attributes") for x in words[:-1])
            found.append(Decomposition([_NEXT], [words]) if floats else self._parsed(text, False))
        return [self._reading(parts, capitals, is_prefix) for parts in found]

    def _trails(self, words: list[str]) -> bool:
        if not words or not self.config.moves_trailing_attributes:
            return False
        return words[-1] in TRAILING_WORDS and kind_of(words[-1]) == "thing"

    def _known(self, word: str, part: str) -> int:
        """2 for a whole word, 1 for a rare one, and 0 for an unknown one."""
        ids = self.vocabularies[part].ids_of(word)
        return 0 if ids == [UNKNOWN] else 3 - len(ids)

    def _parsed(self, text: str, ends_in_head: bool) -> Decomposition:
        """Split the text, and add `_NEXT`. A word known in only one role has that role."""
        [parsed] = _parser().parse([text if ends_in_head else f"{text} {_NEXT}"])
        heads = set(accumulate(len(attributes) + 1 for attributes in parsed.attributes))
        words, parts = normalise(text), Decomposition([], [[]])
        for place, word in enumerate(words, 1):
            in_skeleton, in_attributes = (bool(self._known(word, part)) for part in _PARTS)
            if place == len(words):
                is_head = ends_in_head
            elif in_skeleton != in_attributes:
                is_head = in_skeleton
            else:
                is_head = place in heads
            if is_head:
                parts.skeleton.append(word)
                parts.attributes.append([])
            else:
                parts.attributes[-1].append(word)
        parts.skeleton.append(_NEXT)
        moves = self.config.moves_trailing_attributes
        return with_trailing_attributes(parts) if moves else parts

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
        name = words[start:]
        if name:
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
        if acts:
            return self._tokens(word, "skeleton", "actor")
        if is_placed and kind in NOUNS:
            return self._tokens(word, "skeleton", *NOUNS)
        return self._tokens(word, "skeleton", kind)

    def _given(self, words: list[str]) -> Given:
        kinds = ("number" if kind_of(word) == "number" else "modifier" for word in words)
        pairs = zip(words, kinds, strict=True)
        tokens = (x for word, kind in pairs for x in self._tokens(word, "attributes", kind))
        return Given(tuple(words), tuple(tokens), self._trails(words))

    def _tokens(self, word: str, part: str, *kinds: str) -> Forced:
        if self._known(word, part):
            return tuple((token,) for token in self.vocabularies[part].ids_of(word))
        return (_stand_ins(self.vocabularies[part], *kinds),)

    def _article(self, part: str) -> Forced:
        known = [word for word in sorted(ARTICLES) if self._known(word, part) == 2]
        return (tuple(self.vocabularies[part].encode(known)),) if known else ()


@cache
def _parser() -> Parser:
    return load_parser("chunker")


class Writer:
    def __init__(self, settings: DecodeConfig, styled: Styled, decoders: DecoderEnsemble) -> None:
        self.constraints, self.config, self._styled = Constraints(settings), decoders.config, styled
        self._english = is_english(decoders.vocabularies)
        self.prefix = split_prefix(settings.prefix or "", decoders.vocabularies)
        self.label, self._started = normalise(self.prefix.unread), len(normalise(self.prefix.start))
        self.label_words = words_of(" ".join(self.label))  # As bans are matched.
        self._phrases = [(phrase, normalise(phrase)) for phrase in self.constraints.required]

    def write(self, caption: Hypothesis) -> Hypothesis:
        """`caption` starts with the words of the start. The unread words get the mean attention."""
        caption = self._styled(replace(caption, parts=self._with_agreement(caption.parts)))
        parts, attention = caption.parts, caption.attention
        text = self._as_typed(caption.text, parts.words())
        if self.label:
            attributes = [*([] for _ in self.label), *parts.attributes]
            parts = Decomposition([*self.label, *parts.skeleton], attributes)
            if attention.size:
                attention = np.vstack([*[attention.mean(0)] * len(self.label), attention])
        return replace(caption, parts=parts, written=text, attention=attention)

    def text(self, parts: Decomposition) -> str:
        return shown(self.write(Hypothesis(parts, 0)), self.constraints.settings)

    def fits(self, sentence: Decomposition) -> bool:
        """Whether a finished sentence meets the constraints, once it is written."""
        if self.config.level == "paragraph":
            sentence = Decomposition.paragraph([sentence])
        return self.constraints.allow(self.text(sentence))

    def _places(self, words: list[str]) -> Iterable[tuple[str, int, int]]:
        """Each required phrase after the prefix, with its first word's place and its last's."""
        for phrase, wanted in self._phrases:
            for start in range(self._started, len(words)):
                if words[start : start + len(wanted)] == wanted:
                    yield phrase, start, start + len(wanted) - 1

    def _with_agreement(self, parts: Decomposition) -> Decomposition:
        """The model chose between "a" and "an" for a stand-in, or for a word that it never saw."""
        if not self._english:
            return parts
        words = parts.words()
        for _, start, _ in self._places(words):
            if start > self._started and words[start - 1] in ("a", "an"):
                words[start - 1] = "an" if _VOWEL_SOUND.match(words[start]) else "a"
        return parts.with_words(words)

    def _as_typed(self, text: str, words: list[str]) -> str:
        found = align(text, words)
        if not found:
            return text
        # The gap before word n is piece 2n, and its form the next.
        pieces = [x for pair in zip(found.gaps, [*found.forms, ""], strict=True) for x in pair]
        if self.constraints.prefix and not self._started:
            self._follow_label(pieces, found)
        for phrase, first, last in self._places(words):
            span = slice(2 * first + 1, 2 * last + 2)
            written = "".join(pieces[span])
            if phrase not in (written, written.lower()):
                capital = written[:1].isupper() and phrase.islower()
                typed = phrase[0].upper() + phrase[1:] if capital else phrase
                pieces[span] = [typed, *[""] * 2 * (last - first)]
                if phrase.endswith("."):
                    pieces[span.stop] = re.sub(r"^ ?\.", "", pieces[span.stop])
        return self.constraints.prefix + "".join(pieces[2 * self._started :])

    def _follow_label(self, pieces: list[str], found: Alignment) -> None:
        last = self.constraints.prefix[-1]
        pieces[0] = "" if is_unspaced(found.words[0][0]) else f" {pieces[0]}"
        if not starts_sentence(["", last], 1):
            # Only the middle of a sentence shows whether the word has a capital of its own.
            inner = self._styled(Hypothesis(Decomposition.flat(["x", found.words[0]]), 0))
            if again := align(inner.text, inner.parts.words()):
                pieces[1] = again.forms[1]
