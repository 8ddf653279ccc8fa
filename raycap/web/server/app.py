"""The routes, the page's files, and the headers that keep the page to its own server."""

from importlib import resources
from typing import Any

from fastapi import FastAPI, HTTPException, Request, Response
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

import raycap
from raycap.config import Dial
from raycap.web.server import schema
from raycap.web.server.hosts import with_host_check
from raycap.web.server.service import Service
from raycap.web.server.uploads import Uploads, read_settings, read_upload

_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    # With "no-referrer", a browser may give the origin of the page's own posts as "null".
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
# Stated, because the system's own table calls .js plain text on some machines.
_MEDIA_TYPES = {
    "html": "text/html",
    "css": "text/css",
    "js": "text/javascript",
    "svg": "image/svg+xml",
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


def create_app(service: Service) -> FastAPI:
    options = service.options
    # FastAPI's own documentation pages load their scripts from a CDN.
    app = FastAPI(title="raycap", version=raycap.__version__, docs_url=None, redoc_url=None)
    app.add_middleware(with_host_check, options.allow_host)
    app.add_middleware(_with_headers)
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

    _add_page(app)
    return app


def _described(extra: dict[str, Any], *statuses: int) -> dict[str, Any]:
    refusals = {
        code: {"model": schema.Refusal, "description": _REFUSALS[code]} for code in (403, *statuses)
    }
    return {"openapi_extra": extra, "responses": refusals}


def _add_page(app: FastAPI) -> None:
    folder = resources.files(__package__) / "page"
    files = {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}

    @app.get("/page/{name}", include_in_schema=False)
    async def page_file(name: str) -> Response:
        if name not in files:
            raise HTTPException(404)
        return Response(files[name], media_type=_MEDIA_TYPES.get(name.rpartition(".")[2]))

    @app.get("/", include_in_schema=False)
    async def page() -> Response:
        return await page_file("index.html")


def _with_headers(app: ASGIApp) -> ASGIApp:
    async def wrapped(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        await app(scope, receive, send_with_headers)

    return wrapped
