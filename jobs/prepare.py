"""Parsing and encoding, as a Ray job. It takes the arguments of `raycap prepare`."""

from raycap.cli import main

main("prepare")
