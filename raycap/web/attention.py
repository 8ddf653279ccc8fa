"""Explaining one image's caption, for the report and for `raycap caption --attention`.

An explanation is the caption, where the model looked for each part of it, and what the dials
change. Attention is laid over the image as brightness, so it needs no colour to be read.
"""

import contextlib
import functools
import hashlib
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from raycap.config import DecodeConfig, EncoderConfig
from raycap.data.images import UprightImage, open_upright
from raycap.models.base import CaptionModel
from raycap.models.outputs import AttentionStep, Hypothesis
from raycap.storage import Location, fingerprint
from raycap.text.decompose import FULL_STOP, ParsedCaption
from raycap.text.tokens import normalise

PAPER, INK, FAINT = "#ffffff", "#1a1f2b", "#5c6577"
_ATTRIBUTE_INK, _ATTRIBUTE_TINT = "#8a3c00", "#ffe9d1"
_SHADE, _OUTLINE = (12, 16, 32), (255, 197, 61)
_LEAST_LIGHT = 0.22  # What was not attended to must still be recognisable.
_WHITE = 235  # An image whose median is this bright is a drawing on paper.
# Usual on Linux, then on macOS. Pillow's own font, the last resort, has little beyond ASCII.
_FONTS = {False: ("DejaVuSans.ttf", "Arial.ttf"), True: ("DejaVuSans-Bold.ttf", "Arial Bold.ttf")}
_LINE_HEIGHT = 1.55
_IMAGE_SIDE = 416
_TILE, _GAP, _COLUMNS, _MARGIN = 200, 16, 6, 28
_WIDTH = _COLUMNS * (_TILE + _GAP) - _GAP
_LONGEST_STEM = 48  # Characters of up to 4 bytes, in a name of at most 255.


@dataclass(frozen=True)
class Explanation:
    caption: Hypothesis
    steps: list[AttentionStep]  # Empty if the model has no attention.
    dial_examples: list[tuple[dict[str, float], Hypothesis]]  # Settings, and their caption.


def explain(model: CaptionModel, features: np.ndarray, settings: DecodeConfig) -> Explanation:
    """`features` are a batch of one image."""

    def caption(**dials: float) -> Hypothesis:
        return model.generate_best(features, settings.updated(**dials))[0]

    best = caption()
    steps = model.attention_steps(features, best) if model.has_attention else []
    examples = [(dials, caption(**dials)) for dials in model.config.capabilities.dial_examples]
    return Explanation(best, steps, examples)


def text_spans(caption: ParsedCaption) -> list[tuple[str, bool]]:
    """The caption in pieces, each with whether it is an attribute. Spaces go between them."""
    if caption.text != caption.parts.text():
        return _written_spans(caption)
    spans: list[tuple[str, bool]] = []
    for word, attributes in zip(caption.parts.skeleton, caption.parts.attributes, strict=True):
        if attributes:
            spans.append((" ".join(attributes), True))
        if word == FULL_STOP and spans:
            word = spans.pop()[0] + word
        spans.append((word, False))
    return spans


def _written_spans(caption: ParsedCaption) -> list[tuple[str, bool]]:
    """A piece between spaces takes the role of its first word, or else that of the piece before."""
    is_attribute: list[bool] = []  # For each normalised word.
    for word, attributes in zip(caption.parts.skeleton, caption.parts.attributes, strict=True):
        is_attribute += [True for _ in attributes]
        if word != FULL_STOP:
            is_attribute.append(False)
    spans: list[tuple[str, bool]] = []
    start = 0
    for piece in caption.text.split():
        end = start + len(normalise(piece))
        roles = is_attribute[start:end]
        start = end
        if spans and (not roles or roles[0] == spans[-1][1]):
            text, role = spans.pop()
            spans.append((f"{text} {piece}", role))
        else:
            spans.append((piece, bool(roles) and roles[0]))
    return spans


def picture(content: bytes, side: int) -> Image.Image:
    """Upright RGB as the encoder gets it, but not squashed. Its longer side is `side`."""
    with open_upright(content, side) as image:
        return fitted(image, side, side)


def fitted(image: Image.Image | UprightImage, width: int, height: int) -> Image.Image:
    scale = min(width / image.size[0], height / image.size[1])
    size = max(round(image.size[0] * scale), 1), max(round(image.size[1] * scale), 1)
    return image.resize(size, Image.Resampling.LANCZOS)


def seen_span(encoder: EncoderConfig) -> tuple[float, float]:
    """The part of each side that the grid covers, in fractions: all, or the cropped centre."""
    side = encoder.resize or encoder.size
    margin = (side - encoder.size) // 2
    return margin / side, (margin + encoder.size) / side


def spotlight(image: Image.Image, alpha: np.ndarray, encoder: EncoderConfig) -> Image.Image:
    """Darken `image` except where α [L] is high. Each map is scaled to its own peak.

    A line at half the peak shows attention to things that are dark themselves. A drawing on white
    needs none, and it would pass for one of the strokes.
    """
    side = math.isqrt(len(alpha))
    grid = (alpha / alpha.max()).reshape(side, side).astype(np.float32)
    near, far = seen_span(encoder)
    left, top = (math.floor(length * near) for length in image.size)
    right, bottom = (math.ceil(length * far) for length in image.size)
    smooth = Image.fromarray(grid).resize((right - left, bottom - top), Image.Resampling.BICUBIC)
    light, line = np.zeros((2, image.height, image.width), np.float32)
    light[top:bottom, left:right] = np.asarray(smooth).clip(0, 1)
    if np.median(np.asarray(image)) < _WHITE:
        line[top:bottom, left:right] = _contour_at_half(np.asarray(smooth))
    return _painted(_painted(image, _SHADE, (1 - _LEAST_LIGHT) * (1 - light)), _OUTLINE, line)


def _contour_at_half(values: np.ndarray) -> np.ndarray:
    """A smooth line, about a pixel wide, where `values` cross 0.5."""
    slope = np.hypot(*np.gradient(np.pad(values, 1, "edge")))[1:-1, 1:-1]
    return (1.2 - np.abs(values - 0.5) / np.maximum(slope, 1e-9)).clip(0, 1)


def _painted(image: Image.Image, colour: tuple[int, int, int], cover: np.ndarray) -> Image.Image:
    mask = Image.fromarray((255 * cover).astype(np.uint8))
    return Image.composite(Image.new("RGB", image.size, colour), image, mask)


def save_sheet(
    folder: Location, name: str, content: bytes, shown: Explanation, encoder: EncoderConfig
) -> Location:
    """Draw the explanation of the image file `content` into a PNG in `folder`."""
    path = PurePosixPath(name)
    title = "".join(c if c.isprintable() else " " for c in path.name[:200])
    sheet = _draw_sheet(title, picture(content, _IMAGE_SIDE), shown, encoder)
    # Images in other folders or shards may have the same name, and so may a user's own file.
    mark = fingerprint(name, hashlib.sha256(content).hexdigest())[:12]
    stem = re.sub(r"[^\w-]+", "_", path.stem)[:_LONGEST_STEM].strip("_-") or "image"
    target = folder / f"{stem}-{mark}.png"
    with target.writing() as file:
        sheet.save(file, "PNG")
    return target


def _draw_sheet(
    name: str, image: Image.Image, shown: Explanation, encoder: EncoderConfig
) -> Image.Image:
    """The image and its captions above, and the attention maps below."""
    width = _WIDTH - image.width - _MARGIN
    heading = [label(name, 14, width), caption_block(shown.caption, 24, width)]
    texts = [column(heading, 2), *(_dial_example(*each, width) for each in shown.dial_examples)]
    blocks = [row([image, column(texts, _GAP)], _MARGIN)]
    for start in range(0, len(shown.steps), _COLUMNS):
        blocks.append(_tiles(image, shown.steps[start : start + _COLUMNS], encoder))
    if not shown.steps:
        blocks.append(label("This model has no attention to show.", 16, _WIDTH))
    return ImageOps.expand(column(blocks, _MARGIN), _MARGIN, PAPER)


def _dial_example(settings: dict[str, float], caption: ParsedCaption, width: int) -> Image.Image:
    flags = " ".join(f"--{name.replace('_', '-')} {value:g}" for name, value in settings.items())
    return column([label(flags, 13, width), caption_block(caption, 16, width)], 0)


def _tiles(
    image: Image.Image, steps: Sequence[AttentionStep], encoder: EncoderConfig
) -> Image.Image:
    small = fitted(image, _TILE, _TILE)
    lines = [row([caption_block(step.caption, 16, _TILE) for step in steps], _GAP)]
    for kind in steps[0].maps:
        name = label(kind, 12, _TILE)
        maps = [spotlight(small, step.maps[kind], encoder) for step in steps]
        lines.append(row([column([lit, name], 0) for lit in maps], _GAP))
    return column(lines, 4)


@functools.cache
def _font(size: int, bold: bool = False) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    for name in _FONTS[bold]:
        with contextlib.suppress(OSError):
            return ImageFont.truetype(name, size)
    return ImageFont.load_default(size)


def label(text: str, size: int, width: int) -> Image.Image:
    """One faint line of text, cut at `width`."""
    line = Image.new("RGB", (width, round(size * _LINE_HEIGHT)), PAPER)
    ImageDraw.Draw(line).text((0, line.height / 2), text, FAINT, _font(size), anchor="lm")
    return line


def caption_block(parsed: ParsedCaption, size: int, width: int) -> Image.Image:
    """The caption wrapped at `width`, with its attributes tinted and its skeleton in bold."""
    height = round(size * _LINE_HEIGHT)
    space = size * 0.4
    words = [(word, tinted) for text, tinted in text_spans(parsed) for word in text.split()]
    placed = []
    x, line = space / 2, 0
    for word, tinted in words:
        length = _font(size, not tinted).getlength(word)
        if x + length + space / 2 > width and x > space:
            x, line = space / 2, line + 1
        placed.append((word, tinted, x, length, (line + 0.5) * height))
        x += length + space
    block = Image.new("RGB", (width, (line + 1) * height), PAPER)
    pen = ImageDraw.Draw(block)
    for word, tinted, x, length, y in placed:
        if tinted:
            box = (x - space / 2, y - size * 0.66, x + length + space / 2, y + size * 0.66)
            pen.rectangle(box, _ATTRIBUTE_TINT)
        ink = _ATTRIBUTE_INK if tinted else INK
        pen.text((x, y), word, ink, _font(size, not tinted), anchor="lm")
    return block


def row(blocks: Sequence[Image.Image], gap: int) -> Image.Image:
    width = sum(block.width + gap for block in blocks) - gap
    whole = Image.new("RGB", (width, max(block.height for block in blocks)), PAPER)
    left = 0
    for block in blocks:
        whole.paste(block, (left, 0))
        left += block.width + gap
    return whole


def column(blocks: Sequence[Image.Image], gap: int) -> Image.Image:
    flip = Image.Transpose.TRANSPOSE
    return row([block.transpose(flip) for block in blocks], gap).transpose(flip)
