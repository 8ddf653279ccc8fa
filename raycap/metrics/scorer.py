"""The metrics that need no Java: BLEU, CIDEr-D and ROUGE-L as pycocoevalcap has them, and Pairs.

Hand-written because training and tuning score the same references hundreds of times. Candidates
meet references in joins of sorted arrays. An n-gram is known by a 64-bit hash, so that no
vocabulary has to be shared: among the 50 million n-grams of five million captions, the chance that
any two collide is about 1e-4, and a collision changes only the weight of those two.
"""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import chain, pairwise
from statistics import fmean
from typing import NamedTuple, Self

import numpy as np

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

_ORDERS = 4
_SIGMA = 6.0  # CIDEr-D's length penalty.
_BETA = 1.2  # ROUGE-L's weight of recall.
_TINY, _SMALL = 1e-15, 1e-9  # pycocoevalcap's guards against zero counts, kept for equal results.
_HASH_FACTOR = 0x5851F42D4C957F2D  # Odd, so that multiplying by it loses no bits.
_LAST_KEY = np.iinfo(np.int64).max  # Ends a sorted table, so that every search lands within it.
_IMAGES_AT_ONCE = 2000

Pair = tuple[str, str]
Words = Sequence[str]
References = Sequence[Sequence[Words]]  # At least one for each image.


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
    """The metrics that need no Java. With parsed references, they include Pairs."""

    def __init__(self, references: Sequence[Sequence[Decomposition]]) -> None:
        words = [[parts.words() for parts in group] for group in references]
        super().__init__(words)
        self.pairs = PairIndex(parts for group in references for parts in group)
        self.true_pairs = list(map(self.pairs.of_references, words))

    def score(self, candidates: Sequence[Words]) -> dict[str, float]:
        scores = super().score(candidates)
        pairs = float(self.pairs.score(candidates, self.true_pairs).mean())
        return scores | {"Pairs": pairs, "CIDEr+Pairs": scores["CIDEr"] + pairs}

    def by_image(self, candidates: Sequence[Words]) -> dict[str, np.ndarray]:
        """Each image's own scores. Their means are those of `score`, except for BLEU."""
        counts, cider = self.index.compare(candidates)
        pairs = self.pairs.score(candidates, self.true_pairs)
        scores = *bleu_from_counts(counts).T, self.rouge.score(candidates), cider, pairs
        return dict(zip(VALIDATION_METRICS, [*scores, cider + pairs], strict=True))


class _Tokens:
    """The words of some sentences, laid end to end."""

    def __init__(self, sentences: Sequence[Words]) -> None:
        self.lengths = np.fromiter(map(len, sentences), np.int64)
        self.hashes = np.fromiter(map(_word_hash, chain.from_iterable(sentences)), np.int64)
        self.sentence = np.repeat(np.arange(len(sentences)), self.lengths)

    def places(self) -> np.ndarray:
        """Each word's place in its sentence."""
        starts = self.lengths.cumsum() - self.lengths
        return np.arange(len(self.hashes)) - starts[self.sentence]

    def ngrams(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each order, the hash and the sentence of every n-gram."""
        hashes = self.hashes
        for order in range(1, _ORDERS + 1):
            sentence = self.sentence[: len(hashes)]
            in_one_sentence = sentence == self.sentence[order - 1 :]
            yield hashes[in_one_sentence], sentence[in_one_sentence]
            hashes = hashes[:-1] * _HASH_FACTOR + self.hashes[order:]


@cache
def _word_hash(word: str) -> int:
    """Unlike `hash`, it is the same in every process, and so is the rounding of each score."""
    digest = hashlib.blake2b(word.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)


class FlatReferences(_Tokens):
    """The references' words, hashed once for all the indexes that are built on them."""

    def __init__(self, references: References) -> None:
        super().__init__(list(chain.from_iterable(references)))
        self.images = len(references)
        self.image = np.repeat(np.arange(self.images), list(map(len, references)))  # Of a sentence.


def _count(hashes: np.ndarray, owners: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The distinct pairs of an n-gram and its sentence or image, and how often each occurs.

    A pair's key is the sum of the two. Sorting by it also sorts the hashes, which speeds up joins.
    """
    keys = hashes + owners
    by_key = keys.argsort()
    starts = np.flatnonzero(np.diff(keys[by_key], prepend=_LAST_KEY))
    first = by_key[starts]
    return hashes[first], owners[first], np.diff(starts, append=len(keys))


class _Join:
    """Finds where other keys occur among these, which may repeat."""

    def __init__(self, keys: np.ndarray) -> None:
        self._by_key = keys.argsort()
        self._keys, self._counts = np.unique(np.append(keys, _LAST_KEY), return_counts=True)
        self._ends = self._counts.cumsum()

    def __call__(self, others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each equal pair, its place in `others` and in the keys. Sorted others are faster."""
        slots = self._keys.searchsorted(others)
        counts = np.where(self._keys[slots] == others, self._counts[slots], 0)
        places = np.repeat(np.arange(len(others)), counts)
        ranks = np.arange(len(places)) + (self._ends[slots] - counts.cumsum())[places]
        return places, self._by_key[ranks]


class NgramWeights:
    """CIDEr's weight of each n-gram: the fewer images' references hold it, the higher."""

    def __init__(self, references: References | FlatReferences) -> None:
        if isinstance(references, FlatReferences):
            total, parts = references.images, iter([references])
        else:  # A training set's words would not fit in memory at once.
            total = len(references)
            starts = range(0, total, _IMAGES_AT_ONCE)
            parts = (FlatReferences(references[n : n + _IMAGES_AT_ONCE]) for n in starts)
        # An n-gram that no reference holds counts as held by one, as the last key does.
        held = [[np.array([_LAST_KEY])] for _ in range(_ORDERS)]
        for part in parts:
            for n, (hashes, sentence) in enumerate(part.ngrams()):
                held[n].append(_count(hashes, part.image[sentence])[0])
        self._tables = []
        while held:  # Each order's parts are freed once they are counted.
            hashes, images = np.unique(np.concatenate(held.pop(0)), return_counts=True)
            self._tables.append((hashes, np.log(total) - np.log(images)))

    def __call__(self, n: int, hashes: np.ndarray) -> np.ndarray:
        """The weights of n-grams of order `n + 1`."""
        known, weights = self._tables[n]
        places = known.searchsorted(hashes)
        return np.where(known[places] == hashes, weights[places], weights[-1])


class _Vectors(NamedTuple):
    """Sentences as sparse TF-IDF vectors over the n-grams of one order."""

    key: np.ndarray  # The n-gram's hash plus the sentence's image.
    sentence: np.ndarray
    counts: np.ndarray
    weight: np.ndarray
    norms: np.ndarray  # For each sentence.


class NgramIndex:
    """BLEU and CIDEr-D. CIDEr's `weights` are by default those of these references."""

    def __init__(self, references: References, weights: NgramWeights | None = None) -> None:
        self.references = FlatReferences(references)
        self._weights = weights or NgramWeights(self.references)
        self._vectors = list(self._tf_idf(self.references, self.references.image))
        self._joins = [_Join(vectors.key) for vectors in self._vectors]

    def score(self, candidates: Sequence[Words]) -> tuple[list[float], np.ndarray]:
        """Corpus BLEU-1 to 4, and each image's CIDEr-D, for one candidate an image."""
        counts, cider = self.compare(candidates)
        return bleu_from_counts(counts.sum(0)).tolist(), cider

    def compare(self, candidates: Sequence[Words]) -> tuple[np.ndarray, np.ndarray]:
        """For each image, the counts that `bleu_from_counts` needs, and its CIDEr-D."""
        images, image = self.references.images, self.references.image
        if len(candidates) != images:
            raise ValueError(f"{len(candidates)} candidates for {images} images")
        tokens, lengths = _Tokens(candidates), self.references.lengths
        vectors = self._tf_idf(tokens, np.arange(images))
        matches, cosines = zip(*map(self._overlap, range(_ORDERS), vectors), strict=True)

        guesses = [np.maximum(tokens.lengths - n, 0) for n in range(_ORDERS)]
        # The reference closest in length, and the shorter of two that are equally close.
        base = lengths.max() + 1
        ranks = np.abs(lengths - tokens.lengths[image]) * base + lengths
        closest = np.minimum.reduceat(ranks, image.searchsorted(np.arange(images))) % base

        # For its penalty, pycocoevalcap takes a sentence's length from its bigrams.
        gap = guesses[1][image] - np.maximum(lengths - 1, 0)
        similarity = np.mean(cosines, axis=0) * np.exp(-(gap**2) / (2 * _SIGMA**2))
        cider = 10 * np.bincount(image, similarity) / np.bincount(image)
        return np.stack([*matches, *guesses, closest], axis=1), cider

    def typicality(self) -> np.ndarray:
        """Each reference's summed cosine with those of all other images, in linear time.

        That is its CIDEr on those images, but for the clipping and the penalty on length.
        """
        image = self.references.image
        totals = np.zeros(len(image))
        for key, sentence, counts, weight, norms in self._vectors:
            unit = counts * weight / np.where(norms > 0, norms, 1)[sentence]
            share = unit / np.bincount(image)[image[sentence]]
            _, ngram = np.unique(key - image[sentence], return_inverse=True)
            _, in_image = np.unique(key, return_inverse=True)
            elsewhere = np.bincount(ngram, share)[ngram] - np.bincount(in_image, share)[in_image]
            totals += np.bincount(sentence, unit * elsewhere, len(image))
        return totals

    def _tf_idf(self, tokens: _Tokens, image: np.ndarray) -> Iterator[_Vectors]:
        for n, ngrams in enumerate(tokens.ngrams()):
            hashes, sentence, count = _count(*ngrams)
            weight = self._weights(n, hashes)
            norms = np.sqrt(np.bincount(sentence, (count * weight) ** 2, len(image)))
            yield _Vectors(hashes + image[sentence], sentence, count, weight, norms)

    def _overlap(self, n: int, candidates: _Vectors) -> tuple[np.ndarray, np.ndarray]:
        """BLEU's clipped matches by image, and CIDEr-D's clipped cosine with each reference."""
        references, image = self._vectors[n], self.references.image
        places, found = self._joins[n](candidates.key)
        shared = np.minimum(candidates.counts[places], references.counts[found])
        matches = np.zeros(len(candidates.key), np.int64)
        np.maximum.at(matches, places, shared)

        products = shared * references.counts[found] * references.weight[found] ** 2
        dots = np.bincount(references.sentence[found], products, len(image))
        norms = candidates.norms[image] * references.norms
        cosines = dots / np.where(norms > 0, norms, 1)
        return np.bincount(candidates.sentence, matches, self.references.images), cosines


def bleu_from_counts(sums: np.ndarray) -> np.ndarray:
    """[..., matches and n-grams of each order, and the references' length] -> [..., 4]."""
    matches, guesses, closest = np.split(sums, [_ORDERS, 2 * _ORDERS], axis=-1)
    precisions = (matches + _TINY) / (guesses + _SMALL)
    means = np.cumprod(precisions, axis=-1) ** (1 / np.arange(1, _ORDERS + 1))
    ratio = (guesses[..., :1] + _TINY) / (closest + _SMALL)
    return np.asarray(means * np.exp(np.minimum(1 - 1 / ratio, 0)))


class RougeIndex:
    """ROUGE-L. Longest common subsequences are found bit-parallel, for all references at once."""

    def __init__(self, references: FlatReferences) -> None:
        self._image, self._lengths = references.image, references.lengths
        keys = references.hashes + self._image[references.sentence]
        self._keys, key = np.unique(keys, return_inverse=True)
        self._join = _Join(self._keys)
        # Each step takes the next word of every reference.
        place = references.places()
        by_place = np.split(place.argsort(kind="stable"), np.bincount(place).cumsum()[:-1])
        self._steps = [(references.sentence[words], key[words]) for words in by_place]

    def score(self, candidates: Sequence[Words]) -> np.ndarray:
        """Each image's ROUGE-L."""
        tokens = _Tokens(candidates)
        bits = max(int(tokens.lengths.max()), 64)
        kind = np.uint64 if bits == 64 else object  # Python's integers have any width.
        keys = tokens.hashes + tokens.sentence
        by_key = keys.argsort()
        words, found = self._join(keys[by_key])
        # For each word of an image's references, a bit at each place where the candidate has it.
        masks = np.zeros(len(self._keys), kind)
        np.add.at(masks, found, 1 << tokens.places()[by_key[words]].astype(kind))

        ones = (1 << bits) - 1
        # One integer holds a row of the usual LCS table: a zero bit is where its value rises.
        rows = np.full(len(self._image), ones, kind)
        for sentence, key in self._steps:
            row = rows[sentence]
            matched = row & masks[key]
            rows[sentence] = ((row + matched) | (row - matched)) & ones
        common = bits - np.bitwise_count(rows).astype(np.int64)

        precision, recall = np.zeros((2, len(candidates)))
        np.maximum.at(precision, self._image, common / np.maximum(tokens.lengths, 1)[self._image])
        np.maximum.at(recall, self._image, common / np.maximum(self._lengths, 1))
        below = recall + _BETA**2 * precision
        return (1 + _BETA**2) * precision * recall / np.where(below > 0, below, 1)


def score_in_parts(candidates: Sequence[Words], references: References) -> list[np.ndarray]:
    """Each image's BLEU counts, CIDEr-D and ROUGE-L, with few images indexed at a time.

    They go by length, since one long candidate widens ROUGE-L's integers for its whole part.
    """
    weights, parts = NgramWeights(references), []
    by_length = np.argsort(list(map(len, candidates)), kind="stable")
    for start in range(0, len(by_length), _IMAGES_AT_ONCE):
        images = by_length[start : start + _IMAGES_AT_ONCE]
        generated = [candidates[n] for n in images]
        index = NgramIndex([references[n] for n in images], weights)
        parts.append((*index.compare(generated), RougeIndex(index.references).score(generated)))
    return [np.concatenate(scores)[by_length.argsort()] for scores in zip(*parts, strict=True)]


class PairIndex:
    """Pairs, the F-score of attribute-object pairs such as (red, shirt), stands in for SPICE's.

    It finds them without parsing, by what it learns from the references' parses. So it judges a
    flat model and a skeleton model alike, in any language that has a parser.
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
