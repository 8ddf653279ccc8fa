"""What the counts of some captions' words show: too many rare words, or another language."""

from collections.abc import Callable, Mapping, Sequence

from raycap.text.lexicon import AUXILIARIES, CONJUNCTIONS, DETERMINERS, PREPOSITIONS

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


def coverage(counts: Mapping[str, int], threshold: int) -> dict[str, float]:
    unknown = sum(count for count in counts.values() if count < threshold)
    return {
        "threshold": threshold,
        "words": len(counts),
        "kept": sum(count >= threshold for count in counts.values()),
        "unknown_share": round(unknown / max(sum(counts.values()), 1), 4),
    }


def unknown_warning(counts: Mapping[str, int], threshold: int) -> str | None:
    if (share := coverage(counts, threshold)["unknown_share"]) < _MAX_OOV_RATE:
        return None
    return (
        f"At text.skeleton_threshold={threshold}, {share:.0%} of the words in the training "
        "captions are unknown to the vocabulary. Lower the threshold, or add data."
    )


def looks_english(words: Sequence[str]) -> bool:
    """For one caption, which may well name a café."""
    return sum(map(_is_foreign, words)) <= sum(word in _ENGLISH_WORDS for word in words)


def _is_foreign(word: str) -> bool:
    return word in _FOREIGN_WORDS or any(c.isalpha() and not c.isascii() for c in word)


def english_warning(word_counts: Mapping[str, int]) -> str | None:
    """Terse English has no function words, so this needs another language's words or letters."""

    def count(test: Callable[[str], bool]) -> int:
        return sum(number for word, number in word_counts.items() if test(word))

    total = count(lambda word: any(map(str.isalpha, word)))
    if total < _MIN_WORDS:
        return None
    english, foreign = count(_ENGLISH_WORDS.__contains__), count(_is_foreign)
    if foreign < 0.1 * total or foreign <= 2 * english:
        return None
    return (
        f"The captions do not look English: {foreign / total:.0%} of their words are foreign "
        "function words or have letters beyond a-z. The default parser knows only English, so "
        "its skeletons would be wrong. Use `--recipe flat` or `--recipe vlm`, which need no "
        "parser, or stanza with text.language."
    )
