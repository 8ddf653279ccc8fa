"""The batch grows with the training set, and the learning rate and warm-up with the batch.

A recipe's rates suit its own batch. With millions of images that batch would leave a GPU idle,
and its gradients would be noisier than they need be. Self-critical phases get fewer epochs.
"""

import math
from collections.abc import Collection
from typing import Any

from raycap.config import Config, Phase
from raycap.progress import describe_settings

_BATCH_SIZE = "train.batch_size"
_LEAST_STEPS_AN_EPOCH = 256
_MOST_GROWTH = 32
# Adam moves each weight by about its rate, however large the batch, so LSTMs diverge beyond this.
_HIGHEST_ADAM_RATE = 6e-3
_WARMUP_STEPS_PER_GROWTH = 16
_MOST_WARMUP = 0.1  # Of a phase.
# In all epochs of a self-critical phase. The host scores each sample, and a GPU waits for that.
_MOST_REWARDED_IMAGES = 500_000


def fewer_reward_epochs(
    config: Config, images: int, given: Collection[str]
) -> tuple[dict[str, Any], str]:
    """The shorter self-critical phases for that many training images, and the reason.

    Phases that the user wrote, and epochs that the user set, are left alone.
    """
    most = _MOST_REWARDED_IMAGES // max(images, 1)
    changes: dict[str, Any] = {}
    for number, phase in enumerate(config.train.phases):
        epochs, objective = (f"train.phases.{number}.{name}" for name in ("epochs", "objective"))
        is_the_users = epochs in given or objective in given
        if phase.is_self_critical and phase.epochs > most and not is_the_users:
            changes[epochs] = most
    reason = f"To bound its self-critical training, this run has {describe_settings(changes)}."
    return changes, reason if changes else ""


def changes_for_size(
    config: Config, images: int, given: Collection[str]
) -> tuple[dict[str, Any], str]:
    """The settings that follow from that many training images, by dotted name, and the reason.

    Settings that the user gave or searches over are left alone.
    """
    fixed = {*given, *config.search.space}
    base = config.train.images_per_step(images)
    batch = min(_largest_useful_batch(images), _MOST_GROWTH * base)
    if batch <= base or (_BATCH_SIZE in fixed and _is_stated(config)):
        return {}, ""
    changes: dict[str, Any] = {}
    for number, phase in enumerate(config.train.phases):
        scaled = _scaled(phase, batch / base, math.ceil(images / batch)) if phase.epochs else {}
        changes |= {f"train.phases.{number}.{name}": value for name, value in scaled.items()}
    changes = {name: value for name, value in changes.items() if name not in fixed}
    first = config.train.phases[0]
    rate = changes.get("train.phases.0.learning_rate", first.learning_rate)
    warmup = changes.get("train.phases.0.warmup", first.warmup)
    reason = (
        f"With {images:,} training images, the batch is {batch:,} instead of {base}. To match, "
        f"phase '{first.name}' has a learning rate of {rate:g} and {warmup:g} epochs of warm-up. "
        f"--set {_BATCH_SIZE}={base} keeps the recipe's values."
    )
    return {_BATCH_SIZE: batch} | changes, reason


def _is_stated(config: Config) -> bool:
    """`train.batch_size: null` asks raycap to choose."""
    return config.train.batch_size is not None or _BATCH_SIZE in config.search.space


def _largest_useful_batch(images: int) -> int:
    """A power of two. Beyond about √images, a larger batch saves few steps and costs quality."""
    most = max(min(math.isqrt(images), images // _LEAST_STEPS_AN_EPOCH), 1)
    return 1 << (most.bit_length() - 1)


def _scaled(phase: Phase, growth: float, steps_an_epoch: int) -> dict[str, float]:
    """SGD's rate grows as the batch does, and an adaptive optimiser's as its square root."""
    factor = growth if phase.optimizer == "sgd" else math.sqrt(growth)
    if phase.optimizer == "adam":
        factor = min(factor, max(_HIGHEST_ADAM_RATE / phase.learning_rate, 1))
    warmup = min(_WARMUP_STEPS_PER_GROWTH * growth / steps_an_epoch, _MOST_WARMUP * phase.epochs)
    scaled = {"learning_rate": factor * phase.learning_rate, "warmup": max(warmup, phase.warmup)}
    if phase.tunes_encoder:
        scaled["encoder_learning_rate"] = factor * phase.encoder_learning_rate
    return {name: float(f"{value:.2g}") for name, value in scaled.items()}
