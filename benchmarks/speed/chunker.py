"""Captions that the shipped chunker parses in a second of CPU time, from empty caches.

Usage: python -m benchmarks.speed.chunker FILE, with one caption a line.
"""

import argparse
import time
from pathlib import Path

from raycap.text.chunker import SHIPPED_MODEL, Chunker, read_model

BATCH = 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    captions = parser.parse_args().file.read_text(encoding="utf-8").splitlines()
    chunker = Chunker(read_model(SHIPPED_MODEL))
    start = time.process_time()
    for first in range(0, len(captions), BATCH):
        chunker.parse(captions[first : first + BATCH])
    print(f"{len(captions) / (time.process_time() - start):,.0f} captions a second")


if __name__ == "__main__":
    main()
