# MOVED
from raycap.web.dials import MeasuredDials, load_dials, save_dials  # noqa: F401


def tuned_names(tuning: dict | None, settings) -> list[str]:
    """The settings that have the value which won in `tune/results.json`."""
    best = (tuning or {}).get("best", {})
    return [name for name, value in settings if name in best and best[name] == value]
