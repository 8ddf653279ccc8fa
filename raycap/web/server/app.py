"""The routes, the page's files, and the guard that keeps other web sites away from both.

Any page in the user's browser can post to 127.0.0.1, which shows in `Origin`. It can also point its
own name at 127.0.0.1 and then read the answers (DNS rebinding), which shows in `Host`.
"""

import ipaddress
import mimetypes
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

import raycap
from raycap.config import Dial
from raycap.web.server import schema
from raycap.web.server.service import Service
from raycap.web.server.uploads import Uploads, read_settings, read_upload

_PAGE = Path(__file__).parent / "page"
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    # With "no-referrer", a browser may give the origin of the page's own posts as "null".
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_REFUSALS = {
    400: "The form is damaged.",
    403: "The server is on loopback, and the request's Host or Origin is foreign.",
    404: "The image is not in the cache of the replica that answered.",
    408: "The upload took too long.",
    413: "The upload is too large.",
    415: "The request is no multipart form.",
    422: "The image is missing or unreadable, a setting is unknown or out of range, or the "
    "constraints cannot all hold.",
    503: "The server is overloaded.",
}
_UPLOAD_REFUSALS = 400, 408, 413, 415, 422, 503


def create_app(service: Service, host: str = "127.0.0.1") -> FastAPI:
    """It answers to the name `host` that it listens on, and on all interfaces to any name."""
    options = service.options
    # FastAPI's own documentation pages load their scripts from a CDN.
    app = FastAPI(title="raycap", version=raycap.__version__, docs_url=None, redoc_url=None)
    allowed = list(options.allow_host)
    if not _is_loopback(host.lower()):  # That would allow the pages of its other ports.
        allowed.append("*" if host in ("0.0.0.0", "::") else host.lower())
    app.add_middleware(_guarded, allowed)
    uploads = Uploads(options.max_uploads)

    async def upload(request: Request) -> tuple[bytes, schema.RequestSettings]:
        service.refuse_if_full()  # Before the upload, too.
        return await read_upload(request, options.max_upload_bytes, uploads)

    @app.post("/caption", **_described(schema.upload_description(), *_UPLOAD_REFUSALS))
    async def caption(request: Request) -> schema.Captioned:
        """Caption an image."""
        return await service.caption(*await upload(request))

    @app.get("/caption/{key}", **_described(schema.query_description(), 404, 422, 503))
    async def caption_again(key: str, request: Request) -> schema.Captioned:
        """Caption a recent image with other settings, without encoding it again."""
        return await service.caption_again(key, read_settings(request.query_params.multi_items()))

    @app.get("/dials/{key}", **_described({}, 404, 503))
    async def dials(key: str) -> dict[str, Dial]:
        """The dials, each with the range in which it helps on a recent image."""
        return await service.dials(key)

    described = _described(schema.upload_description(with_settings=False), *_UPLOAD_REFUSALS)
    described["responses"][200] = {"content": {"image/jpeg": {"schema": {"type": "string"}}}}

    @app.post("/preview", response_class=Response, **described)
    async def preview(request: Request) -> Response:
        """The image as the server reads it, for formats that a browser cannot draw."""
        content, _ = await upload(request)
        return Response(await service.preview(content), media_type="image/jpeg")

    @app.get("/model")
    async def model() -> schema.About:
        """What kind of model this is, and its settings."""
        return service.about()

    @app.get("/health")
    async def health() -> schema.Health:
        """Answers once the model is loaded, however busy it is."""
        return schema.Health(
            requests=service.requests,
            uploads=len(uploads),
            images_encoded=service.images_encoded,
            encoder_batches=service.encoder_batches,
        )

    @app.get("/", include_in_schema=False)
    async def page() -> Response:
        return FileResponse(_PAGE / "index.html")

    mimetypes.add_type("text/javascript", ".js")  # Some systems' tables call it plain text.
    app.mount("/page", StaticFiles(directory=_PAGE))
    return app


def _described(extra: dict[str, Any], *statuses: int) -> dict[str, Any]:
    refusals = {
        code: {"model": schema.Refusal, "description": _REFUSALS[code]} for code in (403, *statuses)
    }
    return {"openapi_extra": extra, "responses": refusals}


def _guarded(app: ASGIApp, allowed: list[str]) -> ASGIApp:
    """Adds `_HEADERS`, and refuses foreign requests. `allowed` has patterns of further names."""

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        local_address = scope.get("server")
        refusal = None
        if scope["type"] == "http" and (not local_address or _is_loopback(local_address[0])):
            refusal = _refusal(Headers(scope=scope), allowed)
        answer = JSONResponse({"detail": refusal}, 403) if refusal else app
        await answer(scope, receive, send_with_headers)

    return guarded


def _refusal(headers: Headers, allowed: list[str]) -> str | None:
    def is_allowed(address: str) -> bool:
        return any(fnmatchcase(schema.host_name(address), pattern) for pattern in allowed)

    host = headers.get("host", "localhost")  # Any port will do, as a tunnel has its own.
    origin = headers.get("origin")
    how = "If a proxy of yours sends it, name that host in --allow-host."
    if not (_is_loopback(schema.host_name(host)) or is_allowed(host)):
        return f"Host: {host[:100]!r} is not a name of this server. {how}"
    if origin and origin.partition("://")[2].lower() != host.lower() and not is_allowed(origin):
        return f"Origin: {origin[:100]!r} is not this server's own page. {how}"
    return None


def _is_loopback(name: str) -> bool:
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        return name.rstrip(".").rpartition(".")[2] == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
