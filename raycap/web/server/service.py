"""One request's way through the server: admission, pixels or cached features, and the answer.

The event loop does no heavy work. Two threads decode images, and one runs the model.
"""

import asyncio
import contextlib
import hashlib
import io
import logging
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace

import numpy as np
from cachetools import LRUCache

from raycap.captioner import CaptionJob, load_engine
from raycap.config import DecodeConfig, Dial
from raycap.config.decoding import CONSTRAINTS
from raycap.data.authors import PICTURE_DIGITS, Stamp
from raycap.data.images import EXTENSIONS
from raycap.data.metadata import read_embedded_caption
from raycap.data.samples import BadSample
from raycap.errors import Diverged, RaycapError
from raycap.models.folder import ModelFolder
from raycap.models.out_of_memory import DeviceOutOfMemory
from raycap.models.outputs import Hypothesis
from raycap.runs import RunFolder
from raycap.runs.loading import find_model
from raycap.web.attention import picture, seen_span
from raycap.web.dials import Range, RangeSearch, load_dials
from raycap.web.server.batches import Batcher
from raycap.web.server.refusals import Refused, unprocessable
from raycap.web.server.schema import (
    About,
    Attention,
    Captioned,
    Embedded,
    RequestSettings,
    Scored,
    ServerOptions,
)

_IMAGES_OPEN_AT_ONCE = 2  # A small file can decode to hundreds of megabytes.
_PREVIEW_SIDE = 1024
_CACHE_BYTES = 128_000_000
_CACHE_IMAGES = 4096
_SECONDS, _PRETRAINED_SECONDS = 10.0, 60.0  # The default limits of a costly search.
# Each required phrase repeats a search's beams. This allows all four at the default width.
_MOST_BEAMS = 30
_log = logging.getLogger(__name__)


class Service:
    def __init__(self, options: ServerOptions, device: str | None = None) -> None:
        folder = find_model(options.model)
        self.options = options
        self.engine = load_engine([str(folder.place)], device)
        self.engine.tuned = self.engine.settings(prompt=options.prompt)
        self.requests = 0
        self._ranges, self._tuned_names = _slider_facts(folder)
        image_bytes = 2 * math.prod(self.engine.model.shape)
        capacity = min(max(_CACHE_BYTES // image_bytes, 1), _CACHE_IMAGES)
        self.feature_cache = LRUCache[str, list[np.ndarray]](capacity)  # For the event loop only.
        self._decoders = ThreadPoolExecutor(_IMAGES_OPEN_AT_ONCE, "decode-image")
        seconds = (
            _PRETRAINED_SECONDS if self.engine.model.config.capabilities.pretrained else _SECONDS
        )
        self.batcher = Batcher(self.engine, options.batch_size, options.max_seconds or seconds)

    async def caption(self, content: bytes, request: RequestSettings) -> Captioned:
        with self.admitted():
            key = await key_of(content)
            settings = self._settings(request)
            count = request.n_best or 1
            if key in self.feature_cache:
                job = CaptionJob(settings, count, features=self.feature_cache[key])
            else:
                decoding = self._decoders.submit(self.engine.decode, content, settings, count)
                job = await asyncio.wrap_future(decoding)
            if job.error:
                raise Refused(422, f"{job.error}.", "image")
            answer = await self._answer(job, key, request)
            if request.embedded:
                answer.embedded = await self.embedded(content)
            return answer

    async def embedded(self, content: bytes) -> list[Embedded]:
        try:
            found = await asyncio.wrap_future(self._decoders.submit(read_embedded_caption, content))
        except BadSample:  # Damaged metadata does not spoil the pixels.
            return []
        return [
            Embedded(text=text, is_models=bool(found.stamp and found.stamp.matches(text)))
            for text in found.texts
        ]

    async def caption_again(self, key: str, request: RequestSettings) -> Captioned:
        job = CaptionJob(self._settings(request), request.n_best or 1, features=self._cached(key))
        with self.admitted():
            return await self._answer(job, key, request)

    async def dials(self, key: str) -> dict[str, Dial]:
        """Each trial is a job of its own, so that other requests are served in between."""
        features = self._cached(key)
        search = RangeSearch(self.engine.model.config.capabilities, self.engine.tuned)
        with self.admitted():
            for settings in search.trials():
                job = CaptionJob(settings, features=features)
                await self._run(job)
                search.record(job.hypotheses)
        return self._dials_within(search.ranges)

    async def preview(self, content: bytes) -> bytes:
        with self.admitted():
            try:
                return await asyncio.wrap_future(self._decoders.submit(_as_jpeg, content))
            except BadSample as error:
                raise Refused(422, f"{error}.", "image") from None

    def about(self) -> About:
        config = self.engine.model.config
        capabilities = config.capabilities
        numbers = set(capabilities.settings) - {"prompt", *CONSTRAINTS}
        return About(
            family=config.family,
            decoder="skeleton" if capabilities.attributes else "flat",
            level=config.level,
            attention=self.engine.model.has_attention,
            settings=self.engine.tuned.model_dump(include=numbers, exclude_none=True),
            constraints=sorted(CONSTRAINTS.intersection(capabilities.settings)),
            dials=self._dials_within(self._ranges),
            dials_measured=bool(self._ranges),
            tuned=self._tuned_names,
            max_upload_bytes=self.options.max_upload_bytes,
            max_seconds=self.batcher.max_seconds,
            image_extensions=sorted(EXTENSIONS),
        )

    def refuse_if_full(self) -> None:
        if self.requests >= self.options.max_requests:
            cause = f"The server is busy with {self.requests} requests. Try again in a moment."
            raise Refused(503, cause)

    @contextlib.contextmanager
    def admitted(self) -> Iterator[None]:
        self.refuse_if_full()
        self.requests += 1
        try:
            yield
        finally:
            self.requests -= 1

    def _settings(self, request: RequestSettings) -> DecodeConfig:
        _refuse_if_too_wide(request)
        try:
            return self.engine.settings(**request.decoding())
        except RaycapError as error:
            raise unprocessable(error) from None

    def _cached(self, key: str) -> list[np.ndarray]:
        if key not in self.feature_cache:
            raise Refused(404, "This replica has no image of that key. POST it to /caption.")
        return self.feature_cache[key]

    async def _answer(self, job: CaptionJob, key: str, request: RequestSettings) -> Captioned:
        await self._run(job)
        # Copied, as a view would keep its whole batch in memory.
        self.feature_cache[key] = [row.copy() for row in job.features]
        best = job.best()
        return Captioned(
            **best,
            key=key,
            stamp=str(Stamp.of(best["caption"], best["keywords"], key[:PICTURE_DIGITS])),
            attention=self._attention(job.hypotheses[0]) if request.attention else None,
            n_best=[Scored(**asdict(one)) for one in job.captions] if request.n_best else None,
        )

    async def _run(self, job: CaptionJob) -> None:
        await self.batcher.run(job)
        if isinstance(job.error, DeviceOutOfMemory):
            _log.error("%s", job.error)
            raise Refused(503, "The server's GPU has too little free memory. Try again later.")
        if isinstance(job.error, RaycapError) and not isinstance(job.error, Diverged):
            raise unprocessable(job.error)
        if job.error:  # No request causes this: the model is damaged, or raycap is at fault.
            _log.error("The model failed.", exc_info=job.error)
            raise Refused(500, "The model failed. The server's log has the cause.")
        if not job.captions:
            cause = (
                f"The search passed this server's limit of {self.batcher.max_seconds:g} seconds."
            )
            raise Refused(422, f"{cause} Ask for fewer required words, or a narrower search.")

    def _attention(self, found: Hypothesis) -> Attention | None:
        if not self.engine.model.has_attention:
            return None
        near, far = seen_span(self.engine.encoders[0].config)
        cells = math.isqrt(self.engine.model.shape[0])
        maps = found.attention.astype(np.float64).round(5).reshape(-1, cells, cells)
        return Attention(box=(near, near, far, far), maps=maps.tolist())

    def _dials_within(self, ranges: dict[str, Range]) -> dict[str, Dial]:
        dials = dict(self.engine.model.config.capabilities.dials)
        for name in dials.keys() & ranges.keys():
            dials[name] = replace(dials[name], min=ranges[name][0], max=ranges[name][1])
        return dials


async def key_of(content: bytes) -> str:
    return await asyncio.to_thread(lambda: hashlib.sha256(content).hexdigest())


def _refuse_if_too_wide(request: RequestSettings) -> None:
    asked = request.model_dump(exclude_none=True)
    phrases = len(asked.get("require", ()))
    most = _MOST_BEAMS // (1 + phrases)
    for name in ("skeleton_beam", "candidates", "n_best"):
        if asked.get(name, 1) > most:
            cause = f"{asked[name]} costs too much with {phrases} required words or phrases"
            raise Refused(422, f"{cause}, and {most} is the most.", name)


def _slider_facts(folder: ModelFolder) -> tuple[dict[str, Range], list[str]]:
    """The dials' measured ranges, and the names of the settings that were tuned."""
    try:
        measured = load_dials(folder)
        run = RunFolder(folder.place.parent)
        tuned = run.tuned_names(folder.decoding()) if run.model == folder.place else []
    except RaycapError as error:  # Captioning needs neither file, so a damaged one is no stop.
        _log.warning("%s", error)
        return {}, []
    return measured.ranges if measured else {}, tuned


def _as_jpeg(content: bytes) -> bytes:
    file = io.BytesIO()
    picture(content, _PREVIEW_SIDE).save(file, "JPEG", quality=90)
    return file.getvalue()
