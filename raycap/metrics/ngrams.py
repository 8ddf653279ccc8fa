"""BLEU and CIDEr-D as pycocoevalcap computes them, on references that are indexed once.

Hand-written because training and tuning score the same references hundreds of times. N-grams are
integer ids, and candidates meet references in joins of sorted arrays.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

ORDERS = 4
_SIGMA = 6.0  # CIDEr-D's length penalty.
_TINY, _SMALL = 1e-15, 1e-9  # pycocoevalcap's guards against zero counts, kept for equal results.
_STRIDE = 1 << 31  # Packs two ids into one sortable integer.

Words = Sequence[str]


@dataclass(frozen=True)
class _Counts:
    """How often each n-gram of one length occurs in each sentence."""

    codes: np.ndarray  # Sorted. A gram's id is its place here; later ids are of unseen grams.
    sentence: np.ndarray
    gram: np.ndarray
    count: np.ndarray

    def of(self, sentences: range) -> "_Counts":
        """Those sentences alone, numbered from 0."""
        rows = slice(*np.searchsorted(self.sentence, [sentences.start, sentences.stop]))
        first = sentences.start
        return _Counts(self.codes, self.sentence[rows] - first, self.gram[rows], self.count[rows])


class _ReferenceGrams:
    """The references' n-grams of one length, sorted by image and gram."""

    def __init__(self, counts: _Counts, image: np.ndarray, idf: np.ndarray | None = None) -> None:
        keys = image[counts.sentence] * _STRIDE + counts.gram
        by_key = np.argsort(keys)
        self.codes, self.image = counts.codes, image
        self.sentence, self.count = counts.sentence[by_key], counts.count[by_key]
        self.keys, holders = np.unique(keys, return_counts=True)
        # The references that hold a key lie between two of these. The last range is empty.
        self.bounds = np.cumsum(np.concatenate([[0], holders, [0]]))
        if idf is None:
            documents = np.bincount(self.keys % _STRIDE, minlength=len(self.codes))
            # The last entry serves every gram that no reference has.
            idf = np.log(image[-1] + 1) - np.log(np.append(documents, 1))
        self.idf = idf
        weights = counts.count * idf.take(counts.gram, mode="clip")
        self.norms = _norms(counts.sentence, weights, len(image))

    def compare(self, candidates: _Counts, images: int) -> tuple[np.ndarray, np.ndarray]:
        """BLEU's clipped matches by image, and CIDEr-D's clipped cosine with each reference."""
        keys = candidates.sentence * _STRIDE + candidates.gram
        place = np.minimum(_ids_among(self.keys, keys), len(self.keys))
        first, last = self.bounds[place], self.bounds[place + 1]
        mine = np.repeat(np.arange(len(keys)), last - first)
        theirs = np.arange(len(mine)) + (last - np.cumsum(last - first))[mine]
        shared = np.minimum(candidates.count[mine], self.count[theirs])
        matches = np.zeros(len(keys), np.int64)
        np.maximum.at(matches, mine, shared)

        idf = self.idf.take(candidates.gram, mode="clip")
        products = shared * self.count[theirs] * idf[mine] ** 2
        dots = np.bincount(self.sentence[theirs], products, len(self.image))
        norms = _norms(candidates.sentence, candidates.count * idf, images)[self.image] * self.norms
        cosines = dots / np.where(norms > 0, norms, 1)
        return np.bincount(candidates.sentence, matches, images), cosines


class NgramIndex:
    def __init__(self, references: Sequence[Sequence[Words]]) -> None:
        sentences = [words for group in references for words in group]
        self.per_image = np.array([len(group) for group in references])
        self.image = np.repeat(np.arange(len(references)), self.per_image)
        self.lengths = np.array([len(words) for words in sentences])
        self.word_ids: dict[str, int] = {}
        counted = _count(sentences, self.word_ids, known=None)
        self.grams = [_ReferenceGrams(counts, self.image) for counts in counted]

    def score(self, candidates: Sequence[Words]) -> tuple[list[float], np.ndarray]:
        """Corpus BLEU-1 to 4, and each image's CIDEr-D, for one candidate an image."""
        counts, cider = self.compare(candidates)
        return bleu_from_counts(counts.sum(0)).tolist(), cider

    def compare(self, candidates: Sequence[Words]) -> tuple[np.ndarray, np.ndarray]:
        """For each image, BLEU's sufficient statistics and its CIDEr-D."""
        images = len(self.per_image)
        if len(candidates) != images:
            raise ValueError(f"{len(candidates)} candidates for {images} images")
        counted = _count(candidates, dict(self.word_ids), [grams.codes for grams in self.grams])
        compared = [g.compare(c, images) for g, c in zip(self.grams, counted, strict=True)]
        lengths = np.array([len(words) for words in candidates])
        cider = _cider([cosines for _, cosines in compared], lengths, self.lengths, self.image)
        guesses = [np.maximum(lengths - n, 0) for n in range(ORDERS)]
        # The reference closest in length, and the shorter of two that are equally close.
        ranks = np.abs(self.lengths - lengths[self.image]) * _STRIDE + self.lengths
        closest = np.minimum.reduceat(ranks, np.cumsum(self.per_image) - self.per_image) % _STRIDE
        return np.stack([*(matches for matches, _ in compared), *guesses, closest], axis=1), cider

    def cider_against(
        self, candidates: Sequence[Words], references: Sequence[Sequence[Words]]
    ) -> np.ndarray:
        """CIDEr-D of each candidate against any references, with this index's weights."""
        sentences = [*candidates, *itertools.chain.from_iterable(references)]
        mine, theirs = range(len(candidates)), range(len(candidates), len(sentences))
        image = np.repeat(mine, list(map(len, references)))
        # Count both together, so that an n-gram missing from this index has one id on both sides.
        counted = _count(sentences, dict(self.word_ids), [grams.codes for grams in self.grams])
        cosines = [
            _ReferenceGrams(both.of(theirs), image, known.idf).compare(both.of(mine), len(mine))[1]
            for known, both in zip(self.grams, counted, strict=True)
        ]
        lengths = np.array(list(map(len, sentences)))
        return _cider(cosines, lengths[mine], lengths[theirs], image)


def _cider(
    cosines: list[np.ndarray], lengths: np.ndarray, ref_lengths: np.ndarray, image: np.ndarray
) -> np.ndarray:
    """`cosines` (one array for each order) and `ref_lengths` have an element for each reference."""
    # pycocoevalcap takes a sentence's length from its bigrams.
    gap = np.maximum(lengths - 1, 0)[image] - np.maximum(ref_lengths - 1, 0)
    similarity = np.mean(cosines, axis=0) * np.exp(-(gap**2) / (2 * _SIGMA**2))
    return 10 * np.bincount(image, similarity) / np.bincount(image)


def bleu_from_counts(sums: np.ndarray) -> np.ndarray:
    """[..., matches and n-grams of each order, and the references' length] -> [..., 4]."""
    matches, guesses, closest = np.split(sums, [ORDERS, 2 * ORDERS], axis=-1)
    precisions = (matches + _TINY) / (guesses + _SMALL)
    means = np.cumprod(precisions, axis=-1) ** (1 / np.arange(1, ORDERS + 1))
    ratio = (guesses[..., :1] + _TINY) / (closest + _SMALL)
    return np.asarray(means * np.exp(np.minimum(1 - 1 / ratio, 0)))


def _count(
    sentences: Sequence[Words], word_ids: dict[str, int], known: list[np.ndarray] | None
) -> list[_Counts]:
    """Count the n-grams of each length. A gram's code joins its prefix's id and its last word."""
    numbered = defaultdict(itertools.count(len(word_ids)).__next__, word_ids)
    word = np.fromiter(map(numbered.__getitem__, itertools.chain(*sentences)), np.int64)
    word_ids.update(numbered)
    lengths = np.fromiter(map(len, sentences), np.int64)
    sentence = np.repeat(np.arange(len(sentences)), lengths)
    ends = np.cumsum(lengths)[sentence]
    starts, gram, counted = np.arange(len(word)), np.zeros(len(word), np.int64), []
    for n in range(ORDERS):
        fits = starts + n < ends[starts]
        starts = starts[fits]
        codes, gram = np.unique(gram[fits] * _STRIDE + word[starts + n], return_inverse=True)
        if known is not None:
            codes, gram = known[n], _ids_among(known[n], codes)[gram]
        pairs, count = np.unique(sentence[starts] * _STRIDE + gram, return_counts=True)
        counted.append(_Counts(codes, pairs // _STRIDE, pairs % _STRIDE, count))
    return counted


def _ids_among(known: np.ndarray, codes: np.ndarray) -> np.ndarray:
    places = np.searchsorted(known, codes)
    found = known.take(places, mode="clip") == codes if len(known) else False
    return np.where(found, places, len(known) + np.arange(len(codes)))


def _norms(sentence: np.ndarray, weights: np.ndarray, sentences: int) -> np.ndarray:
    return np.sqrt(np.bincount(sentence, weights**2, sentences))
