"""Generated shards for the scale benchmark: 32 px JPEGs with one caption each, no two alike.

    python benchmarks/scale_data.py CAPTIONS s3://bucket/shards

CAPTIONS is a text file with a caption on each line, after any tab. New captions are walks through
its word trigrams, so they have a real vocabulary and phrasing.
"""

import argparse
import io
import itertools
import random
import tarfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from raycap.progress import Progress
from raycap.storage import Location

STOCK3M = 3_217_654
SHARD_SIZE = 2048
_NAMED_SHARE = 0.02


def distinct_captions(examples: Path, rng: random.Random) -> Iterator[str]:
    following: dict[tuple[str, str], list[str]] = {}
    for line in examples.read_text(encoding="utf-8").splitlines():
        words = ["", "", *line.rpartition("\t")[2].lower().rstrip(" .").split(), ""]
        for first, second, third in zip(words, words[1:], words[2:], strict=False):
            following.setdefault((first, second), []).append(third)
    seen = set()
    while True:
        words = ["", ""]
        while word := rng.choice(following[words[-2], words[-1]]):
            words.append(word)
        if rng.random() < _NAMED_SHARE:
            # As in stock captions, rare names keep the word counts growing with the data.
            syllables = (rng.choice("bdklmnprstv") + rng.choice("aeiou") for _ in range(4))
            words += ["in", "".join(syllables)]
        caption = " ".join(words[2:])
        if 6 <= len(words) - 2 <= 20 and hash(caption) not in seen:
            seen.add(hash(caption))
            yield caption


def shard_bytes(first: int, captions: list[str]) -> bytes:
    patches = np.random.default_rng(first).integers(256, size=(len(captions), 4, 4, 3), dtype="u1")
    parts = []
    for number, (caption, patch) in enumerate(zip(captions, patches, strict=True), first):
        jpeg = io.BytesIO()
        Image.fromarray(patch).resize((32, 32), Image.Resampling.BILINEAR).save(jpeg, "JPEG")
        for extension, content in (("jpg", jpeg.getvalue()), ("txt", caption.encode())):
            header = tarfile.TarInfo(f"{number:09}.{extension}")
            header.size = len(content)
            parts += [header.tobuf(tarfile.USTAR_FORMAT), content, bytes(-len(content) % 512)]
    return b"".join([*parts, bytes(1024)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("captions", type=Path)
    parser.add_argument("out", type=Location.of)
    parser.add_argument("--samples", type=int, default=STOCK3M)
    options = parser.parse_args()
    captions = distinct_captions(options.captions, random.Random(0))
    # The first tenth has a folder of its own, so that both sizes are named by a folder.
    tenth = options.samples // 10
    with Progress("generate", options.samples, "samples") as progress:
        for folder, start, end in (("tenth", 0, tenth), ("rest", tenth, options.samples)):
            for first in range(start, end, SHARD_SIZE):
                batch = list(itertools.islice(captions, min(SHARD_SIZE, end - first)))
                (options.out / folder / f"{first:09}.tar").write_bytes(shard_bytes(first, batch))
                progress.advance(len(batch))


if __name__ == "__main__":
    main()
