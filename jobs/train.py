"""Prepare and train, as a Ray job. It takes the arguments of `raycap train`."""

from raycap.cli import main

main("train")
