"""The metrics that need no Java, for any number of candidate sets against fixed references."""

from collections.abc import Sequence
from statistics import fmean
from typing import Self

from raycap.metrics.ngrams import NgramIndex, Words
from raycap.metrics.pairs import PairIndex
from raycap.metrics.rouge import RougeIndex
from raycap.text.decompose import Decomposition
from raycap.text.tokens import normalise

METRICS = ("Bleu_1", "Bleu_2", "Bleu_3", "Bleu_4", "ROUGE_L", "CIDEr")
VALIDATION_METRICS = (*METRICS, "Pairs", "CIDEr+Pairs")
ONE_IMAGE_WARNING = (
    "CIDEr is 0 for a single image: it weighs each phrase by how few of the images' references "
    "hold it."
)


class Scorer:
    """CIDEr's weights come from the whole set of references, so never average it over parts."""

    def __init__(self, references: Sequence[Sequence[Words]]) -> None:
        self.index = NgramIndex(references)
        self.rouge = RougeIndex(references)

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
        super().__init__(words := [[parts.words() for parts in own] for own in references])
        self.pairs = PairIndex(parts for own in references for parts in own)
        self.true_pairs = list(map(self.pairs.of_references, words))

    def score(self, candidates: Sequence[Words]) -> dict[str, float]:
        scores = super().score(candidates)
        pairs = float(self.pairs.score(candidates, self.true_pairs).mean())
        return scores | {"Pairs": pairs, "CIDEr+Pairs": scores["CIDEr"] + pairs}
