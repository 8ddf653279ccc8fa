"""Caption shards, as a Ray job. It takes the arguments of `raycap caption-shards`."""

from raycap.cli import main

main("caption-shards")
