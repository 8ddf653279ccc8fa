"""How many spoilt captions `raycap audit` puts first.

    python benchmarks/audit.py DATA/flickr8k FOLDER

4% of the captions of a split's photos are replaced: half by captions of other photos, and half by
junk. Of the junk, half is what cameras and sites write, and half is what people type in place of a
description, which no rule knows. FOLDER keeps the ranking, so a second call only counts.
"""

import json
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import typer

from raycap.cli.audit import POOR_FIT, audit_dataset
from raycap.config import AuditConfig, DataConfig
from raycap.data.readers import open_source
from raycap.data.readers.table import CaptionTable
from raycap.text.boilerplate import PENALTY, boilerplate_reasons

SPOILT, READ = 0.04, 0.06
# Both lists are model-written. {n} is a number of four digits.
MACHINE_JUNK = [
    "IMG_{n}.JPG", "DSC0{n}", "P101{n}", "100_{n}", "2007-06-14 {n}", "holiday_final_v{n}.png",
    "SONY DSC", "KODAK Digital Still Camera", "Untitled-{n}", "Picture {n}", "No description",
    "Insert caption here", "Image may be subject to copyright", "Loading...", "Access denied",
    "https://www.example.com/photos/{n}", "Download this royalty-free stock photo #{n}",
    "Buy prints and license this image", "Posted via email", "Canon EOS 40D, ISO 400, 1/250 s",
]  # fmt: skip
TYPED_JUNK = [
    "Best day ever!!", "Throwback to last year", "Sorry about the quality", "Comments welcome",
    "Part {n} of my project", "I miss this so much", "Taken by my brother", "Not sure about this",
    "Follow me for more", "For Grandma", "good times", "Sunday afternoon", "jkl jkl", "LOL",
    "Please do not use without asking", "Straight out of the camera", "Trip with the family",
    "We had such a great time and cannot wait to go back", "#instagood #nofilter", "Action shot",
]  # fmt: skip

Line = dict[str, Any]


def spoil(captions: dict[str, list[str]], seed: int) -> dict[tuple[str, str], str]:
    """Changes `captions`. Returns the kind of each new one, by its image and its text."""
    draw = random.Random(seed)
    original = {name: list(texts) for name, texts in captions.items()}
    places = [(name, number) for name, texts in captions.items() for number in range(len(texts))]
    kinds = {}
    for turn, (name, number) in enumerate(draw.sample(places, round(SPOILT * len(places)))):
        kind = ("swapped", "machine junk", "swapped", "typed junk")[turn % 4]
        while True:
            if kind == "swapped":
                text = draw.choice(original[draw.choice([x for x in original if x != name])])
            else:
                junk = MACHINE_JUNK if kind == "machine junk" else TYPED_JUNK
                text = draw.choice(junk).format(n=draw.randrange(1000, 10_000))
            if text not in captions[name]:
                break
        captions[name][number], kinds[name, text] = text, kind
    return kinds


def found_first(
    lines: list[Line], kinds: dict[tuple[str, str], str], score: Callable[[Line], float]
) -> dict[str, str]:
    first = {(x["key"], x["caption"]) for x in sorted(lines, key=score)[: round(READ * len(lines))]}
    groups = {kind: {x for x in kinds if kinds[x] == kind} for kind in sorted({*kinds.values()})}
    return {k: f"{len(x & first)} of {len(x)}" for k, x in (groups | {"all": set(kinds)}).items()}


def matches_a_rule(line: Line) -> bool:
    return bool(boilerplate_reasons(line["caption"], line["key"]))


def main(
    flickr8k: Path, folder: Path, split: str = "test", images: int = 1000, seed: int = 0
) -> None:
    table = open_source(str(flickr8k), DataConfig())
    assert isinstance(table, CaptionTable)
    entries = [record.entry for record in table.records.values() if record.entry.split == split]
    captions = dict(sorted((entry.file_name, entry.captions) for entry in entries)[:images])
    kinds = spoil(captions, seed)
    stem = folder / f"{split}-{images}-{seed}"
    spoilt, ranking = stem.with_suffix(".jsonl"), stem.with_suffix(".ranking.json")
    if not ranking.exists():
        folder.mkdir(parents=True, exist_ok=True)
        rows = ({"image": name, "captions": texts} for name, texts in captions.items())
        spoilt.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        data, reading = str(spoilt), DataConfig(images=str(flickr8k / "images"))
        found = audit_dataset(data, open_source(data, reading), reading, AuditConfig())
        ranking.write_text(json.dumps([finding.as_json() for finding in found.findings]))
    lines = json.loads(ranking.read_text())
    is_spoilt = {True: list[Line](), False: list[Line]()}
    for line in lines:
        is_spoilt[(line["key"], line["caption"]) in kinds].append(line)
    result = {
        f"in the first {READ:.0%}": found_first(lines, kinds, lambda x: x["score"]),
        "by the cosine alone": found_first(
            lines, kinds, lambda x: x["score"] + PENALTY * matches_a_rule(x)
        ),
    }
    for name, some in (("spoilt", is_spoilt[True]), ("untouched", is_spoilt[False])):
        result[name] = {
            "match a rule": f"{sum(map(matches_a_rule, some))} of {len(some)}",
            POOR_FIT: f"{sum(POOR_FIT in line['reasons'] for line in some)} of {len(some)}",
        }
    print(json.dumps(result, indent=1))


if __name__ == "__main__":
    typer.run(main)
