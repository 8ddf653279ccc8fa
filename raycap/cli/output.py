"""Results on standard output."""

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from raycap.progress import sanitize

if TYPE_CHECKING:
    from raycap.data.findings import Audit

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
    if before := scores.get("before"):
        print(f"Before training, CIDEr was {before['test']['CIDEr']:.3f}.")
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


def print_inspection(summary: dict[str, Any], most_problems: int = 20) -> None:
    print(f"format:   {summary['format']}")
    splits = ", ".join(f"{count:,} {split}" for split, count in summary["splits"].items())
    print(f"images:   {summary['images']:,} ({splits})")
    print(f"captions: {summary['captions']:,}")
    if any(more := (summary["paragraphs"], summary["tagged_images"])):
        print("also:     {:,} paragraphs, {:,} images with tags".format(*more))
    _print_captions(summary)
    counts = "{read:,} {unit} = {used:,} used + {rejected:,} rejected"
    print(f"read:     {counts.format(**summary['account'])}")
    problems = summary["problems"]
    print(f"problems: {len(problems):,}")
    for problem in problems[:most_problems]:
        print(f"  {plain(problem['where'])}: {plain(problem['cause'])}")
    if len(problems) > most_problems:
        print(f"  and {len(problems) - most_problems:,} more, which --json lists")
    for warning in summary["warnings"]:
        print(f"warning:  {plain(warning)}")


def print_audit(audit: "Audit", most: int = 30) -> None:
    counts = f"{len(audit.findings):,} captions of {audit.images:,} images"
    print(f"{counts}, of which {audit.flagged:,} have a reason for doubt\n\n score")
    for finding in audit.findings[:most]:
        name, reasons = finding.image.entry.file_name, "; ".join(finding.reasons)
        print(f"{finding.score:6.3f}  {plain(name)}: {plain(finding.caption[:200])}")
        if reasons:
            print(f"{'':8}  {plain(reasons)}")
    if len(audit.findings) > most:
        print(f"and {len(audit.findings) - most:,} more, which --json lists")
    print(f"\nNear-duplicate pairs across splits: {len(audit.duplicates):,}")
    for pair in audit.duplicates[:most]:
        print("  " + " and ".join(f"{plain(x.entry.file_name)} in {x.entry.split}" for x in pair))


def _print_captions(summary: dict[str, Any]) -> None:
    lengths = "{min} to {max} words, median {median}, 99% at most {p99}"
    print(f"lengths:  {lengths.format(**summary['caption_words'])}")
    words = (
        "{kept:,} of {words:,} reach the threshold of {threshold}, "
        "and the rarer ones are {unknown_share:.1%} of the training text"
    )
    print(f"words:    {words.format(**summary['vocabulary'])}")
    for number, parse in enumerate(summary["decompositions"]):
        pairs = zip(parse["skeleton"], parse["attributes"], strict=True)
        parts = [f"[{' '.join([*before, word])}]" if before else word for word, before in pairs]
        print(f"{'' if number else 'parses:':10}{plain(' '.join(parts))[:200]}")
