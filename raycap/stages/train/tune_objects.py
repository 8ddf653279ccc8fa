"""Tune's own domains, searchers and schedulers, as `raycap.run` takes them.

Tune takes seconds to import, and a run that was given none of its objects does not import it here.
"""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from raycap.config import Config
from raycap.config.search import Choices, is_integer_setting
from raycap.errors import RaycapError, first_line
from raycap.recipes import changed
from raycap.runtime.internals import mode_of

METRIC, MODE = "score", "max"
_SPACE = "search.space."


@dataclass(frozen=True)
class TuneObjects:
    """Tune's objects cannot be stored, so a run's config has a description of each domain."""

    domains: dict[str, Any] = field(default_factory=dict)  # By their setting's dotted name.
    searcher: Any = None
    scheduler: Any = None

    @classmethod
    def take_from(
        cls, settings: Mapping[str, Any], searcher: Any, scheduler: Any
    ) -> tuple[Self, dict[str, Any]]:
        """Also returns the other settings. A domain stands in `search.space`, or for a setting."""
        domains: dict[str, Any] = {}
        others = _without_domains("", settings, domains)
        others |= {_SPACE + name: {"domain": _describe(x)} for name, x in domains.items()}
        return cls(domains, searcher, scheduler), others

    def check(self, config: Config) -> None:
        """Fail on what can be known before any trial."""
        for name, domain in self.domains.items():
            for value in _extremes(domain):
                changed(config, {name: value}, "search.space")
        for kind, given in {"searcher": self.searcher, "scheduler": self.scheduler}.items():
            if given is not None:
                _check_algorithm(kind, given, config)
        if self.searcher and any(map(_is_grid, self.domains.values())):
            raise RaycapError("searcher: it cannot draw from a grid_search. Use tune.choice.")

    def space(self, config: Config) -> dict[str, Any]:
        """All of `search.space` as Tune's domains, which is how a searcher takes it."""
        listed = config.search.space.items()
        return {k: self.domains[k] if x.domain else _as_domain(config, k, x) for k, x in listed}

    def check_can_search(self, config: Config) -> None:
        """Only a search that has not finished needs this."""
        for name, choices in config.search.space.items():
            if choices.domain and name not in self.domains:
                raise RaycapError(
                    f"search.space: {name} is a domain of Tune's, {choices.domain}, which only "
                    "Python can give. Call raycap.run with it."
                )
        if not self.searcher:
            return
        try:  # On a copy, as a searcher takes a space only once.
            takes = copy.deepcopy(self.searcher).set_search_properties(
                METRIC, MODE, self.space(config)
            )
        except ValueError as error:
            raise RaycapError(f"searcher: {first_line(error)}") from error
        if not takes:
            raise RaycapError(
                "searcher: it has a space already, its own or an earlier search's. Make a new one "
                "without a space. A resumed search tells it of the earlier trials."
            )


def _as_domain(config: Config, name: str, choices: Choices) -> Any:
    from ray import tune

    if choices.values:
        return tune.choice(choices.values)
    low, high = choices.extremes
    if is_integer_setting(name, config.model):
        kind = tune.randint if choices.uniform else tune.lograndint
        return kind(round(low), round(high) + 1)
    return (tune.uniform if choices.uniform else tune.loguniform)(low, high)


def _without_domains(name: str, value: Any, domains: dict[str, Any]) -> Any:
    """Moves the domains of nested settings into `domains`. For decoding they become lists."""
    if isinstance(value, list | tuple) and name == "train.phases":
        return [_without_domains(f"{name}.{n}", x, domains) for n, x in enumerate(value)]
    if not isinstance(value, Mapping):
        return value
    others = {}
    for key, inner in value.items():
        dotted = f"{name}.{key}".lstrip(".")
        if not (_is_grid(inner) or _is_domain(inner)):
            others[key] = _without_domains(dotted, inner, domains)
        elif not dotted.startswith("tune."):
            domains[dotted.removeprefix(_SPACE)] = inner
        elif (listed := _listed(inner)) is not None:
            others[key] = listed
        else:
            raise RaycapError(f"{dotted}: decoding is tuned on a grid. Give a list of values.")
    return others


def _is_domain(value: Any) -> bool:
    return any(kind.__module__ == "ray.tune.search.sample" for kind in type(value).__mro__)


def _is_grid(value: Any) -> bool:
    return isinstance(value, Mapping) and set(value) == {"grid_search"}


def _listed(domain: Any) -> list[Any] | None:
    return list(domain["grid_search"]) if _is_grid(domain) else getattr(domain, "categories", None)


def _extremes(domain: Any) -> list[Any]:
    """Of a range, only the lower end: the upper may be left out, or lie between two steps."""
    lower = getattr(domain, "lower", None)
    if lower is None or math.isinf(lower):
        return _listed(domain) or []
    step = getattr(domain.get_sampler(), "q", None)
    return [math.ceil(lower / step - 1e-9) * step if step else lower]


def _describe(domain: Any) -> str:
    if (listed := _listed(domain)) is not None:
        return f"{'grid_search' if _is_grid(domain) else 'choice'}({listed})"
    if not hasattr(domain, "lower"):
        return "sample_from"
    sampler, parts = domain.get_sampler(), [f"{domain.lower} to {domain.upper}"]
    if hasattr(sampler, "q"):
        parts, sampler = [*parts, f"step {sampler.q}"], sampler.get_sampler()
    if hasattr(sampler, "sd"):
        parts[0] = f"mean {sampler.mean}, deviation {sampler.sd}"
    return f"{type(domain).__name__} {sampler}({', '.join(parts)})"


def _check_algorithm(kind: str, given: Any, config: Config) -> None:
    from ray.tune import schedulers
    from ray.tune.search import Searcher

    if not isinstance(given, Searcher if kind == "searcher" else schedulers.TrialScheduler):
        raise RaycapError(f"{kind}: {given!r} is no {kind} of Ray Tune's.")
    if not config.search.space:
        raise RaycapError(f"{kind}: there is nothing to search. Give `search.space` in settings.")
    if given.metric not in (None, METRIC) or mode_of(given) not in (None, MODE):
        raise RaycapError(
            f"{kind}: leave out its metric and mode. Trials are judged by '{METRIC}', which is "
            "their highest validation train.select_by so far."
        )
    pausing = "HyperBandScheduler", "PopulationBasedTraining", "ResourceChangingScheduler"
    if isinstance(given, tuple(getattr(schedulers, name) for name in pausing)):
        raise RaycapError(
            f"scheduler: {type(given).__name__} clones trials or holds them in step, which "
            "raycap does not support. Use ASHAScheduler or MedianStoppingRule."
        )
