"""The audit's page: one file of a few megabytes at most, with no script and no outside request."""

import base64
import io
from collections import Counter

import jinja2

import raycap
from raycap.data.findings import Audit
from raycap.data.readers.streaming import stream_samples
from raycap.data.samples import BadSample, Sample
from raycap.errors import RaycapError
from raycap.progress import sanitize
from raycap.storage import Location
from raycap.web.attention.overlay import picture
from raycap.web.report.templating import without_secrets

MOST_CAPTIONS, MOST_REPEATS, MOST_PAIRS = 200, 20, 50
_IMAGE_SIDE = 256


def check_page_file(out: str) -> Location:
    """Before the work, and so that a mistake cannot replace a photo or a caption file."""
    file = Location.of(out)
    if file.is_dir() or not file.name.lower().endswith((".html", ".htm")):
        raise RaycapError(f"--out {out}: name an .html file. For a list, use --json.")
    return file


def audit_page(audit: Audit) -> str:
    findings, pairs = audit.findings[:MOST_CAPTIONS], audit.duplicates[:MOST_PAIRS]
    keys = {x.image.key for x in findings} | {image.key for pair in pairs for image in pair}
    samples = (x for x in stream_samples(audit.source, keys) if isinstance(x, Sample))
    # The report's style sheet is shared. Its filter is not: a caption's URL must show as it is.
    folders = [jinja2.PackageLoader(f"raycap.web.{name}") for name in ("audit", "report")]
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader(folders), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["count"] = "{:,}".format
    page = environment.get_template("audit.html").render(
        audit=audit,
        data=without_secrets(audit.data),
        findings=findings,
        pairs=pairs,
        repeats=Counter(audit.repeats).most_common(MOST_REPEATS),
        pictures={sample.key: _embedded(sample) for sample in samples},
        version=raycap.__version__,
    )
    return sanitize(page)


def _embedded(sample: Sample) -> str:
    file = io.BytesIO()
    try:
        picture(sample.image, _IMAGE_SIDE).save(file, "JPEG", quality=70, comment=b"")
    except BadSample:  # It has changed since it was scored, which must not cost the whole audit.
        return ""
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
