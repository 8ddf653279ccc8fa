"""Repair the noun phrases for which "the last word is the object" is wrong.

Phrases are added where a parser left one out, joined where it cut one in two, and then cut where
it ran two together.
"""

from collections.abc import Iterator

from raycap.text import lexicon
from raycap.text.decompose import Span, drop_punctuation
from raycap.text.trees import Tree

_JOINERS = lexicon.CONJUNCTIONS | {",", ";", ".", ":"}
_ALWAYS_OUTSIDE = lexicon.AUXILIARIES | {"while", "whilst"}
_INSIDE_TAGS = ("NN", "JJ", "CD")


def repair_phrases(tree: Tree) -> tuple[list[str], list[Span]]:
    """A tree's normalised words, and its repaired noun phrases as spans of them."""
    caption = _Caption(tree)
    joined = caption.join(caption.add_missing(tree.phrases))
    pieces = [piece for span in joined for piece in caption.cut(*span)]
    return drop_punctuation(tree.tokens, pieces)


class _Caption:
    def __init__(self, tree: Tree) -> None:
        # The blank sentinel makes both index -1 and the index past the last token safe.
        self.words = [token.lower() for token in tree.tokens] + [""]
        self.tags = [*tree.tags, ""]

    def add_missing(self, phrases: list[Span]) -> list[Span]:
        """In "(NP a man (S riding (NP a horse)))", "a man" is in no lowest-level NP."""
        ends = dict(phrases)
        found, index = [], 0
        while index < len(self.words):
            end = ends.get(index, index + 1)
            if index not in ends and self.words[index] in lexicon.ARTICLES:
                while end not in ends and self.tags[end].startswith(_INSIDE_TAGS):
                    end += 1
                if self.words[end] not in lexicon.DETERMINERS:  # "a straw [hat]"
                    end = ends.get(end, end)
            if index in ends or end > index + 1:
                found.append((index, end))
            index = end
        return found

    def join(self, phrases: list[Span]) -> list[Span]:
        joined: list[Span] = []
        for number, (start, end) in enumerate(phrases, 1):
            if joined and self._continues(joined[-1], start):
                start = joined.pop()[0]
            limit = phrases[number][0] if number < len(phrases) else len(self.words) - 1
            if self._is_possessive(end - 1):
                end = self._end_of_possession(end, limit)
            elif end < limit and self._lost_its_noun(start, end):
                end += 1
            joined.append((start, end))
        return joined

    def cut(self, start: int, end: int) -> Iterator[Span]:
        for index in range(start, end):
            if self._is_outside(start, index, end):
                yield start, index
                start = index + 1
            elif self.words[index] in lexicon.ARTICLES and self._follows_noun(start, index):
                yield start, index
                start = index
        yield start, end

    def _continues(self, previous: Span, start: int) -> bool:
        """Whether the phrase at `start` is the rest of "[a black] and [white dog]"."""
        gap = self.words[previous[1] : start]
        last = previous[1] - 1
        if self.words[start] in lexicon.DETERMINERS:
            return False
        if not gap:
            return self._is_possessive(last) or (last > previous[0] and self._is_colour(last))
        if len(gap) == 1 and gap[0].endswith("ed"):  # "[a dark] haired [boy]"
            return last > previous[0] and self.words[last] in lexicon.MODIFIERS
        return gap in (["and"], [","]) and self._is_colour(last) and self._is_colour(start)

    def _lost_its_noun(self, start: int, end: int) -> bool:
        """Whether this is "[a plastic] bag", with the noun taken for a verb."""
        return (
            self.words[start] in lexicon.ARTICLES
            and self.words[end - 1] in lexicon.MODIFIERS
            and self.tags[end] in ("NN", "VB", "VBP", "VBD", "VBN")
            and self.words[end] not in lexicon.AUXILIARIES
            and not self.words[end].endswith("ed")
        )

    def _end_of_possession(self, start: int, limit: int) -> int:
        """In "[the man 's] red hat", the words for the thing owned are in no lowest-level NP."""
        end = start
        for index in range(start, limit):
            if self.tags[index].startswith(_INSIDE_TAGS):
                end = index + 1
            elif self._follows_noun(start, index) or self.tags[index] not in ("CC", "VBN", "VBG"):
                break
        return end

    def _is_outside(self, start: int, index: int, end: int) -> bool:
        """Whether a token belongs outside the phrase that runs from `start` to `end`."""
        word = self.words[index]
        if word in _JOINERS:
            return self._joins_nouns(start, index, end)
        if word in _ALWAYS_OUTSIDE:
            return True
        if index == start:
            return word == "wearing" or word == "holding"
        if not self._follows_noun(start, index):
            return False
        if word in lexicon.TRAILERS:
            return index == end - 1 or self.words[index - 1] in lexicon.ACTOR | lexicon.ACTORS
        return word in lexicon.PREPOSITIONS or self._is_verb(start, index, end)

    def _joins_nouns(self, start: int, index: int, end: int) -> bool:
        if index in (start, end - 1) or self.words[index + 1] in lexicon.DETERMINERS:
            return True
        # Adjectives need a noun after them; "in black and white" has none.
        return self._follows_noun(start, index) or (index == end - 2 and self.words[index] != ",")

    def _is_verb(self, start: int, index: int, end: int) -> bool:
        """Whether a word that follows a noun is a verb that the parser took for a noun."""
        word, before = self.words[index], self.words[index - 1]
        is_last = index == end - 1
        after_actor = before in lexicon.ACTOR or before in lexicon.ACTORS
        if _is_ing_verb(word):
            return is_last or after_actor or word not in lexicon.ING_MODIFIERS
        if word in lexicon.VERBS:
            return after_actor or self.words[start] in ("a", "an", "one")
        if word in lexicon.VERB:
            return before in lexicon.ACTORS
        if word in lexicon.PARTICIPLES:
            return is_last
        # "A man polishes": the singular article rules out a plural noun.
        is_plural = self.tags[index] == "NNS" and word.endswith("s")
        is_single = before in lexicon.ACTOR and before not in ("couple", "baby")
        return is_plural and is_single and self.words[start] in ("a", "an")

    def _follows_noun(self, start: int, index: int) -> bool:
        if index == start:
            return False
        word = self.words[index - 1]
        if word in lexicon.NOUNS or word in lexicon.ACTOR or word in lexicon.ACTORS:
            return True
        return self.tags[index - 1].startswith("NN") and word not in lexicon.MODIFIERS

    def _is_colour(self, index: int) -> bool:
        return self.words[index] in lexicon.COLOURS

    def _is_possessive(self, index: int) -> bool:
        return self.tags[index] == "POS"


def _is_ing_verb(word: str) -> bool:
    # A stem needs a vowel, which rules out "ring", "swing" and "string".
    has_stem = any(letter in "aeiouy" for letter in word[:-3])
    return word.endswith("ing") and has_stem and word not in lexicon.ING_NOUNS
