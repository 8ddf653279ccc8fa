"""How much of some captions is made of words that are too rare to learn."""

from collections.abc import Mapping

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
