"""Each stage's time, and the peak memory of the largest process on this machine during it."""

import contextlib
import threading
import time
from collections.abc import Iterator

import psutil

from raycap.progress import in_background
from raycap.runs.folder import FORMAT_VERSION, RunFolder
from raycap.storage import Location

_SECONDS_BETWEEN_SAMPLES = 1.0


class StageProfiler:
    def __init__(self) -> None:
        self.spans: list[tuple[str, float, int]] = []

    @contextlib.contextmanager
    def of(self, stage: str) -> Iterator[None]:
        started, peak = time.monotonic(), [_largest_process()]

        def sample(stop: threading.Event) -> None:
            while not stop.wait(_SECONDS_BETWEEN_SAMPLES):
                peak[0] = max(peak[0], _largest_process())

        try:
            with in_background(sample):
                yield
        finally:
            self.spans.append((stage, time.monotonic() - started, peak[0]))

    def add_to(self, file: Location) -> None:
        """Times add up over the commands that worked on a run."""
        stages = RunFolder.read(file).get("stages", {})
        for stage, seconds, peak in self.spans:
            before = stages.get(stage, {"seconds": 0, "peak_rss_mb": 0})
            stages[stage] = {
                "seconds": round(before["seconds"] + seconds, 1),
                "peak_rss_mb": round(max(before["peak_rss_mb"], peak / 1e6)),
            }
        file.write_json({"format_version": FORMAT_VERSION, "stages": stages})


def _largest_process() -> int:
    me, largest = psutil.Process(), 0
    for process in [me, *me.children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            largest = max(largest, process.memory_info().rss)
    return largest
