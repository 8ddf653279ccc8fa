"""The documents that raycap fills from templates: a run's report, its model card, and an audit.

An HTML page is one file of a few megabytes at most, with no script and no outside request. The
card is a Hugging Face model card, which quotes no caption and gives no path.
"""

import base64
import contextlib
import io
import re
from collections import Counter
from typing import Any

import jinja2
import numpy as np
from huggingface_hub import EvalResult, ModelCardData
from markupsafe import Markup
from PIL import Image

import raycap
from raycap.data.findings import Audit
from raycap.data.readers.streaming import stream_samples
from raycap.data.samples import BadSample, Sample
from raycap.errors import RaycapError
from raycap.progress import duration, sanitize, say
from raycap.storage import Location, fingerprint
from raycap.web.attention import text_spans
from raycap.web.overlay import fitted, picture, spotlight
from raycap.web.report import charts
from raycap.web.report.summary import RunSummary, name_of

IMAGE_SIDE = 384
_TILE_SIDE, _AUDIT_IMAGE_SIDE = 192, 256
MOST_CAPTIONS, MOST_REPEATS, MOST_PAIRS = 200, 20, 50  # On the audit's page.
_SEAL = "\n<!-- raycap writes this card again until you edit it: {} -->\n"
_HUB_ID = re.compile(r"(?!torchvision/)\w[\w.-]*/[\w.-]+")
_USER = re.compile(r"(?<=://)(?:[^/\s:]*:\S*|[^/\s]*)@")
_QUERY = re.compile(r"(://[^\s?]*)\?\S*")


def report_page(summary: RunSummary) -> str:
    def tile(image: Image.Image, alpha: np.ndarray) -> Image.Image:
        return spotlight(fitted(image, _TILE_SIDE, _TILE_SIDE), alpha, summary.config.encoder)

    gallery = [(group, x) for group, examples in summary.gallery.items() for x in examples]
    aspects = [x.image.width / x.image.height for _, x in gallery if x.image]
    return _fill(
        "report.html",
        run=summary,
        explained=[(group, example) for group, example in gallery if example.explanation],
        # The gallery's frames take the shape that most of its images have.
        aspect=round(float(np.clip(np.median(aspects or [1]), 0.8, 1.8)), 3),
        charts=charts,
        text_spans=text_spans,
        tile=tile,
        embedded=_embedded,
        duration=duration,
    )


def write_card(summary: RunSummary, model: Location) -> None:
    """Write `model/README.md`, unless somebody has edited it, to add a licence for instance."""
    if not summary.model:
        return
    target = model / "README.md"
    if target.exists():
        before = target.read_bytes().decode(errors="replace")
        if before != _sealed(before.rpartition("\n<!--")[0]):
            say(f"{target} was edited, so it stays as it is. Delete it to get a new one.")
            return
    target.write_bytes(_sealed(_card(summary)).encode())


def _sealed(card: str) -> str:
    return card + _SEAL.format(fingerprint(card))


def _card(summary: RunSummary) -> str:
    name, data = _plain(summary.name), _last_name(summary.data)
    base = summary.base_name
    on_hub = _HUB_ID.fullmatch(base) and not Location.of(base).exists()
    dataset_id = re.sub(r"[^\w.-]+", "-", data, flags=re.ASCII)
    results = [
        EvalResult("image-to-text", dataset_id, data, metric, round(value, 4), dataset_split="test")
        for metric, value, _ in summary.score_rows()
    ]
    metadata = ModelCardData(
        library_name="raycap",
        pipeline_tag="image-to-text",
        tags=["image-captioning"],
        base_model=base if on_hub and summary.config.encoder.pretrained else None,
        model_name=name,
        eval_results=results or None,
    )
    is_folder = not on_hub and not base.startswith("torchvision/")
    return _fill(
        "card.md",
        run=summary,
        metadata=metadata.to_yaml(),
        name=name,
        data=data,
        encoder=_last_name(base) if is_folder else _plain(base),
    )


def _last_name(place: str) -> str:
    return _plain(without_secrets(place).rstrip("/").rpartition("/")[2])


def _plain(text: str) -> str:
    """Make text safe inside a Markdown code span, and in the metadata."""
    return re.sub(r"[^\w .,*{}/+=-]|-(?=--)", "_", text).strip() or "_"


def check_page_file(out: str) -> Location:
    """Check an audit's `--out` first, so that a mistake cannot replace a photo or caption file."""
    file = Location.of(out)
    if file.is_dir() or not file.name.lower().endswith((".html", ".htm")):
        raise RaycapError(f"--out {out}: name an .html file. For a list, use --json.")
    return file


def audit_page(audit: Audit) -> str:
    findings, pairs = audit.findings[:MOST_CAPTIONS], audit.duplicates[:MOST_PAIRS]
    keys = {x.image.key for x in findings} | {image.key for pair in pairs for image in pair}
    pictures = {}
    for sample in stream_samples(audit.source, keys):
        if isinstance(sample, Sample):
            # It may have changed since it was scored, which must not cost the whole audit.
            with contextlib.suppress(BadSample):
                pictures[sample.key] = _embedded(picture(sample.image, _AUDIT_IMAGE_SIDE), 70)
    page = _fill(
        "audit.html",
        hide_secrets=False,  # A caption's URL must show as it is.
        audit=audit,
        data=without_secrets(audit.data),
        findings=findings,
        pairs=pairs,
        repeats=Counter(audit.repeats).most_common(MOST_REPEATS),
        pictures=pictures,
        aspect=1.25,
    )
    return sanitize(page)


def without_secrets(text: str) -> str:
    """Drop the user, the password and the query of each URI."""
    return _QUERY.sub(r"\1", _USER.sub("", text))


def _fill(template: str, hide_secrets: bool = True, **values: Any) -> str:
    """Every value passes one filter, so that no URI brings its secret along."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=jinja2.select_autoescape(["html"]),
        undefined=jinja2.StrictUndefined,
        finalize=_hide_secrets if hide_secrets else None,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {
        "name": name_of,
        "count": "{:,}".format,
        "score": lambda value: "–" if value is None else f"{value:.3f}",
        "g": lambda value: f"{value:g}".replace("-", "−"),
    }
    environment.globals |= {"version": raycap.__version__} | values
    # JSON can hold half a surrogate pair, which UTF-8 cannot.
    return environment.get_template(template).render().encode(errors="replace").decode()


def _hide_secrets(value: object) -> object:
    is_text = isinstance(value, str) and not isinstance(value, Markup)
    return without_secrets(str(value)) if is_text else value


def _embedded(image: Image.Image, quality: int = 78) -> str:
    file = io.BytesIO()
    # Pillow would copy a photo's own comment into its thumbnail.
    image.save(file, "JPEG", quality=quality, optimize=True, comment=b"")
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
