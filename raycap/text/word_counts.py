"""What the counts of some captions' words show.

Whether too many are rare, whether they are English, and how often each is a skeleton word or an
attribute.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Self

from raycap.text.lexicon import ARTICLES, AUXILIARIES, CONJUNCTIONS, DETERMINERS, PREPOSITIONS

_ENGLISH = "the and of with is are on at to for from his her their by an while"
# Words that are also English, such as "a", "in", "die" and "no", are left out.
_FOREIGN = """
    der das ein eine einem einen einer eines und mit auf im ist sind von dem den zwei vor zu
    el la los las un una unos unas y en con de del por para que sobre su dos al se está
    le les une des du et dans sur avec est deux au aux à
    um uma os em com na da e ao dois duas il di che gli della nel sul
    een het op met voor och på med ett og w z dengan yang dan bir ve
"""
_ENGLISH_WORDS, _FOREIGN_WORDS = frozenset(_ENGLISH.split()), frozenset(_FOREIGN.split())
# Words that say little, and so may recur in a caption.
FUNCTION_WORDS = frozenset(
    {*_ENGLISH_WORDS, *_FOREIGN_WORDS, "'s", "die"}
    | DETERMINERS
    | PREPOSITIONS
    | CONJUNCTIONS
    | AUXILIARIES
)
_MIN_WORDS = 20
# Warn above this out-of-vocabulary rate. Captions of a few hundred photos stay well below it.
_MAX_OOV_RATE = 0.4
# Captions in other languages share a few short words with English. Lists of names and tags more.
_LEAST_ENGLISH = 0.35
# French shares "un", "la" and "de" with its neighbours, but not these.
_FRENCH_WORDS = ("le", "une", "du", "et", "dans", "sur", "avec", "est", "deux", "au", "aux")
_LEAST_FRENCH = 0.05

SHIPPED_ROLES = Path(__file__).with_name("model") / "english-roles.tsv"
_PRIOR_WEIGHT = 2  # The shipped share counts as this many uses of a word.
_MOST_WORDS = 30_000

Counts = Mapping[str, Mapping[str, int]]  # Of "skeleton" and of "attributes".


def coverage(counts: Mapping[str, int], threshold: int) -> dict[str, float]:
    unknown = sum(count for count in counts.values() if count < threshold)
    return {
        "threshold": threshold,
        "words": len(counts),
        "kept": sum(count >= threshold for count in counts.values()),
        "unknown_share": round(unknown / max(sum(counts.values()), 1), 4),
    }


def unknown_warning(counts: Mapping[str, int], threshold: int) -> str | None:
    share = coverage(counts, threshold)["unknown_share"]
    if share < _MAX_OOV_RATE:
        return None
    return (
        f"At text.skeleton_threshold={threshold}, {share:.0%} of the words in the training "
        "captions are unknown to the vocabulary. Lower the threshold, or add data."
    )


def looks_english(words: Sequence[str]) -> bool:
    """Whether one caption does. It may well name a café."""
    return sum(map(_is_foreign, words)) <= sum(word in _ENGLISH_WORDS for word in words)


def _is_foreign(word: str) -> bool:
    return word in _FOREIGN_WORDS or any(c.isalpha() and not c.isascii() for c in word)


def english_warning(word_counts: Mapping[str, int]) -> str | None:
    """Terse English has no function words, so this needs another language's words or letters."""
    total = sum(n for word, n in word_counts.items() if any(map(str.isalpha, word)))
    english = sum(n for word, n in word_counts.items() if word in _ENGLISH_WORDS)
    foreign = sum(n for word, n in word_counts.items() if _is_foreign(word))
    if total < _MIN_WORDS or foreign < 0.1 * total or foreign <= 2 * english:
        return None
    return (
        f"The captions do not look English: {foreign / total:.0%} of their words are foreign "
        "function words or have letters beyond a-z. The default parser knows only English, so "
        "its skeletons would be wrong. Use `--recipe flat` or `--recipe vlm`, which need no "
        "parser, or stanza with text.language."
    )


def is_english(counts: Counts) -> bool:
    words = Counter({w: n for w, n in _all_words(counts).items() if any(map(str.isalpha, w))})
    known = sum(n for word, n in words.items() if word in _attribute_shares() or word in ARTICLES)
    return known >= _LEAST_ENGLISH * words.total() and not english_warning(words)


def is_french(counts: Counts) -> bool:
    words = _all_words(counts)
    return sum(words[word] for word in _FRENCH_WORDS) > _LEAST_FRENCH * words.total()


@dataclass(frozen=True)
class WordRoles:
    """How often each word is a skeleton word or an attribute, whatever its sentence."""

    words: dict[str, list[float]]  # Uses as a skeleton word, and as an attribute.
    english: bool

    @classmethod
    def shipped(cls) -> Self:
        return cls.of_captions({"skeleton": {}, "attributes": {}}, flat=False)

    @classmethod
    def of_captions(cls, counts: Counts, flat: bool) -> Self:
        """With `flat`, every word is a skeleton word. Articles have no role: "a" adds nothing."""
        english = is_english(counts)
        words = {}
        if english:
            for word, share in _attribute_shares().items():
                words[word] = [round(_PRIOR_WEIGHT * x, 2) for x in (1 - share, share)]
        for word, _ in _all_words(counts).most_common(_MOST_WORDS):
            if word[0].isalnum() and not (english and word in ARTICLES):
                uses = [counts[part].get(word, 0) for part in ("skeleton", "attributes")]
                words[word] = [a + b for a, b in zip(words.get(word, (0, 0)), uses, strict=True)]
        return cls({word: [sum(x), 0] for word, x in words.items()} if flat else words, english)


def is_mostly_attribute(word: str) -> bool:
    """Whether English captions use it mostly before a noun, as they do an adjective."""
    return _attribute_shares().get(word, 0) > 0.5


def _all_words(counts: Counts) -> Counter[str]:
    return Counter(counts["skeleton"]) + Counter(counts["attributes"])


@cache
def _attribute_shares() -> dict[str, float]:
    rows = (line.split("\t") for line in SHIPPED_ROLES.read_text("utf-8").splitlines())
    return {word: float(share) for word, share in rows}
