"""Tune's own domains, searchers and schedulers, as `raycap.run` takes them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from raycap.config import Config
from raycap.errors import RaycapError
from raycap.recipes import changed

METRIC, MODE = "score", "max"
_SPACE = "search.space."


@dataclass(frozen=True)
class TuneObjects:
    """They cannot be stored. A run's config.yaml has a description of each domain instead."""

    domains: dict[str, Any] = field(default_factory=dict)  # By their setting's dotted name.
    searcher: Any = None
    scheduler: Any = None

    @classmethod
    def take_from(
        cls, settings: Mapping[str, Any], searcher: Any, scheduler: Any
    ) -> tuple[Self, dict[str, Any]]:
        """With the other settings. A domain may stand in `search.space`, or for a setting."""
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

    def require_domains(self, config: Config) -> None:
        for name, choices in config.search.space.items():
            if choices.domain and name not in self.domains:
                raise RaycapError(
                    f"search.space: {name} is a domain of Tune's, {choices.domain}, which only "
                    "Python can give. Call raycap.run with it."
                )


def _without_domains(name: str, value: Any, domains: dict[str, Any]) -> Any:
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
    """Without importing Tune, which takes seconds and which a finished run does not need."""
    return any(kind.__module__ == "ray.tune.search.sample" for kind in type(value).__mro__)


def _is_grid(value: Any) -> bool:
    return isinstance(value, Mapping) and set(value) == {"grid_search"}


def _listed(domain: Any) -> list[Any] | None:
    return list(domain["grid_search"]) if _is_grid(domain) else getattr(domain, "categories", None)


def _extremes(domain: Any) -> list[Any]:
    from ray.tune.search.sample import Float, Integer

    if isinstance(domain, Integer):
        return [domain.lower, domain.upper - 1]
    if isinstance(domain, Float):  # Its upper end is left out, and a normal one has no ends.
        inside = domain.lower + 0.999 * (domain.upper - domain.lower)
        return [domain.lower, inside] if abs(inside) < float("inf") else []
    return _listed(domain) or []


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
    metric, mode = given.metric, getattr(given, "mode", getattr(given, "_mode", None))
    if metric not in (None, METRIC) or mode not in (None, MODE):
        raise RaycapError(
            f"{kind}: leave out its metric and mode. Trials are judged by '{METRIC}', which is "
            "their highest validation train.select_by so far."
        )
    pausing = "HyperBandScheduler", "PopulationBasedTraining", "ResourceChangingScheduler"
    if isinstance(given, tuple(getattr(schedulers, name) for name in pausing)):
        raise RaycapError(
            f"scheduler: {type(given).__name__} pauses or clones trials, which raycap's do not "
            "support. Use one that stops them, such as ASHAScheduler or MedianStoppingRule."
        )
