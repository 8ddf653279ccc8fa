"""Photos that one CPU-second turns into an encoder's pixels, by the size of the JPEGs.

    python benchmarks/decode.py PHOTOS

The photos are cropped to 4:3 and saved again at each size. Enlarged ones have less detail than a
camera's, and so decode somewhat faster.
"""

import argparse
import io
import time
from pathlib import Path

from PIL import Image, ImageOps

from raycap.config import EncoderConfig
from raycap.data.images import pixels

_LONGER_SIDES = (512, 1600, 4000)
_PHOTOS, _ROUNDS = 30, 3


def saved_at(file: Path, longer_side: int) -> bytes:
    with Image.open(file) as photo:
        resized = ImageOps.fit(photo, (longer_side, longer_side * 3 // 4))
    jpeg = io.BytesIO()
    resized.save(jpeg, "JPEG", quality=90)
    return jpeg.getvalue()


def photos_a_cpu_second(photos: list[bytes], config: EncoderConfig) -> float:
    start = time.process_time()
    for photo in photos:
        pixels(photo, config)
    return len(photos) / (time.process_time() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    files = sorted(parser.parse_args().photos.rglob("*.jpg"))[:_PHOTOS]
    for side in _LONGER_SIDES:
        photos = [saved_at(file, side) for file in files]
        rate = max(photos_a_cpu_second(photos, EncoderConfig(size=224)) for _ in range(_ROUNDS))
        print(f"{side:,} px: {rate:.0f} photos a CPU-second")


if __name__ == "__main__":
    main()
