"""Holding a family's captions to the constraints. Those that already meet them stay as they are."""

from collections.abc import Callable, Iterable

from raycap.config import DecodeConfig
from raycap.models.generation.constraints import Constraints
from raycap.models.outputs import Hypothesis, as_asked, best_first

Ranked = tuple[Hypothesis, float]  # With its rank in a constrained search.


def shown(caption: Hypothesis, settings: DecodeConfig) -> str:
    return as_asked([caption], settings)[0].text


def enforce(
    constraints: Constraints,
    unconstrained: list[list[Hypothesis]],
    search: Callable[[int, int], Iterable[Ranked]],
    count: int,
) -> list[list[Hypothesis]]:
    """`search(image, count)` is run for the images with a caption that breaks a constraint."""
    settings = constraints.settings

    def allowed(caption: Hypothesis) -> bool:
        return constraints.allow(shown(caption, settings))

    def searched(image: int, count: int) -> list[Hypothesis]:
        ranked = sorted(search(image, count), key=lambda pair: -pair[1])
        found = [caption for caption, _ in ranked if allowed(caption)]
        # One that ranks below the best but scores above it ends abruptly.
        return [caption for caption in found if caption.score <= found[0].score]

    results = []
    for image, captions in enumerate(unconstrained):
        kept = list(filter(allowed, captions))
        if settings.top_p:
            kept += [x for _ in captions[len(kept) :] for x in searched(image, 1)[:1]]
            kept = (kept * count)[:count]  # A search may fail where another did not.
        elif len(kept) < len(captions):
            distinct: dict[str, Hypothesis] = {}
            for caption in [*kept, *searched(image, count)]:
                distinct.setdefault(shown(caption, settings), caption)
            kept = best_first(list(distinct.values())[:count])
        if not kept:
            raise constraints.not_met()
        results.append(kept)
    return results
