"""What a model's CIDEr is held against: a caption that ignores the image, and people.

Every comparison is paired: both sides caption the same images, and meet the same references.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from raycap.metrics.coco_eval import bootstrap_scores, confidence_interval, mean_counts
from raycap.metrics.scorer import NgramIndex, References, Words
from raycap.text.tokens import normalise

_SHORTLIST = 100
_MOST_IMAGES_FOR_PEOPLE, _MOST_TURNS = 2000, 5


def blind_caption(references: Sequence[Sequence[str]]) -> str:
    """Of these images' captions, the one with the highest CIDEr on all the other images.

    Scoring every caption on every image would take quadratic time, so only a shortlist is scored.
    """
    texts = [text for group in references for text in group]
    index = NgramIndex([list(map(normalise, group)) for group in references])
    image_of: dict[str, int] = {}
    for place in np.argsort(-index.typicality(), kind="stable"):
        image_of.setdefault(texts[place], index.references.image[place])

    def merit(text: str) -> float:
        _, ciders = index.compare([normalise(text)] * len(references))
        return float(ciders.sum() - ciders[image_of[text]])

    return max(list(image_of)[:_SHORTLIST], key=merit)


def paired(model: np.ndarray, baseline: np.ndarray) -> dict[str, Any]:
    """From each image's CIDEr: both means, and the 95% interval of the model's lead."""
    leads = bootstrap_scores({"lead": mean_counts(model - baseline)})["lead"]
    return {
        "images": len(model),
        "model": float(model.mean()),
        "baseline": float(baseline.mean()),
        "interval": list(confidence_interval(leads)),
    }


def against_people(captions: Sequence[Words], references: References) -> dict[str, Any] | None:
    """Each reference in turn stands for a person's caption. None without several references.

    The model is scored without that reference too, since the number of references moves CIDEr.
    """
    images = [image for image, group in enumerate(references) if len(group) > 1]
    if len(images) < 2:  # CIDEr is 0 for a single image.
        return None
    images = images[:: math.ceil(len(images) / _MOST_IMAGES_FOR_PEOPLE)]
    groups = [references[image] for image in images]
    turns = min(max(map(len, groups)), _MOST_TURNS)
    model, people = np.zeros((2, len(images)))
    for turn in range(turns):
        others = [list(group) for group in groups]
        held_out = [group.pop(turn % len(group)) for group in others]
        index = NgramIndex(others)
        people += index.compare(held_out)[1]
        model += index.compare([captions[image] for image in images])[1]
    return paired(model / turns, people / turns)
