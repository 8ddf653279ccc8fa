"""Throughput and latency of `raycap serve`, at 1 and 16 clients, with batching and without.

Usage: python benchmarks/serve.py MODEL IMAGES [--seconds S]
"""

import argparse
import contextlib
import itertools
import re
import subprocess
import sys
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import requests

from raycap.data.images import has_image_extension

BATCH_SIZES = (16, 1)
CLIENTS = (1, 16)
MOST_IMAGES = 1000
WARM_UP_SHARE = 0.1


@contextlib.contextmanager
def server(model: str, batch_size: int) -> Iterator[str]:
    flags = ["--port=0", "--address=local", f"--batch-size={batch_size}"]
    command = [sys.executable, "-m", "raycap", "serve", model, *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr
        try:
            for line in process.stderr:
                if found := re.search(r"Serving at (\S+:\d+)", line):
                    yield found[1]
                    return
                print(line, end="", file=sys.stderr)
            sys.exit("The server did not start.")
        finally:
            process.terminate()


def client(url: str, images: Iterator[bytes], until: float) -> list[float]:
    """Each request's seconds. The next is sent when the last is answered."""
    latencies = []
    with requests.Session() as session:
        while (start := time.perf_counter()) < until:
            # Bytes after an image's end change its key, so the cache is no help on a second round.
            upload = {"image": next(images) + uuid.uuid4().bytes}
            session.post(f"{url}/caption", files=upload, timeout=300).raise_for_status()
            latencies.append(time.perf_counter() - start)
    return latencies


def measure(url: str, images: list[bytes], clients: int, seconds: float) -> list[str]:
    before, stream = requests.get(f"{url}/health").json(), itertools.cycle(images)
    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as threads:
        running = [threads.submit(client, url, stream, start + seconds) for _ in range(clients)]
    took = time.perf_counter() - start
    latencies = [latency for one in running for latency in one.result()]
    after = requests.get(f"{url}/health").json()
    encoded, batches = (after[key] - before[key] for key in ("images_encoded", "encoder_batches"))
    assert encoded == len(latencies), "every request must have been encoded"
    milliseconds = [f"{1000 * value:,.0f}" for value in np.percentile(latencies, [50, 95])]
    return [f"{encoded:,}", f"{encoded / took:.1f}", *milliseconds, f"{encoded / batches:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("images", type=Path, help="A folder of images.")
    parser.add_argument("--seconds", type=float, default=25, help="For each of the four rows.")
    arguments = parser.parse_args()
    files = sorted(file for file in arguments.images.rglob("*") if has_image_extension(file.name))
    if not (images := [file.read_bytes() for file in files[:MOST_IMAGES]]):
        sys.exit(f"{arguments.images}: holds no images.")

    columns = ["Requests", "Images/s", "Median, ms", "95th percentile, ms", "Mean batch"]
    print("| Batching | Clients |", " | ".join(columns), "|")
    print("| --- |" + " ---: |" * (len(columns) + 1))
    for batch_size in BATCH_SIZES:
        batching = "off" if batch_size == 1 else f"up to {batch_size}"
        with server(arguments.model, batch_size) as url:
            for clients in CLIENTS:
                measure(url, images, clients, arguments.seconds * WARM_UP_SHARE)
                row = measure(url, images, clients, arguments.seconds)
                print(f"| {batching} | {clients} |", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
