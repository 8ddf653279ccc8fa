"""What every row takes and gives, and how its sides are timed."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.utils.flop_counter import FlopCounterMode

from raycap.models.devices import autocast

Work = Callable[[], object]


@dataclass(frozen=True)
class Options:
    device: torch.device
    quick: bool = False


@dataclass(frozen=True)
class Result:
    """Rates, in `unit` a second."""

    unit: str
    ours: float
    baseline: float
    limit: float | None = None  # If our matrix products ran at full speed, and nothing else ran.
    notes: str = ""

    @property
    def ratio(self) -> float:
        return self.ours / self.baseline


def cpu_instructions() -> str:
    """Those on which the speed of fp32, bf16 and int8 products depends."""
    known = "avx2", "avx_vnni", "avx512_f", "avx512_vnni", "avx512_bf16", "amx_int8", "neon"
    return ", ".join(name for name in known if torch.cpu.get_capabilities().get(name))


def seconds(work: Work, device: torch.device | None) -> float:
    """CPU time on a CPU, which other processes disturb least.

    On a GPU, or with no `device` for work in other processes, the time until it is done.
    """
    kind = device.type if device else None
    clock = time.process_time if kind == "cpu" else time.perf_counter
    wait = torch.cuda.synchronize if kind == "cuda" else lambda: None
    wait()
    start = clock()
    work()
    wait()
    return clock() - start


def interleaved(sides: list[Work], rounds: int, device: torch.device | None) -> list[float]:
    """Each side's median seconds. They take turns, so that a slow spell falls on all."""
    times = [[seconds(side, device) for side in sides] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def compare_models(
    unit: str, count: int, ours: Work, baseline: Work, options: Options, notes: str = ""
) -> Result:
    """Both sides handle `count` units a call. Counting their FLOPs also warms them up."""
    square = torch.randn(2 * [1024 if options.device.type == "cpu" else 8192]).to(options.device)

    def full_speed() -> None:
        with autocast(options.device):
            for _ in range(4):
                square @ square

    sides = [ours, baseline, full_speed]
    our_flops, their_flops, square_flops = map(flops, sides)
    mine, theirs, squares = interleaved(sides, 2 if options.quick else 5, options.device)
    peak = square_flops / squares
    gigaflops = f"{our_flops / count / 1e9:.2f} against {their_flops / count / 1e9:.2f} GFLOP each"
    notes = "; ".join(filter(None, [gigaflops, f"peak {peak / 1e9:.0f} GFLOP/s", notes]))
    return Result(unit, count / mine, count / theirs, count * peak / our_flops, notes)


def flops(work: Work) -> int:
    """Those of its matrix products."""
    with FlopCounterMode(display=False) as counter:
        work()
    return counter.get_total_flops()
