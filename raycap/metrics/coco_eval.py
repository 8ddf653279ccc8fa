"""The scores of a test set: COCO's metrics, tagged objects, quality by confidence, and intervals.

Each score is a function of per-image counts summed over the images, so resampling is a matmul.
If a Java scorer cannot run, that is recorded and the rest go on.
"""

import contextlib
import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from raycap.errors import RaycapError
from raycap.jvm import JavaTimeout
from raycap.metrics import java_tools
from raycap.metrics.scorer import bleu_from_counts, score_in_parts
from raycap.text.lexicon import plural
from raycap.text.tokens import NORMALISER_VERSION, ends_badly, normalise
from raycap.text.word_counts import english_warning

METRICS = ("Bleu_1", "Bleu_2", "Bleu_3", "Bleu_4", "METEOR", "ROUGE_L", "CIDEr", "SPICE")
JAVA_TOOLS = ("PTB", "METEOR", "SPICE")
_ENGLISH_TOOLS = ("METEOR", "SPICE")
_NOT_ENGLISH = "The references are not English, which is all that METEOR and SPICE know."
RESAMPLES = 2000
_RESAMPLES_AT_ONCE = 100
MIN_IMAGES = 10  # For `quality_by_confidence`.
_FIFTHS, _STEPS = 5, 20
# SketchyScene tags them all "people", and asks its writers for the more exact word.
_PEOPLE = ("people", "person", "man", "woman", "boy", "girl", "child", "kid", "lady", "baby")

# By a score's full name, such as test.CIDEr: [images, counts]. BLEU's four share test.Bleu.
Counts = dict[str, np.ndarray]


@dataclass
class MetricResults:
    """Scores by section: `test`, `without_a`, `spice` and `captions`."""

    tokenizer: str = f"raycap-{NORMALISER_VERSION}"
    scores: dict[str, float | None] = field(default_factory=dict)  # By section.name.
    counts: Counts = field(default_factory=dict)
    missing: dict[str, str] = field(default_factory=dict)  # Why each failed tool could not run.
    # The captions and their references, in the tokenizer's words.
    words: tuple[list[list[str]], list[list[list[str]]]] = ([], [])

    @property
    def ciders(self) -> np.ndarray:
        """Each image's CIDEr."""
        return self.counts["test.CIDEr"][:, 0]

    def add(self, name: str, rows: np.ndarray) -> None:
        self.counts[name] = rows
        for score, value in scores_of(name, rows.sum(0)).items():
            self.scores[score] = None if np.isnan(value) else float(value)

    def section(self, section: str) -> dict[str, float | None]:
        """Its scores, with those of METRICS first."""
        prefix = f"{section}."
        found = {k.removeprefix(prefix): x for k, x in self.scores.items() if k.startswith(prefix)}
        return {name: found[name] for name in (*METRICS, *found) if name in found}

    @contextlib.contextmanager
    def catch_errors(self, tool: str) -> Iterator[None]:
        try:
            yield
        except JavaTimeout as error:
            self.missing[tool] = f"{error} Allow more with evaluate.time_limit or --time-limit."
        except RaycapError as error:
            self.missing[tool] = str(error)


def compute_metrics(
    candidates: Sequence[str],
    references: Sequence[Sequence[str]],
    tools: Collection[str] = JAVA_TOOLS,
    time_limit: float | None = None,
    without_a: bool = True,
    language: str = "auto",
) -> MetricResults:
    """`time_limit` is for each tool. By default it is ten minutes and a second for each caption.

    Scores for English alone are left out if `language` names another, or the references show one.
    """
    results = MetricResults()
    seconds = time_limit or 600 + len(candidates) + sum(map(len, references))
    texts = [*candidates, *itertools.chain.from_iterable(references)]
    words: Iterator[list[str]] = map(normalise, texts)
    # The references decide, so that all models of one dataset are scored on the same tokens.
    if "PTB" in tools and java_tools.suits_ptb(texts[len(candidates) :]):
        with results.catch_errors("PTB"):
            words = iter(java_tools.ptb_tokenize(texts, seconds))
            results.tokenizer = "PTB"
    generated = list(itertools.islice(words, len(candidates)))
    expected = [list(itertools.islice(words, len(group))) for group in references]
    results.words = generated, expected
    corpora = {"test": results.words}
    vocabulary = Counter(word for group in expected for text in group for word in text)
    is_english = language in ("auto", "en") and not english_warning(vocabulary)
    if not is_english:
        results.missing |= {tool: _NOT_ENGLISH for tool in _ENGLISH_TOOLS if tool in tools}
        tools = ()
    if without_a:
        corpora["without_a"] = _without_a(generated), list(map(_without_a, expected))
    for section, corpus in corpora.items():
        bleu, cider, rouge = score_in_parts(*corpus)
        results.add(f"{section}.Bleu", bleu)
        results.add(f"{section}.ROUGE_L", mean_counts(rouge))
        results.add(f"{section}.CIDEr", mean_counts(cider))
    if "METEOR" in tools:
        with results.catch_errors("METEOR"):
            # All sections go to one process, which is slow to start.
            all_generated = [words for texts, _ in corpora.values() for words in texts]
            all_expected = [group for _, groups in corpora.values() for group in groups]
            counts = java_tools.meteor_counts(all_generated, all_expected, seconds)
            for section, rows in zip(corpora, np.split(counts, len(corpora)), strict=True):
                results.add(f"{section}.METEOR", rows)
    if "SPICE" in tools:
        with results.catch_errors("SPICE"):
            for name, values in java_tools.compute_spice(generated, expected, seconds).items():
                results.add(f"{'test' if name == 'SPICE' else 'spice'}.{name}", mean_counts(values))
    # Summed over images, these shares count each distinct caption once.
    copies = Counter(candidates)
    results.add("captions.unique", mean_counts([1 / copies[text] for text in candidates]))
    results.add("captions.mean_length", mean_counts(list(map(len, generated))))
    if is_english:
        results.add("captions.bad_endings", mean_counts(list(map(ends_badly, candidates))))
    return results


def _without_a(captions: list[list[str]]) -> list[list[str]]:
    return [[word for word in words if word != "a"] for words in captions]


def mean_counts(values: ArrayLike) -> np.ndarray:
    """Per-image (sum, count) rows for a mean that ignores NaN values."""
    values = np.asarray(values, float)
    return np.stack([np.nan_to_num(values), ~np.isnan(values)], axis=1)


def scores_of(name: str, sums: np.ndarray) -> dict[str, np.ndarray]:
    """Compute the scores called `name` from counts summed over images, [..., counts]."""
    if name.endswith(".Bleu"):
        orders = np.moveaxis(bleu_from_counts(sums), -1, 0)
        return {f"{name}_{order}": values for order, values in enumerate(orders, 1)}
    if name.endswith(".METEOR"):
        return {name: java_tools.meteor_from_counts(sums)}
    return {name: sums[..., 0] / np.where(sums[..., 1] > 0, sums[..., 1], np.nan)}


def bootstrap_scores(counts: Counts) -> dict[str, np.ndarray]:
    """Each score on each resample. Runs on equally many images get the same resamples."""
    images = len(next(iter(counts.values())))
    random = np.random.default_rng(0)
    sums = []
    for _ in range(RESAMPLES // _RESAMPLES_AT_ONCE):
        draws = random.multinomial(images, np.full(images, 1 / images), _RESAMPLES_AT_ONCE)
        weights = draws.astype(float)
        sums.append({name: weights @ rows for name, rows in counts.items()})
    scores: dict[str, np.ndarray] = {}
    for name in counts:
        scores |= scores_of(name, np.concatenate([chunk[name] for chunk in sums]))
    return scores


def confidence_interval(values: np.ndarray) -> tuple[float, float]:
    """The 95% percentile interval."""
    low, high = np.nanpercentile(values, [2.5, 97.5]).tolist()
    return low, high


class TagFinder:
    """Finds known tags in a text, singular or plural. The longest wins: a hot dog is no dog."""

    def __init__(self, tags: Iterable[str]) -> None:
        spelled = {tag: words for tag in sorted(tags) if (words := normalise(tag))}
        # Keyed by the plural, so that singular and plural forms both match.
        self._tag_of = {_in_plural(words): tag for tag, words in spelled.items()}
        if people := next((tag for tag in ("people", "person") if tag in spelled), None):
            self._tag_of = {(plural(word),): people for word in _PEOPLE} | self._tag_of
        self._longest = max(map(len, self._tag_of), default=1)

    def __call__(self, text: str) -> set[str]:
        words = normalise(text)
        found, start = set(), 0
        while start < len(words):
            for end in range(min(start + self._longest, len(words)), start, -1):
                if tag := self._tag_of.get(_in_plural(words[start:end])):
                    found.add(tag)
                    break
            start = end
        return found


def _in_plural(words: list[str]) -> tuple[str, ...]:
    return (*words[:-1], plural(words[-1]))


def tag_counts(
    captions: Sequence[str], tags: Sequence[Collection[str]], known: Iterable[str]
) -> Counts:
    """Images without tags are ignored. Only `known` tags can count as invented (hallucinated)."""
    find = TagFinder(set(known).union(*tags))
    rows = []
    for caption, tagged in zip(captions, tags, strict=True):
        there = set().union(*map(find, tagged))
        said = find(caption) if tagged else set()
        rows.append([len(said & there), len(there), len(said - there), len(said), bool(tagged)])
    counts = np.array(rows, float)
    return {
        "tags.named": counts[:, [0, 1]],
        "tags.invented": counts[:, [2, 3]],
        "tags.named_per_caption": counts[:, [0, 4]],
        "tags.invented_per_caption": counts[:, [2, 4]],
    }


def quality_by_confidence(confidences: np.ndarray, ciders: np.ndarray) -> dict[str, Any]:
    """`fifths` and `kept` both begin with the most confident captions."""
    order = np.argsort(-confidences, kind="stable")
    fifths = [
        {
            "confidence": float(confidences[rows].mean()),
            "CIDEr": float(ciders[rows].mean()),
            "above_median": float((ciders[rows] > np.median(ciders)).mean()),
        }
        for rows in np.array_split(order, _FIFTHS)
    ]
    counts = np.unique(np.ceil(np.arange(1, _STEPS + 1) * len(order) / _STEPS).astype(int))
    kept = [
        {
            "share": count / len(order),
            "min_confidence": float(confidences[order[count - 1]]),
            "CIDEr": float(ciders[order[:count]].mean()),
        }
        for count in counts.tolist()
    ]
    return {"fifths": fifths, "kept": kept}
