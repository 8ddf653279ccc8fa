"""Reading a request's form within limits of size and time, and noticing when its client leaves."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from starlette.datastructures import UploadFile
from starlette.requests import ClientDisconnect, Request
from starlette.types import Message

from raycap.web.server.refusals import Refused, checked_settings
from raycap.web.server.schema import AllRequestSettings, RequestSettings

Answer = TypeVar("Answer")

SECONDS_TO_UPLOAD = 60.0
SECONDS_OF_GRACE = 2.0  # Until then, an upload is not judged by its speed.
_FORM_BYTES = 16_384  # Besides the image: boundaries, headers and settings.
_MOST_FIELDS = 128
_MOST_CHARACTERS = 64
_MOST_CHARACTERS_IN_ALL = 100_000  # The longest list of banned words has 61,000.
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
                raise Refused(408, "The upload was the slowest of too many.") from None
            cause = f"The upload took over {SECONDS_TO_UPLOAD:g} seconds."
            raise Refused(408, cause) from None
        except ClientDisconnect:
            raise Refused(400, "The upload was broken off.") from None
        finally:
            self._open.discard(upload)

    def _displace_slowest(self) -> None:
        """Refusing the newcomer instead would let stalled clients keep all others out."""
        now = time.monotonic()
        old = [one for one in self._open if now - one.began > SECONDS_OF_GRACE]
        if not old:
            cause = f"The server is busy with {len(self)} uploads. Try again in a moment."
            raise Refused(503, cause)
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
        raise Refused(415, f"The request is no multipart form. {_HOW}")
    too_large = Refused(413, f"larger than {most_bytes / 1e6:g} MB. Send a smaller one.", "image")
    async with _limited(request, most_bytes + _FORM_BYTES, too_large, uploads) as limited:
        form = await limited.form(max_files=1, max_fields=_MOST_FIELDS)
    try:
        image = form.get("image")
        if not isinstance(image, UploadFile):
            raise Refused(422, f"the form has no such file. {_HOW}", "image")
        if not image.size:
            raise Refused(422, "the file is empty.", "image")
        if image.size > most_bytes:
            raise too_large
        fields = [(name, value) for name, value in form.multi_items() if isinstance(value, str)]
        return await image.read(), read_settings(request.query_params.multi_items() + fields)
    finally:
        await form.close()


async def read_body(request: Request, most_bytes: int, uploads: Uploads) -> bytes:
    too_large = Refused(413, f"The request is larger than {most_bytes / 1e6:g} MB.")
    async with _limited(request, most_bytes, too_large, uploads) as limited:
        return await limited.body()


def read_settings(fields: Iterable[tuple[str, str]]) -> RequestSettings:
    given: dict[str, Any] = {}
    room = _MOST_CHARACTERS_IN_ALL
    for name, value in fields:
        if not value.strip():  # An HTML form sends its blank fields too.
            continue
        room -= len(value)
        is_long = name not in _TEXTS and len(value) > _MOST_CHARACTERS
        if name in AllRequestSettings.model_fields and (is_long or room < 0):
            raise Refused(422, f"too long, at {len(value):,} characters.", name)
        if name in _LISTS:
            given.setdefault(name, []).append(value)
        else:
            given[name[:_MOST_CHARACTERS]] = value
    return checked_settings(given)


async def while_connected(request: Request, work: Awaitable[Answer]) -> Answer:
    """Cancel `work` if the client leaves, which uvicorn does not do. The body is read already."""

    async def until_left() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass

    working, leaving = asyncio.ensure_future(work), asyncio.create_task(until_left())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise Refused(499, "The client has left.")  # nginx's code, which only logs will show.
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()


@contextlib.asynccontextmanager
async def _limited(
    request: Request, most_bytes: int, too_large: Refused, uploads: Uploads
) -> AsyncIterator[Request]:
    """The same request, which fails once too much has come: a chunked body declares no length."""

    async def receive() -> Message:
        message = await request.receive()
        upload.received += len(message.get("body", b""))
        if upload.received > most_bytes:
            raise too_large
        return message

    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and float(declared) > most_bytes:
        raise too_large
    async with uploads.slot() as upload:
        yield Request(request.scope, receive)
