"""pycocoevalcap's SPICE jar. Its own wrapper downloads over plain HTTP, and fails on Java 15+."""

import json
import os
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from platformdirs import user_cache_path

from raycap.errors import RaycapError
from raycap.jvm.jars import require_jars
from raycap.jvm.runtime import JavaTimeout, class_path, require_java, run_java
from raycap.metrics.ngrams import Words
from raycap.metrics.ptb import package_folder
from raycap.progress import say

# Each of our names, and the jar's category and measure.
PARTS = {
    "SPICE": ("All", "f"),
    "precision": ("All", "pr"),
    "recall": ("All", "re"),
    **{name.lower(): (name, "f") for name in ("Object", "Relation", "Attribute")},
    **{name.lower(): (name, "f") for name in ("Size", "Color", "Cardinality")},
}
_MAX_THREADS = 8
_LONGEST_CACHE_KEY = 500  # LMDB's limit is 511 bytes.
# The jar's parse cache uses reflection on these packages, which Java 9+ must be told to open.
_OPENED = ("nio", "lang", "math", "util", "util.concurrent", "net", "text")


def compute_spice(
    candidates: Sequence[Words], references: Sequence[Sequence[Words]], seconds: float
) -> dict[str, np.ndarray]:
    """Each of PARTS for each image. It is NaN where the references have no tuple of the kind."""
    items = [
        {"image_id": number, "test": " ".join(words), "refs": list(map(" ".join, group))}
        for number, (words, group) in enumerate(zip(candidates, references, strict=True))
    ]
    texts = (" ".join(words) for group in (candidates, *references) for words in group)
    can_cache = all(0 < len(text.encode()) <= _LONGEST_CACHE_KEY for text in texts)
    program = _program()
    say("score: SPICE, which parses about ten new captions a second on each core")
    with tempfile.TemporaryDirectory() as folder:
        given, out = Path(folder, "captions.json"), Path(folder, "scores.json")
        given.write_text(json.dumps(items))
        _run([*program, str(given), "-out", str(out)], can_cache, seconds)
        if not out.exists():
            raise RaycapError("SPICE stopped without scores.")
        found = sorted(json.loads(out.read_bytes()), key=lambda row: int(row["image_id"]))
    return {
        name: np.array([row["scores"][category][measure] for row in found], float)
        for name, (category, measure) in PARTS.items()
    }


def _program() -> list[str]:
    version, package = require_java("SPICE"), package_folder("spice")
    # Older Javas have a JavaScript engine of their own.
    fetched = [jar for jar in require_jars("spice") if version >= 15 or "corenlp" in jar.name]
    jars = [package / "spice-1.0.jar", *sorted(package.glob("lib/*.jar")), *fetched]
    opens = [f"--add-opens=java.base/java.{name}=ALL-UNNAMED" for name in _OPENED if version >= 9]
    memory = f"-Xmx{2000 + 500 * _threads()}M"
    return [memory, *opens, *class_path(jars), "edu.anu.spice.SpiceScorer"]


def _run(command: list[str], can_cache: bool, seconds: float) -> None:
    """Run the jar, with its parse cache if that works: parsing references is most of the time."""
    command = [*command, "-subset", "-silent", "-threads", str(_threads())]
    started, cache = time.monotonic(), user_cache_path("raycap") / "spice"
    if can_cache:
        try:
            cache.mkdir(parents=True, exist_ok=True)
            run_java("SPICE", [*command, "-cache", str(cache)], seconds)
            return
        except JavaTimeout:
            raise
        except (RaycapError, OSError):  # A read-only home, or no LMDB library for this CPU.
            seconds -= time.monotonic() - started
    run_java("SPICE", command, seconds)


def _threads() -> int:
    mine = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(mine or 1, _MAX_THREADS)
