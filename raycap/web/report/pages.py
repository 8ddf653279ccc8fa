"""Filling the templates of the report and the model card, and writing an audit's page.

An HTML page is one file of a few megabytes at most, with no script and no outside request. This
module loads no torch, so that `raycap audit` refuses a bad `--out` at once.
"""

import base64
import contextlib
import io
import re
from collections import Counter
from typing import Any

import jinja2
from markupsafe import Markup
from PIL import Image

import raycap
from raycap.data.findings import Audit
from raycap.data.readers.streaming import stream_samples
from raycap.data.samples import BadSample, Sample
from raycap.errors import RaycapError
from raycap.progress import sanitize
from raycap.storage import Location
from raycap.web.report.glossary import MEANINGS

_AUDIT_IMAGE_SIDE = 256
MOST_CAPTIONS, MOST_REPEATS, MOST_PAIRS = 200, 20, 50  # On the audit's page.
_NAMES = {f"Bleu_{order}": f"BLEU-{order}" for order in range(1, 5)}
_NAMES |= {"ROUGE_L": "ROUGE-L", "validation_loss": "validation"}
_USER = re.compile(r"(?<=://)(?:[^/\s:]*:\S*|[^/\s]*)@")
_QUERY = re.compile(r"(://[^\s?]*)\?\S*")


def check_page_file(out: str) -> Location:
    """Check an audit's `--out` first, so that a mistake cannot replace a photo or caption file."""
    file = Location.of(out)
    if file.is_dir() or not file.name.lower().endswith((".html", ".htm")):
        raise RaycapError(
            f"--out {out}: name an .html file for a page, or a .csv file for a table to review."
        )
    return file


def audit_page(audit: Audit) -> str:
    from raycap.web.attention import picture  # It loads torch.

    findings, pairs = audit.findings[:MOST_CAPTIONS], audit.duplicates[:MOST_PAIRS]
    keys = {x.image.key for x in findings} | {image.key for pair in pairs for image in pair}
    pictures = {}
    for sample in stream_samples(audit.source, keys):
        if isinstance(sample, Sample):
            # It may have changed since it was scored, which must not cost the whole audit.
            with contextlib.suppress(BadSample):
                pictures[sample.key] = embedded(picture(sample.image, _AUDIT_IMAGE_SIDE), 70)
    page = fill(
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


def name_of(stored: str) -> str:
    """A stored name as a reader would say it."""
    if stored in _NAMES:
        return _NAMES[stored]
    if stored.endswith("_loss"):
        return f"train: {stored.removesuffix('_loss')}"
    return stored.replace("_gamma", " γ").replace("_", " ")


def without_secrets(text: str) -> str:
    """Drop the user, the password and the query of each URI."""
    return _QUERY.sub(r"\1", _USER.sub("", text))


def fill(template: str, hide_secrets: bool = True, **values: Any) -> str:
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
    environment.globals |= {"version": raycap.__version__, "meanings": MEANINGS} | values
    # JSON can hold half a surrogate pair, which UTF-8 cannot.
    return environment.get_template(template).render().encode(errors="replace").decode()


def _hide_secrets(value: object) -> object:
    is_text = isinstance(value, str) and not isinstance(value, Markup)
    return without_secrets(str(value)) if is_text else value


def embedded(image: Image.Image, quality: int = 78) -> str:
    file = io.BytesIO()
    # Pillow would copy a photo's own comment into its thumbnail.
    image.save(file, "JPEG", quality=quality, optimize=True, comment=b"")
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
