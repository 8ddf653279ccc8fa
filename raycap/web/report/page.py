"""`report.html`: one file, with no script, that asks for nothing from elsewhere."""

import base64
import io
from collections.abc import Iterator

import numpy as np
from PIL import Image

from raycap.progress import duration
from raycap.web.attention.explainer import text_spans
from raycap.web.attention.overlay import fitted, spotlight
from raycap.web.report import plots
from raycap.web.report.summary import Example, RunSummary
from raycap.web.report.templating import fill

IMAGE_SIDE = 384
_TILE_SIDE = 192
_JPEG_QUALITY = 78


def report_page(summary: RunSummary) -> str:
    def tile(image: Image.Image, alpha: np.ndarray) -> Image.Image:
        return spotlight(fitted(image, _TILE_SIDE, _TILE_SIDE), alpha, summary.config.encoder)

    return fill(
        "report.html",
        run=summary,
        explained=list(_explained(summary)),
        aspect=_usual_aspect(summary),
        plots=plots,
        text_spans=text_spans,
        tile=tile,
        embedded=_embedded,
        duration=duration,
    )


def _explained(summary: RunSummary) -> Iterator[tuple[str, Example]]:
    for group, examples in summary.gallery.items():
        yield from ((group, example) for example in examples if example.explanation)


def _usual_aspect(summary: RunSummary) -> float:
    """The gallery's frames take the shape that most of its images have."""
    images = [example.image for group in summary.gallery.values() for example in group]
    aspects = [image.width / image.height for image in images if image]
    return round(float(np.clip(np.median(aspects or [1]), 0.8, 1.8)), 3)


def _embedded(image: Image.Image) -> str:
    file = io.BytesIO()
    # Pillow would copy a photo's own comment into its thumbnail.
    image.save(file, "JPEG", quality=_JPEG_QUALITY, optimize=True, comment=b"")
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
