"""What several commands print: JSON, scores, and a user's text made safe for a terminal."""

import json
import textwrap
from collections.abc import Mapping
from typing import Any

from raycap.metrics.verdict import verdict
from raycap.progress import sanitize

_BREAKS = dict.fromkeys(map(ord, "\t\n\r"), " ")


def print_json(content: Any, indent: int | None = None) -> None:
    print(json.dumps(content, indent=indent), flush=True)


def plain(text: object) -> str:
    """A user's text on one line, unable to steer the terminal."""
    return sanitize(str(text).translate(_BREAKS))


def print_scores(scores: Mapping[str, float | None]) -> None:
    shown = {name: "-" if value is None else f"{value:.3f}" for name, value in scores.items()}
    print("  ".join(name.rjust(7) for name in shown))
    print("  ".join(value.rjust(max(len(name), 7)) for name, value in shown.items()))


def print_evaluation(scores: dict[str, Any]) -> None:
    images = f"{scores['images']:,} {'' if 'data' in scores else 'test '}images"
    print(f"\nScores on {images}, with the {scores['tokenizer']} tokenizer")
    print_scores(scores["test"])
    for section in filter(None, [scores["spice"], scores["captions"], scores["tags"]]):
        print()
        print_scores(section)
    for cause in dict.fromkeys(scores["missing"].values()):
        tools = ", ".join(tool for tool, why in scores["missing"].items() if why == cause)
        print(f"\nScored without {tools}. {plain(cause)}")
    if scores["missing"]:
        print("After that, `raycap evaluate RUN` scores again.")
    for sample in scores["samples"]:
        print(f"\n{plain(sample['image'])}")
        print(f"  model:     {plain(sample['caption'])}")
        print(f"  reference: {plain(sample['reference'])}")
    print_verdict(scores)


def print_verdict(scores: dict[str, Any]) -> None:
    for finding in verdict(scores):
        print(f"\n{'Warning: ' if finding.warns else ''}{finding.claim}")
        print(textwrap.indent(textwrap.fill(finding.evidence, 96), "  "))
