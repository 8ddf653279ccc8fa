"""How well confidence tells good captions from bad ones."""

from typing import Any

import numpy as np

_FIFTHS, _STEPS = 5, 20
MIN_IMAGES = 10


def quality_by_confidence(confidences: np.ndarray, ciders: np.ndarray) -> dict[str, Any]:
    """`fifths` and `kept` both begin with the most confident captions."""
    order, median = np.argsort(-confidences, kind="stable"), np.median(ciders)
    fifths = [
        {
            "confidence": float(confidences[rows].mean()),
            "CIDEr": float(ciders[rows].mean()),
            "above_median": float((ciders[rows] > median).mean()),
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
