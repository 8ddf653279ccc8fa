"""Does time grow in step with the data, and memory not at all?

    python benchmarks/scale.py s3://bucket/shards s3://bucket/runs

Runs the ordinary `raycap train` for one epoch on the first tenth of the shards of scale_data.py,
and then on all, each with an empty cache. It samples the private memory (USS) of every process.
"""

import argparse
import contextlib
import json
import re
import sys
import time
import uuid
from pathlib import Path
from typing import Any

import psutil

from raycap.storage import Location

_RECIPE = Path(__file__).with_suffix(".yaml")
# For a tenth. It grows with the data, so that both models have about the same vocabulary.
_THRESHOLD = 40
_SECONDS_BETWEEN_SAMPLES = 2.0


def role(process: psutil.Process) -> str:
    """Ray renames a worker after what it runs."""
    words = process.cmdline() or [process.name()]
    if words[0].startswith("ray::"):
        return re.split(r"\.(?![^(]*\))", words[0])[0]
    return Path(next((word for word in words if word.endswith(".py")), words[0])).name


def measure(shards: Location, storage: Location, threshold: int) -> dict[str, Any]:
    command = [sys.executable, "-m", "raycap", "train", shards.uri, "--storage", storage.uri]
    command += ["--recipe", str(_RECIPE)]
    command += [f"--set=text.{part}_threshold={threshold}" for part in ("skeleton", "attribute")]
    started, driver = time.monotonic(), psutil.Popen(command, stdout=sys.stderr)
    peaks: dict[str, int] = {}
    cpu_seconds: dict[int, float] = {}
    while driver.poll() is None:
        with contextlib.suppress(psutil.Error):
            for process in [driver, *driver.children(recursive=True)]:
                with contextlib.suppress(psutil.Error):
                    name = "driver" if process is driver else role(process)
                    peaks[name] = max(peaks.get(name, 0), process.memory_full_info().uss >> 20)
                    cpu_seconds[process.pid] = sum(process.cpu_times()[:2])
        time.sleep(_SECONDS_BETWEEN_SAMPLES)
    if driver.returncode:
        sys.exit(f"raycap failed on {shards}")
    stages = (storage / _RECIPE.stem / "stages.json").read_json()["stages"]
    return {
        "seconds": round(time.monotonic() - started),
        "cpu_seconds": round(sum(cpu_seconds.values())),
        "stage_seconds": {name: stage["seconds"] for name, stage in stages.items()},
        "peak_uss_mib": dict(sorted(peaks.items(), key=lambda item: -item[1])),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shards", type=Location.of)
    parser.add_argument("storage", type=Location.of)
    options = parser.parse_args()
    storage = options.storage / uuid.uuid4().hex[:8]
    tenth = measure(options.shards / "tenth", storage / "tenth", _THRESHOLD)
    print(json.dumps(tenth, indent=1), flush=True)
    whole = measure(options.shards, storage / "whole", 10 * _THRESHOLD)
    print(json.dumps(whole, indent=1))
    before, after = tenth["peak_uss_mib"], whole["peak_uss_mib"]
    growth = {
        name: round(after[name] / size, 2)
        for name, size in before.items()
        if size and name in after
    }
    print(
        json.dumps({"time": round(whole["seconds"] / tenth["seconds"], 2), "uss": growth}, indent=1)
    )


if __name__ == "__main__":
    main()
