"""Draw the README's plot from the first table of docs/results.md.

python -m benchmarks.readme_plot > docs/images/quality.svg
"""

import math
from dataclasses import dataclass
from html import escape
from pathlib import Path

RESULTS = Path(__file__).parents[1] / "docs/results.md"
WIDTH, HEIGHT = 760, 400
LEFT, RIGHT, TOP, BOTTOM = 60, 740, 44, 350
SPEEDS = (0.25, 0.5, 1, 2, 4, 8, 16, 32)
CIDERS = (0.2, 0.4, 0.6, 0.8, 1.0)
PRETRAINED = "Pretrained models as they are"
COLOURS = {
    "raycap, trained on 6,000 photos": "#1459c7",
    "raycap, trained on 300 photos": "#d9620a",
    PRETRAINED: "#5b6472",
}


@dataclass(frozen=True)
class Model:
    name: str
    group: str
    cider: float
    speed: float


def measured_models(page: str) -> list[Model]:
    """Those that have a speed, with their scores on the 200 photos."""
    table = next(block for block in page.split("\n\n") if block.startswith("| Model |"))
    models = []
    for row in table.splitlines()[2:]:
        name, photos, cider, _, _, speed = map(str.strip, row.split("|")[1:-1])
        group = f"raycap, trained on {photos} photos" if "`" in name else PRETRAINED
        if speed:
            models.append(Model(name.strip("`"), group, float(cider), float(speed)))
    return models


def x_of(speed: float) -> float:
    return LEFT + (RIGHT - LEFT) * math.log(speed / SPEEDS[0], SPEEDS[-1] / SPEEDS[0])


def y_of(cider: float) -> float:
    return BOTTOM + (TOP - BOTTOM) * (cider - CIDERS[0]) / (CIDERS[-1] - CIDERS[0])


def text(x: float, y: float, words: str, anchor: str = "middle", colour: str = "#333") -> str:
    place = f'x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}"'
    return f'<text {place} fill="{colour}">{escape(words)}</text>'


def labelled_dot(x: float, y: float, words: str, colour: str, on_left: bool = False) -> str:
    dot = f'<circle cx="{x:.0f}" cy="{y:.0f}" r="5" fill="{colour}"/>'
    return dot + text(
        x + (-9 if on_left else 9), y + 4, words, "end" if on_left else "start", colour
    )


def plot(models: list[Model]) -> str:
    parts = [f'<rect width="{WIDTH}" height="{HEIGHT}" fill="white"/>']
    for speed in SPEEDS:
        parts.append(f'<path d="M{x_of(speed):.0f} {TOP}V{BOTTOM}" stroke="#e6e8ec"/>')
        parts.append(text(x_of(speed), BOTTOM + 18, f"{speed:g}"))
    for cider in CIDERS:
        parts.append(f'<path d="M{LEFT} {y_of(cider):.0f}H{RIGHT}" stroke="#e6e8ec"/>')
        parts.append(text(LEFT - 8, y_of(cider) + 4, f"{cider:.1f}", "end"))
    parts.append(text(WIDTH / 2, HEIGHT - 10, "Images captioned a second, on two CPU cores"))
    quality = text(-(TOP + BOTTOM) / 2, 20, "Caption quality (CIDEr on Flickr8k)")
    parts.append(f'<g transform="rotate(-90)">{quality}</g>')
    for number, (group, colour) in enumerate(COLOURS.items()):
        parts.append(labelled_dot(LEFT + 5 + 250 * number, 18, group, colour))
    places = [(x_of(model.speed), y_of(model.cider)) for model in models]
    for model, (x, y) in zip(models, places, strict=True):
        is_blocked = any(0 < other - x < 50 and abs(level - y) < 13 for other, level in places)
        parts.append(labelled_dot(x, y, model.name, COLOURS[model.group], on_left=is_blocked))
    size = f'viewBox="0 0 {WIDTH} {HEIGHT}" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>"])


if __name__ == "__main__":
    print(plot(measured_models(RESULTS.read_text(encoding="utf-8"))))
