"""How good a model is, in plain words: the one text for the terminal, the report and the card.

It quotes no caption, as the card travels with a model that is shared.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

# With fewer, one lucky caption moves a score, and a bootstrap interval is too narrow.
MIN_TEST_IMAGES = 20

_BASELINES = {
    "blind": "a caption that ignores the image",
    "before": "the model before training",
    "people": "people",
}
_CLAIMS = {
    ("blind", "better"): "The model is better than a caption that ignores the image.",
    ("blind", "level"): (
        "The model is no better than a caption that ignores the image, as far as this test set "
        "can tell."
    ),
    ("blind", "worse"): "The model is worse than a caption that ignores the image.",
    ("before", "better"): "Training improved the model.",
    ("before", "level"): "Training did not improve the model, as far as this test set can tell.",
    ("before", "worse"): "Training made the model worse on the test images.",
    ("people", "better"): "The model scores higher than people do.",
    ("people", "level"): "The model scores as high as people do, as far as this test set can tell.",
    ("people", "worse"): "The model scores lower than people do.",
}
_METHODS = {
    "blind": " That blind caption is the most typical training caption, given to every image.",
    "before": "",
    "people": (
        " Each reference in turn stands for a person's caption, and both sides are scored against "
        "the others, so the model has one reference fewer here. CIDEr favours common wording, so "
        "a model can match people and still make more mistakes."
    ),
}


class Finding(NamedTuple):
    claim: str
    evidence: str
    warns: bool = False
    baseline: str | None = None  # Its key among the `comparisons` of scores.json.

    def __str__(self) -> str:
        return f"{self.claim} {self.evidence}"


def outcome(comparison: Mapping[str, Any]) -> str:
    """`better`, `level` or `worse` for the model, or `unknown` with too few images."""
    low, high = comparison["interval"]
    if comparison["images"] < MIN_TEST_IMAGES:
        return "unknown"
    if low > 0:
        return "better"
    return "worse" if high < 0 else "level"


def verdict(scores: Mapping[str, Any]) -> list[Finding]:
    """From `scores.json`, of any age. For a model without scores, pass only its `start`."""
    return [*_on_the_start(scores.get("start")), *_on_the_test(scores)]


def _on_the_start(start: Mapping[str, Any] | None) -> Iterator[Finding]:
    if not (start and start.get("kept")):
        return
    evidence = (
        f"On {_count(start['images'], 'validation image')}, its {start['metric']} was "
        f"{start['score']:.3f} before training and at best {start['trained']:.3f} after."
    )
    if start["trained"] > start["score"]:
        evidence += " On so few images, a gain of that size can be luck."
    claim = "Training brought no clear gain, so the run kept the model that it started from."
    yield Finding(claim, evidence, warns=True)


def _on_the_test(scores: Mapping[str, Any]) -> Iterator[Finding]:
    if "images" not in scores:
        claim = "The model has not been scored on test images, so its quality is unknown."
        yield Finding(claim, "`raycap evaluate RUN` scores it.", warns=True)
        return
    comparisons = dict(scores.get("comparisons", {}))
    if scores.get("start", {}).get("kept"):  # It would be compared with itself.
        comparisons.pop("before", None)
    if scores["images"] < MIN_TEST_IMAGES:
        yield from _on_too_few(scores["images"], comparisons)
    elif "comparisons" not in scores:
        claim = "These scores were stored without baselines, so they do not tell much alone."
        yield Finding(claim, "`raycap evaluate RUN` adds the comparisons.")
    for baseline, comparison in comparisons.items():
        if (result := comparison["outcome"]) != "unknown":
            low, high = comparison["interval"]
            evidence = (
                f"On {_count(comparison['images'], 'image')} its CIDEr is "
                f"{comparison['model']:.3f}, against {_against(baseline, comparison)}. The "
                f"difference lies between {low:+.3f} and {high:+.3f}, with 95% confidence."
            )
            warns = result != "better" and baseline != "people"
            claim = _claim(baseline, comparisons)
            yield Finding(claim, evidence + _METHODS[baseline], warns, baseline)


def _claim(baseline: str, comparisons: Mapping[str, Any]) -> str:
    result = comparisons[baseline]["outcome"]
    # If an image's references hardly agree, like a title and a description, any model matches them.
    beats_blind = comparisons.get("blind", {}).get("outcome", "better") == "better"
    if baseline == "people" and result != "worse" and not beats_blind:
        return "The comparison with people says little, as the model did not beat a blind caption."
    return _CLAIMS[baseline, result]


def _on_too_few(images: int, comparisons: Mapping[str, Any]) -> Iterator[Finding]:
    claim = "The test set is too small to tell how good the model is."
    evidence = (
        f"It has {_count(images, 'image')}, and a score needs at least {MIN_TEST_IMAGES} to mean "
        "much, so judge the captions by eye."
    )
    blind = comparisons.get("blind")
    if not blind or images == 1:  # CIDEr is 0 for a single image.
        yield Finding(claim, evidence, warns=True)
        return
    others = " and ".join(_against(name, x) for name, x in comparisons.items() if name != "people")
    figures = f"On these few its CIDEr is {blind['model']:.3f}, against {others}."
    if blind["model"] > blind["baseline"]:
        yield Finding(claim, f"{evidence} {figures}", warns=True)
    else:
        yield Finding(claim, evidence, warns=True)
        claim = "The model scored no better than a caption that ignores the image."
        yield Finding(claim, figures, warns=True, baseline="blind")


def _against(baseline: str, comparison: Mapping[str, Any]) -> str:
    return f"{comparison['baseline']:.3f} for {_BASELINES[baseline]}"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
