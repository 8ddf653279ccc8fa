"""Draw the README's picture from a model's own output.

python benchmarks/readme_picture.py runs/demo runs/scenes/images/000239.png docs/images/captions.png
"""

import sys
from pathlib import Path

from PIL import Image, ImageOps

from raycap.config import EncoderConfig
from raycap.models.outputs import Hypothesis
from raycap.runs.loading import load_model
from raycap.web.attention import (
    PAPER,
    Explanation,
    caption_block,
    column,
    explain,
    label,
    picture,
    row,
    spotlight,
)

TILE, GAP, TEXT = 370, 24, 25
WIDTH = 4 * TILE + 3 * GAP


def tiles(scene: Image.Image, shown: Explanation, encoder: EncoderConfig) -> Image.Image:
    framed = ImageOps.expand(ImageOps.crop(scene, 2), 2, "#dfe3ea")
    found = [column([framed, label("a generated scene", TEXT, TILE)], 8)]
    for step in [step for step in shown.steps if step.caption.parts.attributes[0]][:3]:
        lit = spotlight(scene, step.maps["pre-word"], encoder)
        found.append(column([lit, caption_block(step.caption, TEXT, TILE)], 8))
    return row(found, GAP)


def line(settings: dict[str, float], caption: Hypothesis) -> Image.Image:
    things = "more" if settings["skeleton_gamma"] > 0 else "fewer"
    detail = "more" if settings["attribute_gamma"] > 0 else "less"
    setting = label(f"{things} things, {detail} detail", TEXT - 2, TILE)
    return row([setting, caption_block(caption, TEXT, WIDTH - TILE - GAP)], GAP)


def main(run: str, image: str, out: str) -> None:
    encoder, model, tuned, _ = load_model(run)
    content = Path(image).read_bytes()
    features = encoder.encode([encoder.transform(content)])
    shown = explain(model, features, tuned.updated(skeleton_gamma=1.5, attribute_gamma=1.5))
    lines = [line(*shown.dial_examples[number]) for number in (0, 2, 1, 3)]
    rule = Image.new("RGB", (WIDTH, 2), "#dfe3ea")
    above = tiles(picture(content, TILE), shown, encoder.config)
    whole = column([above, rule, column(lines, 10)], GAP)
    whole = ImageOps.expand(whole, GAP, PAPER)
    whole.quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=2).save(out, optimize=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
