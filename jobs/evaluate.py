"""Score a run again, as a Ray job. It takes the arguments of `raycap evaluate`."""

from raycap.cli import main

main("evaluate")
