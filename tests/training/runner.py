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

    def validated(self, phase, position):
        pass


def run(training, kill_after=None):
    """Train the first round, and return the number of steps that this took."""

    def feed(stretches, read):
        return (batch for stretch in stretches for batch in read(stretch))

    watcher = Watcher(kill_after)
    loop.train(training, training.rounds()[0], torch.device("cpu"), feed, watcher)
    return watcher.steps
