"""Can a model describe colour-object pairs that it never saw? Skeleton against flat.

Each kind of object is kept out of training and validation in one colour, and every test scene holds
such a pair. Usage: python benchmarks/novel_pairs.py [--seeds N] [--storage DIR]
"""

import argparse
import json
from collections import Counter
from pathlib import Path

import raycap
from raycap.data.scenes import write_scenes
from raycap.data.scenes.kinds import KINDS
from raycap.data.scenes.strokes import COLOURS
from raycap.text.lexicon import plural
from raycap.text.tokens import normalise

HELD_OUT = {(COLOURS[number % len(COLOURS)], kind) for number, kind in enumerate(KINDS)}
SCENES = 2000
# The flat model is widened to as many parameters, and has room for whole captions.
MODELS: dict[str, dict[str, object]] = {
    "skeleton": {},
    "flat": {"model.decoder": "flat", "model.hidden": 256, "decode.skeleton_words": 24},
}


def outcome(caption: list[str], colour: str, kind: str) -> str:
    """What a caption says of an object's colour, judged at its first mention."""
    places = [place for place, word in enumerate(caption) if word in (kind, plural(kind))]
    if not places:
        return "unnamed"
    before = caption[places[0] - 1] if places[0] else ""
    return "right" if before == colour else "wrong" if before in COLOURS else "none"


def count_outcomes(run: Path, scenes: Path) -> dict[str, Counter[str]]:
    rows = map(json.loads, (scenes / "captions.jsonl").read_text().splitlines())
    objects = {row["file_name"]: row["objects"] for row in rows}
    counts: dict[str, Counter[str]] = {"unseen": Counter(), "seen": Counter()}
    for result in json.loads((run / "captions-test.json").read_text()):
        for pair in {(one["colour"], one["kind"]) for one in objects[result["image_id"]]}:
            group = "unseen" if pair in HELD_OUT else "seen"
            counts[group][outcome(normalise(result["caption"]), *pair)] += 1
    return counts


def table_row(labels: list[str], counts: Counter[str]) -> str:
    named = counts.total() - counts["unnamed"]
    shares = [named / counts.total()]
    shares += [counts[name] / max(named, 1) for name in ("right", "wrong", "none")]
    cells = [*labels, str(counts.total()), *(f"{share:.1%}" for share in shares)]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=1, help="models to train of each kind")
    parser.add_argument("--storage", type=Path, default=Path("runs"))
    options = parser.parse_args()
    scenes = options.storage / "novel-pairs-scenes"
    if not (scenes / "captions.jsonl").exists():
        write_scenes(scenes, SCENES, seed=1, held_out=HELD_OUT)
    rows = []
    for seed in range(options.seeds):
        for decoder, settings in MODELS.items():
            result = raycap.run(
                scenes,
                recipe="demo",
                storage=options.storage,
                name=f"novel-pairs-{decoder}-{seed}",
                settings=settings | {"seed": seed},
            )
            for group, counts in count_outcomes(Path(result.path), scenes).items():
                rows.append(table_row([group, decoder, str(seed)], counts))
    print("| Pairs | Decoder | Seed | Objects | Named | Right colour | Wrong colour | No colour |")
    print("| --- " * 8 + "|")
    print("\n".join(sorted(rows, reverse=True)))


if __name__ == "__main__":
    main()
