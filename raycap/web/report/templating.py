"""Filling templates. Every value passes one filter, so that no URI brings its secret along."""

import re
from typing import Any

import jinja2
from markupsafe import Markup

import raycap
from raycap.web.report import tables

_USER = re.compile(r"(?<=://)(?:[^/\s:]*:\S*|[^/\s]*)@")
_QUERY = re.compile(r"(://[^\s?]*)\?\S*")


def without_secrets(text: str) -> str:
    """Drop the user, the password and the query of each URI."""
    return _QUERY.sub(r"\1", _USER.sub("", text))


def fill(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=jinja2.select_autoescape(["html"]),
        undefined=jinja2.StrictUndefined,
        finalize=_printed,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"name": tables.name_of, "count": "{:,}".format, "score": _score}
    environment.filters["g"] = lambda value: f"{value:g}".replace("-", "−")
    environment.globals |= {"tables": tables, "version": raycap.__version__} | values
    # JSON can hold half a surrogate pair, which UTF-8 cannot.
    return environment.get_template(template).render().encode(errors="replace").decode()


def _printed(value: object) -> object:
    is_text = isinstance(value, str) and not isinstance(value, Markup)
    return without_secrets(str(value)) if is_text else value


def _score(value: float | None) -> str:
    return "–" if value is None else f"{value:.3f}"
