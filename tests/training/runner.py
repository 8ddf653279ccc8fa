"""The loop in this process, without Ray."""

import torch

from raycap.training import loop
from raycap.training.feed import read_locally


class Killed(Exception):
    pass


class StepCounter:
    def __init__(self, kill_after=None):
        self.steps, self.kill_after = 0, kill_after

    def on_step_end(self, phase, state, values):
        self.steps += 1
        if self.steps == self.kill_after:
            raise Killed

    def on_epoch_end(self, phase, state, speed):
        pass


def run(training, kill_after=None):
    """Train the first round, and return the number of steps that this took."""
    watcher = StepCounter(kill_after)
    loop.train(training, training.rounds()[0], torch.device("cpu"), read_locally, watcher)
    return watcher.steps
