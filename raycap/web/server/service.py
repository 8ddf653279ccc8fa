"""One request's way through the server: admission, pixels or cached features, and the batch."""

import asyncio
import contextlib
import hashlib
import io
import logging
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TypeVar

from starlette.exceptions import HTTPException

from raycap.config import Dial
from raycap.data.samples import BadSample
from raycap.errors import RaycapError
from raycap.models.outputs import Hypothesis
from raycap.web.attention.overlay import picture
from raycap.web.dials.search import RangeSearch
from raycap.web.server.engine import CaptionJob, Engine
from raycap.web.server.schema import Captioned, RequestSettings
from raycap.web.server.sliders import narrowed

# Has `Engine.run` do a job, off the event loop and together with any others that wait.
Submit = Callable[[CaptionJob], Awaitable[list[Hypothesis] | Exception]]
_IMAGES_OPEN_AT_ONCE = 2  # A small file can decode to hundreds of megabytes.
_PREVIEW_SIDE = 1024
_T = TypeVar("_T")


def _as_jpeg(content: bytes) -> bytes:
    file = io.BytesIO()
    picture(content, _PREVIEW_SIDE).save(file, "JPEG", quality=90)
    return file.getvalue()


class Service:
    def __init__(self, engine: Engine, submit: Submit, max_requests: int) -> None:
        self._engine, self._submit, self._max_requests = engine, submit, max_requests
        self._readers = ThreadPoolExecutor(_IMAGES_OPEN_AT_ONCE, "read-image")
        self.requests = 0

    def refuse_if_full(self) -> None:
        if self.requests >= self._max_requests:
            cause = f"The server is busy with {self.requests} requests. Try again in a moment."
            raise HTTPException(503, cause, {"Retry-After": "1"})

    async def caption(self, content: bytes, request: RequestSettings) -> Captioned:
        with self._admitted():
            key = await asyncio.to_thread(lambda: hashlib.sha256(content).hexdigest())
            job = self._job(key, request)
            if job.features is None:
                job.pixels = await self._read(self._engine.encoder.transform, content)
            return await self._finish(job, key, request)

    async def caption_again(self, key: str, request: RequestSettings) -> Captioned:
        job = self._cached_job(key, request)
        with self._admitted():
            return await self._finish(job, key, request)

    async def dials(self, key: str) -> dict[str, Dial]:
        """Each trial is a job of its own, so that other requests are served in between."""
        job = self._cached_job(key, RequestSettings.checked({}, ""))
        capabilities = self._engine.model.config.capabilities
        search = RangeSearch(capabilities, job.settings)
        with self._admitted():
            for settings in search.trials():
                search.record(await self._generate(replace(job, settings=settings)))
        return narrowed(capabilities.dials, search.ranges)

    async def preview(self, content: bytes) -> bytes:
        with self._admitted():
            return await self._read(_as_jpeg, content)

    async def _read(self, reader: Callable[[bytes], _T], content: bytes) -> _T:
        try:
            return await asyncio.wrap_future(self._readers.submit(reader, content))
        except BadSample as error:
            raise HTTPException(422, f"image: {error}.") from None

    @contextlib.contextmanager
    def _admitted(self) -> Iterator[None]:
        self.refuse_if_full()
        self.requests += 1
        try:
            yield
        finally:
            self.requests -= 1

    def _job(self, key: str, request: RequestSettings) -> CaptionJob:
        settings = self._engine.tuned.updated(**request.model_dump(exclude={"attention", "n_best"}))
        try:
            self._engine.model.check_settings(settings)
        except RaycapError as error:
            raise HTTPException(422, str(error)) from None
        return CaptionJob(settings, features=self._engine.cache.get(key), count=request.n_best or 1)

    def _cached_job(self, key: str, request: RequestSettings) -> CaptionJob:
        job = self._job(key, request)
        if job.features is None:
            raise HTTPException(404, "This replica has no image of that key. POST it to /caption.")
        return job

    async def _generate(self, job: CaptionJob) -> list[Hypothesis]:
        found = await self._submit(job)
        if isinstance(found, RaycapError) and job.settings.constraints:
            raise HTTPException(422, str(found))
        if isinstance(found, Exception):
            logging.getLogger(__name__).error("The model failed.", exc_info=found)
            known = isinstance(found, RaycapError)
            raise HTTPException(500, str(found) if known else "The model failed: see its log.")
        return found

    async def _finish(self, job: CaptionJob, key: str, request: RequestSettings) -> Captioned:
        found = await self._generate(job)
        assert job.features is not None
        self._engine.cache[key] = job.features
        scored = await asyncio.to_thread(self._engine.scored, job.features, found)
        return Captioned(
            **scored[0].model_dump(exclude={"score"}),
            key=key,
            attention=self._engine.attention(found[0]) if request.attention else None,
            n_best=scored if request.n_best else None,
        )
