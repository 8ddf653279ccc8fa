"""Draw the README's picture from a model's own output.

python benchmarks/readme_picture.py runs/demo runs/scenes/images/000239.png docs/images/captions.png
"""

import sys
from pathlib import Path

from PIL import Image, ImageOps

from raycap.models.folder import ModelFolder
from raycap.storage import Location
from raycap.web.attention import lettering
from raycap.web.attention.explainer import DialExample, Explainer, Explanation
from raycap.web.attention.overlay import picture, spotlight
from raycap.web.attention.sheet import column, row

TILE, GAP, TEXT = 370, 24, 25
WIDTH = 4 * TILE + 3 * GAP


def tiles(scene: Image.Image, study: Explanation, viewer: Explainer) -> Image.Image:
    framed = ImageOps.expand(ImageOps.crop(scene, 2), 2, "#dfe3ea")
    found = [column([framed, lettering.label("a generated scene", TEXT, TILE)], 8)]
    for step in [step for step in study.steps if step.parts.attributes[0]][:3]:
        lit = spotlight(scene, step.maps["pre-word"], viewer.encoder.config)
        found.append(column([lit, lettering.caption(step.parts, TEXT, TILE)], 8))
    return row(found, GAP)


def line(dialled: DialExample) -> Image.Image:
    things = "more" if dialled.skeleton_gamma > 0 else "fewer"
    detail = "more" if (dialled.attribute_gamma or 0) > 0 else "less"
    label = lettering.label(f"{things} things, {detail} detail", TEXT - 2, TILE)
    return row([label, lettering.caption(dialled.parts, TEXT, WIDTH - TILE - GAP)], GAP)


def main(run: str, image: str, out: str) -> None:
    model, content = ModelFolder.find(Location.of(run)), Path(image).read_bytes()
    viewer = Explainer(model, model.decoding().updated(skeleton_gamma=1.5, attribute_gamma=1.5))
    study = viewer.study(viewer.encode(content))
    lines = [line(study.dialled[number]) for number in (0, 2, 1, 3)]
    rule = Image.new("RGB", (WIDTH, 2), "#dfe3ea")
    whole = column([tiles(picture(content, TILE), study, viewer), rule, column(lines, 10)], GAP)
    whole = ImageOps.expand(whole, GAP, lettering.PAPER)
    whole.quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=2).save(out, optimize=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
