"""Reading a request's form within limits of size and time, and naming what is wrong with it."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass, field
from typing import Any

from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import Message

from raycap.errors import RaycapError
from raycap.web.server.schema import AllRequestSettings, RequestSettings

SECONDS_TO_UPLOAD = 60.0
SECONDS_OF_GRACE = 2.0  # Until then, an upload is not judged by its speed.
_FORM_BYTES = 16_384  # Besides the image: boundaries, headers and settings.
_MOST_FIELDS = 128
_MOST_CHARACTERS = 64
_LISTS = "ban", "require"  # The settings that a request may give more than once.
_TEXTS = "prompt", "prefix", *_LISTS  # They have their own limits of length.
_HOW = "Send multipart/form-data with a file in the field 'image': curl -F image=@photo.jpg"


@dataclass(eq=False)
class _Upload:
    deadline: asyncio.Timeout
    began: float = field(default_factory=time.monotonic)
    received: int = 0
    displaced: bool = False


class Uploads:
    """The uploads in progress. Without a bound, stalled ones would keep all other clients out."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._open: set[_Upload] = set()

    def __len__(self) -> int:
        return len(self._open)

    @contextlib.asynccontextmanager
    async def slot(self) -> AsyncIterator[_Upload]:
        if len(self._open) >= self._most:
            self._displace_slowest()
        upload = _Upload(asyncio.timeout(SECONDS_TO_UPLOAD))
        try:
            async with upload.deadline:
                self._open.add(upload)
                yield upload
        except TimeoutError:
            if upload.displaced:
                raise HTTPException(408, "The upload was the slowest of too many.") from None
            cause = f"The upload took over {SECONDS_TO_UPLOAD:g} seconds."
            raise HTTPException(408, cause) from None
        finally:
            self._open.discard(upload)

    def _displace_slowest(self) -> None:
        """Refusing the newcomer instead would let stalled clients keep all others out."""
        now = time.monotonic()
        old = [one for one in self._open if now - one.began > SECONDS_OF_GRACE]
        if not old:
            cause = f"The server is busy with {len(self)} uploads. Try again in a moment."
            raise HTTPException(503, cause, {"Retry-After": "1"})
        slowest = min(old, key=lambda one: one.received / (now - one.began))
        self._open.remove(slowest)
        if not slowest.deadline.expired():
            slowest.displaced = True
            slowest.deadline.reschedule(0)


async def read_upload(
    request: Request, most_bytes: int, uploads: Uploads
) -> tuple[bytes, RequestSettings]:
    """The image, and the settings of the form and of the query."""
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise HTTPException(415, f"The request is no multipart form. {_HOW}")
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > most_bytes + _FORM_BYTES:
        raise _too_large(most_bytes)
    try:
        async with uploads.slot() as upload:
            limited = _limited(request, most_bytes, upload)
            form = await limited.form(max_files=1, max_fields=_MOST_FIELDS)
    except ClientDisconnect:
        raise HTTPException(400, "The upload was broken off.") from None
    try:
        image = form.get("image")
        if not isinstance(image, UploadFile):
            raise HTTPException(422, f"image: the form has no such file. {_HOW}")
        if not image.size:
            raise HTTPException(422, "image: the file is empty.")
        if image.size > most_bytes:
            raise _too_large(most_bytes)
        fields = [(name, value) for name, value in form.multi_items() if isinstance(value, str)]
        return await image.read(), read_settings(request.query_params.multi_items() + fields)
    finally:
        await form.close()


def read_settings(fields: Iterable[tuple[str, str]]) -> RequestSettings:
    given: dict[str, Any] = {}
    for name, value in fields:
        if not value:  # An HTML form sends its blank fields too.
            continue
        if name not in _TEXTS and max(len(name), len(value)) > _MOST_CHARACTERS:
            raise HTTPException(422, f"{name[:_MOST_CHARACTERS]}: too long for a setting.")
        if name in _LISTS:
            given.setdefault(name, []).append(value)
        else:
            given[name] = value
    try:
        return AllRequestSettings.checked(given, "")
    except RaycapError as error:
        raise HTTPException(422, str(error)) from None


def _limited(request: Request, most_bytes: int, upload: _Upload) -> Request:
    """The same request, which fails once too much has come: a chunked body declares no length."""

    async def receive() -> Message:
        message = await request.receive()
        upload.received += len(message.get("body", b""))
        if upload.received > most_bytes + _FORM_BYTES:
            raise _too_large(most_bytes)
        return message

    return Request(request.scope, receive)


def _too_large(most_bytes: int) -> HTTPException:
    return HTTPException(413, f"image: larger than {most_bytes / 1e6:g} MB. Send a smaller one.")
