"""Captions drawn as pixels, with attributes tinted and the skeleton in bold."""

import contextlib
import functools

from PIL import Image, ImageDraw, ImageFont

from raycap.text.decompose import ParsedCaption
from raycap.web.attention.explainer import text_spans

PAPER, INK, FAINT = "#ffffff", "#1a1f2b", "#5c6577"
_ATTRIBUTE_INK, _ATTRIBUTE_TINT = "#8a3c00", "#ffe9d1"
# Usual on Linux, then on macOS. Pillow's own font, the last resort, has little beyond ASCII.
_FONTS = {False: ("DejaVuSans.ttf", "Arial.ttf"), True: ("DejaVuSans-Bold.ttf", "Arial Bold.ttf")}
_LINE_HEIGHT = 1.55


@functools.cache
def _font(size: int, bold: bool = False) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    for name in _FONTS[bold]:
        with contextlib.suppress(OSError):
            return ImageFont.truetype(name, size)
    return ImageFont.load_default(size)


def label(text: str, size: int, width: int) -> Image.Image:
    """One faint line, cut at `width`."""
    line = Image.new("RGB", (width, round(size * _LINE_HEIGHT)), PAPER)
    ImageDraw.Draw(line).text((0, line.height / 2), text, FAINT, _font(size), anchor="lm")
    return line


def caption(parsed: ParsedCaption, size: int, width: int) -> Image.Image:
    """Wrapped at `width`, and as tall as that makes it."""
    height, space = round(size * _LINE_HEIGHT), size * 0.4
    words = [(word, tinted) for text, tinted in text_spans(parsed) for word in text.split()]
    placed, x, row = [], space / 2, 0
    for word, tinted in words:
        length = _font(size, not tinted).getlength(word)
        if x + length + space / 2 > width and x > space:
            x, row = space / 2, row + 1
        placed.append((word, tinted, x, length, (row + 0.5) * height))
        x += length + space
    block = Image.new("RGB", (width, (row + 1) * height), PAPER)
    pen = ImageDraw.Draw(block)
    for word, tinted, x, length, y in placed:
        if tinted:
            box = (x - space / 2, y - size * 0.66, x + length + space / 2, y + size * 0.66)
            pen.rectangle(box, _ATTRIBUTE_TINT)
        ink = _ATTRIBUTE_INK if tinted else INK
        pen.text((x, y), word, ink, _font(size, not tinted), anchor="lm")
    return block
