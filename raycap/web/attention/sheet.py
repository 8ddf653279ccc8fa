"""An explanation as one picture: the image and its captions above, and the attention below."""

from collections.abc import Sequence
from functools import partial

from PIL import Image

from raycap.config import EncoderConfig
from raycap.models.outputs import AttentionStep
from raycap.text.decompose import ParsedCaption
from raycap.web.attention import lettering
from raycap.web.attention.explainer import Explanation
from raycap.web.attention.overlay import fitted, spotlight

IMAGE_SIDE = 416
_TILE, _GAP, _COLUMNS, _MARGIN = 200, 16, 6, 28
_WIDTH = _COLUMNS * (_TILE + _GAP) - _GAP


def draw_sheet(
    name: str, image: Image.Image, shown: Explanation, encoder: EncoderConfig
) -> Image.Image:
    width = _WIDTH - image.width - _MARGIN
    heading = [lettering.label(name, 14, width), lettering.caption(shown.caption, 24, width)]
    texts = [column(heading, 2), *(_dial_example(*each, width) for each in shown.dial_examples)]
    blocks = [row([image, column(texts, _GAP)], _MARGIN)]
    for start in range(0, len(shown.steps), _COLUMNS):
        blocks.append(_tiles(image, shown.steps[start : start + _COLUMNS], encoder))
    if not shown.steps:
        blocks.append(lettering.label("This model has no attention to show.", 16, _WIDTH))
    content = column(blocks, _MARGIN)
    size = (_WIDTH + 2 * _MARGIN, content.height + 2 * _MARGIN)
    sheet = Image.new("RGB", size, lettering.PAPER)
    sheet.paste(content, (_MARGIN, _MARGIN))
    return sheet


def _dial_example(settings: dict[str, float], caption: ParsedCaption, width: int) -> Image.Image:
    flags = " ".join(f"--{name.replace('_', '-')} {value:g}" for name, value in settings.items())
    return column([lettering.label(flags, 13, width), lettering.caption(caption, 16, width)], 0)


def _tiles(
    image: Image.Image, steps: Sequence[AttentionStep], encoder: EncoderConfig
) -> Image.Image:
    small = fitted(image, _TILE, _TILE)
    lines = [row([lettering.caption(step.caption, 16, _TILE) for step in steps], _GAP)]
    for kind in steps[0].maps:
        name = lettering.label(kind, 12, _TILE)
        maps = [spotlight(small, step.maps[kind], encoder) for step in steps]
        lines.append(row([column([lit, name], 0) for lit in maps], _GAP))
    return column(lines, 4)


def _stack(blocks: Sequence[Image.Image], gap: int, axis: int) -> Image.Image:
    along = sum(block.size[axis] + gap for block in blocks) - gap
    across = max(block.size[1 - axis] for block in blocks)
    whole, at = Image.new("RGB", (across, along) if axis else (along, across), lettering.PAPER), 0
    for block in blocks:
        whole.paste(block, (0, at) if axis else (at, 0))
        at += block.size[axis] + gap
    return whole


row, column = partial(_stack, axis=0), partial(_stack, axis=1)
