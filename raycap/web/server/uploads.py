"""Reading a request's form within limits of size and time, and naming what is wrong with it."""

import asyncio
from collections.abc import Iterable

from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import Message

from raycap.errors import RaycapError
from raycap.web.server.schema import RequestSettings

SECONDS_TO_UPLOAD = 60.0
_FORM_BYTES = 16_384  # Besides the image: boundaries, headers and settings.
_MOST_FIELDS = 32
_MOST_CHARACTERS = 64
_HOW = "Send multipart/form-data with a file in the field 'image': curl -F image=@photo.jpg"


async def read_upload(request: Request, most_bytes: int) -> tuple[bytes, RequestSettings]:
    """The image, and the settings of the form and of the query."""
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise HTTPException(415, f"The request is no multipart form. {_HOW}")
    try:
        async with asyncio.timeout(SECONDS_TO_UPLOAD):
            form = await _limited(request, most_bytes).form(max_files=1, max_fields=_MOST_FIELDS)
    except TimeoutError:
        raise HTTPException(408, f"The upload took over {SECONDS_TO_UPLOAD:g} seconds.") from None
    except ClientDisconnect:
        raise HTTPException(400, "The upload was broken off.") from None
    try:
        image = form.get("image")
        if not isinstance(image, UploadFile):
            raise HTTPException(422, f"image: the form has no such file. {_HOW}")
        if (image.size or 0) > most_bytes:
            raise _too_large(most_bytes)
        fields = [(name, value) for name, value in form.multi_items() if isinstance(value, str)]
        return await image.read(), read_settings(request.query_params.multi_items() + fields)
    finally:
        await form.close()


def read_settings(fields: Iterable[tuple[str, str]]) -> RequestSettings:
    # An HTML form sends its blank fields too.
    given = {name: value for name, value in fields if value}
    for name, value in given.items():
        if max(len(name), len(value)) > _MOST_CHARACTERS:
            raise HTTPException(422, f"{name[:_MOST_CHARACTERS]}: too long for a setting.")
    try:
        return RequestSettings.checked(given, "")
    except RaycapError as error:
        raise HTTPException(422, str(error)) from None


def _limited(request: Request, most_bytes: int) -> Request:
    """The same request, which fails once too much has come: a chunked body declares no length."""
    left = most_bytes + _FORM_BYTES
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > left:
        raise _too_large(most_bytes)

    async def receive() -> Message:
        nonlocal left
        message = await request.receive()
        left -= len(message.get("body", b""))
        if left < 0:
            raise _too_large(most_bytes)
        return message

    return Request(request.scope, receive)


def _too_large(most_bytes: int) -> HTTPException:
    return HTTPException(413, f"image: larger than {most_bytes / 1e6:g} MB. Send a smaller one.")
