"""How the tokens' cross-entropies are weighted, in every family."""

import numpy as np
import torch
from torch import Tensor

from raycap.models.devices import to_device

_UNLIKELY = 7.0  # The cross-entropy of a token with a probability of about one in a thousand.


def weighted_sum(losses: Tensor, weights: np.ndarray) -> Tensor:
    """Of the tokens' losses. A negative weight stops pushing a token down once that is unlikely.

    A sample can hold such tokens: an end that a length limit forced, or the best of those that the
    search allows. Their loss has no upper bound and its gradient never fades, so self-critical
    training would run away with them.
    """
    on_device = to_device(weights, losses.device)
    return (torch.where(on_device < 0, losses.clamp(max=_UNLIKELY), losses) * on_device).sum()
