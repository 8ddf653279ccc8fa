"""The whole run, as a Ray job. It takes the arguments of `raycap run`."""

from raycap.cli import main

main("run")
