"""Time both sides of each row, print a table, and write {name: ratio} to runs/bench.json.

Usage: python -m benchmarks.speed [ROW...] [--device cpu] [--quick] [--out FILE]
"""

import argparse
import importlib
import json
from pathlib import Path

import torch

from benchmarks.speed.timing import Options, Result

# Each row is a module here with `measure(Options) -> Result`. It is imported only if it runs.
ROWS = (
    "train_step",
    "large_step",
    "beam_search",
    "refinement",
    "vlm_caption",
    "rescore",
    "read_shards",
    "encode",
    "overlap",
    "ray_feed",
    "ddp_scaling",
)
HEADER = ("Row", "Unit", "raycap", "Baseline", "Ratio", "Of limit", "Notes")


def main(arguments: list[str] | None = None) -> None:
    asked = _parse(arguments)
    torch.set_num_threads(1)
    options, ratios = Options(asked.device, asked.quick), {}
    _print_row(*HEADER)
    _print_row(*["---"] * len(HEADER))
    for name in asked.rows or ROWS:
        result: Result = importlib.import_module(f"{__package__}.{name}").measure(options)
        _print_result(name, result)
        ratios[name] = round(result.ratio, 2)
        # After every row, so that one that fails loses no others.
        asked.out.parent.mkdir(parents=True, exist_ok=True)
        asked.out.write_text(json.dumps(ratios, indent=2) + "\n")


def _parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--quick", action="store_true", help="less work, for rough figures")
    parser.add_argument("--out", type=Path, default=Path("runs/bench.json"), metavar="FILE")
    asked = parser.parse_args(arguments)
    if unknown := [name for name in asked.rows if name not in ROWS]:
        parser.error(f"there is no row {unknown[0]}. Choose among {', '.join(ROWS)}.")
    if asked.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU. Use --device cpu.")
    asked.device = torch.device(asked.device)
    return asked


def _print_result(name: str, result: Result) -> None:
    rates = (f"{x:,.{(x < 100) + (x < 1)}f}" for x in (result.ours, result.baseline))
    ratio = f"{result.ratio:.{(result.ratio < 100) + (result.ratio < 1.7)}f}×"
    share = f"{result.ours / result.limit:.0%}" if result.limit else ""
    _print_row(f"`{name}`", f"{result.unit}/s", *rates, ratio, share, result.notes)


def _print_row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
