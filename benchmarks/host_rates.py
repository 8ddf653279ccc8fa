"""What one CPU-second does of the work that `prepare` has beside its encoder.

Usage: python -m benchmarks.host_rates PHOTOS CAPTIONS

PHOTOS is a folder of JPEGs, which are cropped to 4:3 and saved again at each size. Enlarged ones
have less detail than a camera's, and so decode somewhat faster. CAPTIONS has one caption a line.
"""

import io
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import typer
from PIL import Image, ImageOps
from torch import Tensor

from benchmarks.speed.on_ray import generated_shards, own_ray
from raycap.config import EncoderConfig
from raycap.data.cache.files import ShardFiles
from raycap.data.cache.thumbnails import with_thumbnail
from raycap.data.shards import Shard
from raycap.models.vision.encoder import ImageEncoder
from raycap.progress import say
from raycap.runtime import Pool
from raycap.stages.prepare.actors import EncodeImages, ShardJob
from raycap.storage import Location
from raycap.text.chunker import SHIPPED_MODEL, Chunker, read_model

_LONGER_SIDES = (512, 1600)
_PHOTOS, _ROUNDS = 30, 3
_SHARD, _BATCH, _SHAPE = 2048, 128, (1, 768)  # As `large` has them on a GPU.


class _FreeEncoder(ImageEncoder):
    def forward(self, pixels: Tensor) -> Tensor:
        return torch.zeros(len(pixels), *_SHAPE)


def _saved_at(file: Path, longer_side: int) -> bytes:
    with Image.open(file) as photo:
        resized = ImageOps.fit(photo, (longer_side, longer_side * 3 // 4))
    jpeg = io.BytesIO()
    resized.save(jpeg, "JPEG", quality=90)
    return jpeg.getvalue()


def _decode(encoder: ImageEncoder, photos: list[bytes]) -> None:
    for photo in photos:
        with_thumbnail(encoder.transform, photo, wanted=True)


def _parse(chunker: Chunker, captions: list[str]) -> None:
    for first in range(0, len(captions), _SHARD):
        chunker.parse(captions[first : first + _SHARD])


def _hand_over(actor: EncodeImages, shard: Shard, out: Location) -> None:
    out.remove()
    actor(ShardJob(shard, ShardFiles(out / "captions", out / "features"), None, out / "thumbnails"))


def _print_rate(name: str, count: int, work: Callable[[], None], rounds: int = _ROUNDS) -> None:
    seconds = []
    for _ in range(rounds):
        start = time.process_time()
        work()
        seconds.append(time.process_time() - start)
    say(f"{name}: {count / min(seconds):,.0f} a CPU-second")


def main(photos: Path, captions: Path) -> None:
    encoder = _FreeEncoder(EncoderConfig(size=224))
    files = sorted(photos.rglob("*.jpg"))[:_PHOTOS]
    for side in _LONGER_SIDES:
        jpegs = [_saved_at(file, side) for file in files]
        _print_rate(f"Decoding {side:,} px", len(jpegs), partial(_decode, encoder, jpegs))
    lines = captions.read_text(encoding="utf-8").splitlines()
    # Once, as a second round would find every word in the chunker's caches.
    parse = partial(_parse, Chunker(read_model(SHIPPED_MODEL)), lines)
    _print_rate("Parsing", len(lines), parse, rounds=1)
    with own_ray() as (_, folder):
        # As beside a GPU, tasks decode. Only the time of the actor's own process counts.
        actor = EncodeImages(lambda: encoder, Pool(1, 1, 0, 1, image_decoders=Pool(2, 1, 0, 1)))
        actor.batch_size = _BATCH
        [shard] = generated_shards(folder, 1, _SHARD, (512, 384))
        _print_rate("Handing over", _SHARD, partial(_hand_over, actor, shard, folder / "out"))


if __name__ == "__main__":
    typer.run(main)
