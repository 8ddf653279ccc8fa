"""Holding the decoding search to a mean caption length, which its grid may not reach."""

from typing import Any

import numpy as np

from raycap.config import Dial, TuneConfig

Row = dict[str, Any]


def of_wanted_length(trials: list[Row], config: TuneConfig) -> list[Row]:
    return [row for row in trials if abs(row["words"] - config.words) <= config.words_within]


def towards_length(trials: list[Row], config: TuneConfig, dials: dict[str, Dial]) -> TuneConfig:
    """A small grid: between the nearest trials on either side, or else beyond the nearest one."""
    wanted = config.words
    assert wanted
    # Of equally near ones, the one furthest along: a dial may have had no effect so far.
    by_nearness = sorted(
        trials,
        key=lambda row: (
            abs(row["words"] - wanted),
            np.sign(row["words"] - wanted) * sum(row.get(dial, 0) for dial in dials),
        ),
    )
    nearest = by_nearness[0]
    direction = np.sign(wanted - nearest["words"])
    across = next((row for row in by_nearness if (row["words"] - wanted) * direction > 0), None)
    grid = {name: [nearest[name]] for name in config.grid(nearest.keys() - {"words"})}
    for dial in dials.keys() & nearest.keys():
        low, high = dials[dial].limits
        end = across[dial] if across else nearest[dial] + direction * min(2, (high - low) / 4)
        steps = np.linspace(nearest[dial], end, 5 if across else 4)[1:4]
        grid[dial] = steps.clip(low, high).round(3).tolist()
    return config.model_copy(update=grid)
