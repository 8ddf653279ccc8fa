"""What every stage works with besides its settings and data, and its time and peak memory."""

import contextlib
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

import psutil

from raycap.config import Config
from raycap.errors import RaycapError
from raycap.migrations import write_stored
from raycap.models.folder import ModelFolder
from raycap.models.vision.encoder import worker_memory
from raycap.progress import in_background, say
from raycap.runs import RunFolder
from raycap.runtime import Cluster
from raycap.stages.tracking import Tracker
from raycap.storage import Location

_SECONDS_BETWEEN_SAMPLES = 1.0


class StageProfiler:
    """Each stage's time, and the peak memory of the largest process on this machine during it."""

    def __init__(self) -> None:
        self.spans: list[tuple[str, float, int]] = []

    @contextlib.contextmanager
    def of(self, stage: str) -> Iterator[None]:
        started, peak = time.monotonic(), _largest_process()

        def sample(stop: threading.Event) -> None:
            nonlocal peak
            while not stop.wait(_SECONDS_BETWEEN_SAMPLES):
                peak = max(peak, _largest_process())

        try:
            with in_background(sample):
                yield
        finally:
            self.spans.append((stage, time.monotonic() - started, peak))

    def add_to(self, file: Location) -> None:
        """Times add up over the commands that worked on a run."""
        stages = RunFolder.read(file).get("stages", {})
        for stage, seconds, peak in self.spans:
            before = stages.get(stage, {"seconds": 0, "peak_rss_mb": 0})
            stages[stage] = {
                "seconds": round(before["seconds"] + seconds, 1),
                "peak_rss_mb": round(max(before["peak_rss_mb"], peak / 1e6)),
            }
        write_stored(file, {"stages": stages})


def _largest_process() -> int:
    me, largest = psutil.Process(), 0
    for process in [me, *me.children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            largest = max(largest, process.memory_info().rss)
    return largest


@dataclass
class Context:
    run: RunFolder
    cluster: Cluster
    tracker: Tracker
    profiler: StageProfiler = field(default_factory=StageProfiler)


@contextlib.contextmanager
def working_on(
    run: RunFolder, config: Config, address: str | None, overwrite: bool = False
) -> Iterator[Context]:
    """Holds the run's lock, and records the stages' times."""
    cluster = Cluster(address, run.ray_log, config.resources)
    context = Context(run, cluster, Tracker(run, config))
    with run.locked(cluster.interrupter.stop), cluster:
        if not overwrite and (model := ModelFolder(run.model)).description.exists():
            cluster.worker_memory = worker_memory(model.encoder)
        try:
            yield context
        except KeyboardInterrupt:
            if not cluster.interrupter.cause:
                without = " without --overwrite" if overwrite else ""
                say(f"Interrupted. The same command{without} resumes.")
            raise
        finally:
            # What ended the run, such as a full disk, may hinder this too, and matters more.
            with contextlib.suppress(RaycapError):
                if cluster.started and run.record.exists():
                    context.profiler.add_to(run.stages)
