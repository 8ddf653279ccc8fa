"""Pairs: the F-score of a caption's attribute-object pairs, such as (red, shirt).

It stands in for SPICE's attribute score where that is too slow. Captions are not parsed: which
words describe the next one is learnt from the references' parses. So it judges a flat model and a
skeleton model alike, in any language that has a parser.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from raycap.metrics.ngrams import Words
from raycap.text.decompose import Decomposition
from raycap.text.lexicon import plural
from raycap.text.word_counts import FUNCTION_WORDS

Pair = tuple[str, str]


class PairIndex:
    def __init__(self, parses: Iterable[Decomposition]) -> None:
        # How much more often a word is an attribute than not: alone, and before another.
        self._lead: Counter[str | Pair] = Counter()
        for parts in parses:
            pairs = zip(parts.skeleton, parts.attributes, strict=True)
            roles = [x for head, own in pairs for x in (*((w, 1) for w in own), (head, -1))]
            for (word, role), (following, _) in zip(roles, [*roles[1:], ("", 0)], strict=True):
                self._lead[word] += role
                self._lead[word, following] += role

    def pairs(self, words: Words) -> set[Pair]:
        return set(self._pairs(words))

    def of_references(self, references: Iterable[Words]) -> set[Pair]:
        return {pair for words in references for pair in self._pairs(words)}

    def score(self, candidates: Sequence[Words], references: Sequence[set[Pair]]) -> np.ndarray:
        """For each image. As in SPICE, recall is of the pairs of all its references together."""
        rows = zip(map(self.pairs, candidates), references, strict=True)
        return np.array([2 * len(a & b) / max(len(a) + len(b), 1) for a, b in rows])

    def _pairs(self, words: Words) -> Iterator[Pair]:
        waiting = []
        for word, following in zip(words, [*words[1:], ""], strict=False):
            if following and (self._lead[word, following] or self._lead[word]) > 0:
                waiting.append(word)
                continue
            if word not in FUNCTION_WORDS:
                yield from ((x, plural(word)) for x in waiting if x not in FUNCTION_WORDS)
            waiting = []
