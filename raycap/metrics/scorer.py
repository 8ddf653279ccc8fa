"""The metrics of validation and tuning, which score many sets of captions on fixed references.

They need no Java. Pairs, the F-score of a caption's attribute-object pairs such as (red, shirt),
stands in for SPICE's attribute score.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise
from statistics import fmean
from typing import Self

import numpy as np

from raycap.metrics.ngrams import NgramIndex, References, RougeIndex, Words
from raycap.text.decompose import Decomposition
from raycap.text.lexicon import plural
from raycap.text.tokens import normalise
from raycap.text.word_counts import FUNCTION_WORDS

METRICS = ("Bleu_1", "Bleu_2", "Bleu_3", "Bleu_4", "ROUGE_L", "CIDEr")
VALIDATION_METRICS = (*METRICS, "Pairs", "CIDEr+Pairs")
ONE_IMAGE_WARNING = (
    "CIDEr is 0 for a single image: it weighs each phrase by how few of the images' references "
    "hold it."
)

Pair = tuple[str, str]


class Scorer:
    """CIDEr's weights come from the whole set of references, so never average it over parts."""

    def __init__(self, references: References) -> None:
        self.index = NgramIndex(references)
        self.rouge = RougeIndex(self.index.references)

    @classmethod
    def of_texts(cls, references: Sequence[Sequence[str]]) -> Self:
        return cls([[normalise(text) for text in texts] for texts in references])

    def score(self, candidates: Sequence[Words]) -> dict[str, float]:
        bleu, cider = self.index.score(candidates)
        rouge = fmean(self.rouge.score(candidates).tolist())
        return dict(zip(METRICS, [*bleu, rouge, float(cider.mean())], strict=True))


class ValidationScorer(Scorer):
    """With parsed references, there is also Pairs."""

    def __init__(self, references: Sequence[Sequence[Decomposition]]) -> None:
        words = [[parts.words() for parts in group] for group in references]
        super().__init__(words)
        self.pairs = PairIndex(parts for group in references for parts in group)
        self.true_pairs = list(map(self.pairs.of_references, words))

    def score(self, candidates: Sequence[Words]) -> dict[str, float]:
        scores = super().score(candidates)
        pairs = float(self.pairs.score(candidates, self.true_pairs).mean())
        return scores | {"Pairs": pairs, "CIDEr+Pairs": scores["CIDEr"] + pairs}


class PairIndex:
    """Finds attribute-object pairs without parsing, by what it learns from the references' parses.

    So it judges a flat model and a skeleton model alike, in any language that has a parser.
    """

    def __init__(self, parses: Iterable[Decomposition]) -> None:
        # How much more often a word is an attribute than not: alone, and before another.
        self._votes: Counter[str | Pair] = Counter()
        for parts in parses:
            votes = []
            for head, attributes in zip(parts.skeleton, parts.attributes, strict=True):
                votes += [(word, 1) for word in attributes] + [(head, -1)]
            for (word, vote), (following, _) in pairwise([*votes, ("", 0)]):
                self._votes[word] += vote
                self._votes[word, following] += vote

    def pairs(self, words: Words) -> set[Pair]:
        found, attributes = set(), []
        for word, following in pairwise([*words, ""]):
            if following and (self._votes[word, following] or self._votes[word]) > 0:
                attributes.append(word)
                continue
            if word not in FUNCTION_WORDS:
                found |= {(x, plural(word)) for x in attributes if x not in FUNCTION_WORDS}
            attributes = []
        return found

    def of_references(self, references: Iterable[Words]) -> set[Pair]:
        return set().union(*map(self.pairs, references))

    def score(self, candidates: Sequence[Words], references: Sequence[set[Pair]]) -> np.ndarray:
        """For each image. As in SPICE, recall is of the pairs of all its references together."""
        rows = zip(map(self.pairs, candidates), references, strict=True)
        return np.array([2 * len(a & b) / max(len(a) + len(b), 1) for a, b in rows])
