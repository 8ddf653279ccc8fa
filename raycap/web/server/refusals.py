"""How the server says no: a plain sentence, and the field that is at fault if one is.

A sentence names no other field, so a page can put its own label before it.
"""

from typing import Any

from fastapi import Request
from fastapi.responses import JSONResponse
from pydantic import ValidationError
from starlette.exceptions import HTTPException

from raycap.errors import RaycapError
from raycap.web.server.schema import AllRequestSettings, RequestSettings

_SCHEMAS = AllRequestSettings.model_json_schema()["properties"]


class Refused(HTTPException):
    def __init__(self, status: int, sentence: str, field: str | None = None) -> None:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}.get(status)
        super().__init__(status, f"{field}: {sentence}" if field else sentence, headers)
        self.field = field


def response(error: HTTPException) -> JSONResponse:
    body = {"detail": error.detail, "field": error.field if isinstance(error, Refused) else None}
    return JSONResponse(body, error.status_code, error.headers)


async def answer_refusal(request: Request, error: Any) -> JSONResponse:
    return response(error)


def unprocessable(error: RaycapError) -> Refused:
    """A model's error begins with the setting that is at fault, if one is."""
    name, _, sentence = str(error).partition(": ")
    return Refused(422, sentence, name) if name in _SCHEMAS else Refused(422, str(error))


def checked_settings(given: dict[str, Any]) -> RequestSettings:
    try:
        return AllRequestSettings.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
    field = str(first["loc"][0]) if first["loc"] else None
    if field is None or first["type"] == "value_error":  # These sentences are raycap's own.
        raise Refused(422, first["msg"].removeprefix("Value error, "), field)
    raise Refused(422, _what_is_wanted(field, given[field]), field)


def _what_is_wanted(field: str, value: str) -> str:
    schema = _SCHEMAS[field].get("anyOf", [_SCHEMAS[field]])[0]
    if schema["type"] == "boolean":
        return f"{value!r} is neither true nor false."
    if schema["type"] == "string":
        return f"it has {len(value):,} characters, and {schema['maxLength']:,} is the most."
    kind = "a whole number" if schema["type"] == "integer" else "a number"
    return f"{value!r} is not {kind} from {schema['minimum']:,g} to {schema['maximum']:,g}."
