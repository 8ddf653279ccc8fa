"""The routes and the page's files, behind the guard of `access.py`."""

import mimetypes
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

import raycap
from raycap.config import Dial
from raycap.web.server import access, refusals, schema
from raycap.web.server.review import review_routes
from raycap.web.server.service import Service
from raycap.web.server.uploads import Uploads, read_settings, read_upload, while_connected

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
    401: "The server has a token, and the header `Authorization: Bearer TOKEN` lacks it.",
    403: "The server has no token, and the request's Host or Origin is foreign.",
    404: "The image is not in the cache of the replica that answered.",
    408: "The upload took too long.",
    413: "The upload is too large.",
    415: "The request is no multipart form.",
    422: "The image is missing or unreadable, a setting is unknown or out of range, the "
    "constraints cannot all hold, or the search costs too much.",
    503: "The server is overloaded.",
}
_UPLOAD_REFUSALS = 400, 408, 413, 415, 422, 503


def create_app(service: Service) -> FastAPI:
    options = service.options
    # FastAPI's own documentation pages load their scripts from a CDN.
    app = FastAPI(title="raycap", version=raycap.__version__, docs_url=None, redoc_url=None)
    app.add_middleware(_guarded, options)
    app.add_exception_handler(HTTPException, refusals.answer_refusal)
    uploads = Uploads(options.max_uploads)

    async def upload(request: Request) -> tuple[bytes, schema.RequestSettings]:
        service.refuse_if_full()  # Before the upload, too.
        return await read_upload(request, options.max_upload_bytes, uploads)

    @app.post("/caption", **_described(schema.upload_description(), *_UPLOAD_REFUSALS))
    async def caption(request: Request) -> schema.Captioned:
        """Caption an image."""
        return await while_connected(request, service.caption(*await upload(request)))

    @app.get("/caption/{key}", **_described(schema.query_description(), 404, 422, 503))
    async def caption_again(key: str, request: Request) -> schema.Captioned:
        """Caption a recent image with other settings, without encoding it again."""
        settings = read_settings(request.query_params.multi_items())
        return await while_connected(request, service.caption_again(key, settings))

    @app.get("/dials/{key}", **_described({}, 404, 503))
    async def dials(key: str, request: Request) -> dict[str, Dial]:
        """The dials, each with the range in which it helps on a recent image."""
        return await while_connected(request, service.dials(key))

    described = _described(schema.upload_description(with_settings=False), *_UPLOAD_REFUSALS)
    described["responses"][200] = {"content": {"image/jpeg": {"schema": {"type": "string"}}}}

    @app.post("/preview", response_class=Response, **described)
    async def preview(request: Request) -> Response:
        """The image as the server reads it, for formats that a browser cannot draw."""
        content, _ = await upload(request)
        jpeg = await while_connected(request, service.preview(content))
        return Response(jpeg, media_type="image/jpeg")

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
            images_encoded=service.batcher.images_encoded,
            encoder_batches=service.batcher.encoder_batches,
        )

    @app.get("/", include_in_schema=False)
    async def page() -> Response:
        return FileResponse(_PAGE / "index.html")

    app.include_router(review_routes(service, uploads))
    mimetypes.add_type("text/javascript", ".js")  # Some systems' tables call it plain text.
    app.mount("/page", StaticFiles(directory=_PAGE))
    return app


def _described(extra: dict[str, Any], *statuses: int) -> dict[str, Any]:
    codes = 401, 403, *statuses
    responses = {code: {"model": schema.Refusal, "description": _REFUSALS[code]} for code in codes}
    return {"openapi_extra": extra, "responses": responses}


def _guarded(app: ASGIApp, options: schema.ServerOptions) -> ASGIApp:
    """Adds `_HEADERS`, and refuses those without access, whatever the route."""

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        refusal = access.refusal(scope, options) if scope["type"] == "http" else None
        answer = refusals.response(refusal) if refusal else app
        await answer(scope, receive, send_with_headers)

    return guarded
