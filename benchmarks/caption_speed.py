"""Images a second from files to captions: `python -m benchmarks.caption_speed PHOTOS MODEL...`.

Loading the model and a first batch are not timed. It needs an idle machine.
"""

import time
from pathlib import Path

import typer

from raycap import Captioner

_FIRST_BATCH = 4


def main(photos: Path, models: list[str], seconds: float = 20.0) -> None:
    files = sorted(photos.glob("*.jpg"))
    for model in models:
        captioner = Captioner.load(model)
        captioner.caption(files[:1])
        # The first batch's rate says how many photos fill the time.
        count = round(seconds * _rate(captioner, files[:_FIRST_BATCH]))
        print(f"{model}: {_rate(captioner, files[:count]):.2f} images/s", flush=True)


def _rate(captioner: Captioner, files: list[Path]) -> float:
    started = time.perf_counter()
    captioner.caption(files)
    return len(files) / (time.perf_counter() - started)


if __name__ == "__main__":
    typer.run(main)
