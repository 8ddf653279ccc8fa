"""The loop in this process, without Ray."""

import torch

from raycap.training import loop


class Killed(Exception):
    pass


class Watcher:
    def __init__(self, kill_after=None):
        self.steps, self.kill_after = 0, kill_after

    def stepped(self, phase, position, values):
        self.steps += 1
        if self.steps == self.kill_after:
            raise Killed

    def validated(self, phase, position, pace):
        pass


def run(training, kill_after=None):
    """Train the first round, and return the number of steps that this took."""
    watcher = Watcher(kill_after)
    loop.train(training, training.rounds()[0], torch.device("cpu"), loop.read_here, watcher)
    return watcher.steps
