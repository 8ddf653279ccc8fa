"""Search a run's beam sizes and γ again, as a Ray job. It takes the arguments of `raycap tune`."""

from raycap.cli import main

main("tune")
