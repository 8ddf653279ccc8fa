"""The routes by which the page has a folder's tables and sidecars read, with raycap's own readers.

The browser sends those files, and only the names of the images. They are laid out in a temporary
folder for the time of the request, so the page finds the captions that a command would find.
"""

import asyncio
import contextlib
import json
import re
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from pydantic import AfterValidator, Base64Bytes, BaseModel, Field, ValidationError

from raycap.data.readers.existing import ExistingCaptions
from raycap.data.readers.formats import read_rows
from raycap.data.readers.parquet import MAGIC
from raycap.data.readers.review import Review, read_review
from raycap.data.readers.rows import TableOptions
from raycap.data.readers.table import NotCaptions
from raycap.data.review import ReviewRow, cell_of, confidence_of
from raycap.errors import RaycapError
from raycap.storage import Location
from raycap.web.server.refusals import Refused
from raycap.web.server.service import Service, key_of
from raycap.web.server.uploads import Uploads, read_body, read_upload, while_connected

_MOST_IMAGES, _MOST_FILES, _MOST_FOLDERS, _MOST_LEVELS = 5_000, 20_000, 10_000, 32
# The page writes these columns anew, or they describe the model's caption and would go stale.
_KNOWN_COLUMNS = {
    *("image", "caption", "approved", "rejected", "existing", "draft", "stamp", "picture"),
    *("confidence", "calibrated", "keywords", "set_aside", "skeleton", "attributes", "n_best"),
}
_PICTURE = re.compile(r"p-([0-9a-f]{12})")  # The letter keeps a spreadsheet from rounding it.
_FALSE = re.compile(r"0|f|no|on|ep|ham|yan|ло|nep")  # As FALSE begins in a spreadsheet's language.


def _below_folder(path: str) -> str:
    names = path.split("/")
    if {"", ".", ".."} & {*names} or len(names) > _MOST_LEVELS:
        raise ValueError("it is no path below a folder")
    return path


_Path = Annotated[str, AfterValidator(_below_folder)]


class _Folder(BaseModel):
    files: dict[_Path, Base64Bytes] = Field(max_length=_MOST_FILES)
    images: list[_Path] = Field([], max_length=_MOST_IMAGES)
    table: _Path = "table"
    is_chosen: bool = False  # The table was chosen by itself, and not found in a folder.


def review_routes(service: Service, uploads: Uploads) -> APIRouter:
    router = APIRouter(prefix="/review", include_in_schema=False)
    most_bytes = service.options.max_upload_bytes
    reader = ThreadPoolExecutor(1, "read-review")

    async def answer(request: Request, read: Callable[[_Folder, Location], object]) -> Response:
        service.refuse_if_full()
        body = await read_body(request, 2 * most_bytes, uploads)  # Base64 and the names add to it.
        with service.admitted():
            reading = asyncio.wrap_future(reader.submit(_read_folder, body, read))
            return Response(await while_connected(request, reading), media_type="application/json")

    @router.post("/table")
    async def table(request: Request) -> Response:
        return await answer(request, _table_rows)

    @router.post("/existing")
    async def existing(request: Request) -> Response:
        return await answer(request, _existing_captions)

    @router.post("/photo")
    async def photo(request: Request) -> dict[str, Any]:
        """What /caption tells of the file itself, without running the model."""
        service.refuse_if_full()
        content, _ = await read_upload(request, most_bytes, uploads)
        with service.admitted():
            embedded = await while_connected(request, service.embedded(content))
            return {"key": await key_of(content), "embedded": embedded}

    return router


def _read_folder(body: bytes, read: Callable[[_Folder, Location], object]) -> str:
    try:
        folder = _Folder.model_validate_json(body)
    except ValidationError as error:
        raise Refused(
            422, f"The request describes no folder: {error.errors()[0]['msg']}."
        ) from None
    with _laid_out(folder) as root:
        try:
            return json.dumps(read(folder, root))
        except RaycapError as error:
            raise Refused(422, str(error).replace(f"{root}/", "")) from None


@contextlib.contextmanager
def _laid_out(folder: _Folder) -> Iterator[Location]:
    files = dict.fromkeys(folder.images, b"") | folder.files
    if len({parent for name in files for parent in Path(name).parents}) > _MOST_FOLDERS:
        raise Refused(422, f"The files lie in over {_MOST_FOLDERS:,} folders. Add fewer at once.")
    with tempfile.TemporaryDirectory() as root:
        for name, content in files.items():
            if content.startswith(MAGIC):  # A small Parquet file can unpack to any size.
                raise Refused(422, f"{name}: is Parquet. The page takes CSV and JSON Lines.")
            try:
                Path(root, name).parent.mkdir(parents=True, exist_ok=True)
                Path(root, name).write_bytes(content)
            except (OSError, ValueError):
                raise Refused(422, f"{name[:200]}: the server cannot hold such a file.") from None
        yield Location.of(root)


def _existing_captions(folder: _Folder, root: Location) -> dict[str, list[dict[str, Any]]]:
    existing = ExistingCaptions([root])
    return {
        name: [
            {"text": one.text, "place": one.file.name, "is_models": one.is_models}
            for one in existing.of(root / name, b"")
        ]
        for name in folder.images
    }


def _table_rows(folder: _Folder, root: Location) -> list[dict[str, Any]]:
    file = root / folder.table
    if not (folder.is_chosen or _is_review(file)):
        return []
    return [_for_page(row) for row in read_review(file) if row.image]


def _is_review(file: Location) -> bool:
    try:
        return Review.of(read_rows(file, TableOptions())) is not None
    except NotCaptions:
        return False


def _for_page(row: ReviewRow) -> dict[str, Any]:
    def text(column: str) -> str:
        return _as_text(cell_of(row.cells, column)).strip()

    picture = _PICTURE.fullmatch(text("picture").lower())
    others = {
        name: _as_text(cell)
        for name, cell in row.cells.items()
        if name.strip().lower() not in _KNOWN_COLUMNS
    }
    return {
        "image": row.image.replace("\\", "/").removeprefix("./"),
        "caption": row.caption,
        "existing": row.existing,
        "draft": row.caption if row.is_unedited else row.draft,
        "stamp": str(row.stamp or ""),
        "approved": row.approved,
        "rejected": row.rejected,
        "is_models": row.is_models,
        "keywords": row.keywords,
        "confidence": confidence_of(row.cells, row.where),
        "calibrated": bool(text("calibrated")) and not _FALSE.match(text("calibrated").lower()),
        "picture": picture[1] if picture else row.stamp.picture if row.stamp else "",
        "is_from_page": bool(picture),
        "set_aside": text("set_aside").splitlines(),
        "cells": others,
    }


def _as_text(cell: object) -> str:
    if cell is None or isinstance(cell, str):
        return cell or ""
    return json.dumps(cell, ensure_ascii=False)
