"""Read-only files on a web server, which cannot be listed, and on the Hugging Face hub.

The hub's client lists a repository. Its files are read as any others on the web, because the
client's reader does not notice when a file changes under it.
"""

import re
import ssl
import sys
from collections.abc import Callable, Iterator, Mapping
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any, NoReturn

import requests
from huggingface_hub import HfFileSystem, hf_hub_url
from huggingface_hub.errors import RepositoryNotFoundError
from huggingface_hub.utils import build_hf_headers
from urllib3.exceptions import HTTPError

from raycap.errors import RaycapError
from raycap.storage.remote import (
    CONNECT_TIMEOUT,
    READ_TIMEOUT,
    RemoteStore,
    TransientError,
    byte_range,
)
from raycap.storage.store import MAX_CONCURRENCY, Info

_MAX_RETRY_AFTER_SECONDS = 600.0


class WebStore(RemoteStore):
    hint = "Check the address and the network, and run the command again."
    login_hint = "If it needs a login, put that in ~/.netrc."

    def __init__(self, root: str) -> None:
        super().__init__(root)
        self.session = requests.Session()
        # Offsets must count the file's own bytes.
        self.session.headers["Accept-Encoding"] = "identity"
        pool = requests.adapters.HTTPAdapter(pool_maxsize=2 * MAX_CONCURRENCY)
        for prefix in ("http://", "https://"):
            self.session.mount(prefix, pool)

    def url(self, path: str) -> str:
        """Where the bytes are, which for the hub is not the URI."""
        return self.uri(path)

    def info(self, path: str) -> Info:
        try:
            # Not HEAD, which signed redirects refuse.
            with self.with_retries(lambda: self._request(path, "bytes=0-0")) as reply:
                headers = reply.headers
        except FileNotFoundError:
            return Info()
        if headers.get("Content-Type", "").startswith("text/html"):  # An index, or a login page.
            return Info()
        size = headers.get("Content-Range", headers.get("Content-Length", "")).rpartition("/")[2]
        if not size.isdecimal():
            raise RaycapError(f"{self.uri(path)}: the server does not tell this file's size.")
        try:
            mtime_ns = int(parsedate_to_datetime(headers["Last-Modified"]).timestamp()) * 10**9
        except (KeyError, ValueError):
            mtime_ns = None
        return Info(is_file=True, size=int(size), mtime_ns=mtime_ns, version=headers.get("ETag"))

    def entries(self, folder: str, recursive: bool) -> dict[str, Info]:
        raise RaycapError(
            f"{self.uri(folder)}: a web server cannot be listed. "
            "Name the shards by a brace pattern, such as {00000..00099}.tar."
        )

    def get(self, path: str, offset: int, size: int | None, version: str | None) -> Iterator[bytes]:
        with self._request(path, byte_range(offset, size)) as reply:
            if self.is_another_version(reply, version):
                raise self.changed_error(path)
            if reply.status_code == 416:  # The range starts past the end.
                return
            # A server without ranges starts from the beginning.
            position = offset if reply.status_code == 206 else 0
            end = sys.maxsize if size is None else offset + size
            try:
                for chunk in reply.raw.stream(self.chunk_size, decode_content=False):
                    if wanted := chunk[max(offset - position, 0) : end - position]:
                        yield wanted
                    position += len(chunk)
                    if position >= end:
                        return
            except (HTTPError, OSError) as error:
                raise TransientError("the connection broke") from error

    def is_another_version(self, reply: requests.Response, version: str | None) -> bool:
        return version is not None and reply.headers.get("ETag", version) != version

    def commit(self, finished: Path, path: str) -> NoReturn:
        self.remove(path)

    def read_with_version(self, path: str) -> NoReturn:
        """Only a lock asks, which is about to write."""
        self.remove(path)

    def remove(self, path: str) -> NoReturn:
        raise RaycapError(f"{self.uri(path)}: is read-only. Write to a disk or to s3://.")

    def _request(self, path: str, wanted: str | None) -> requests.Response:
        try:
            reply = self.session.get(
                self.url(path),
                headers={"Range": wanted} if wanted else {},
                stream=True,
                timeout=(CONNECT_TIMEOUT, READ_TIMEOUT),
            )
        except (requests.ConnectionError, requests.Timeout) as error:
            if _is_bad_certificate(error):
                raise RaycapError(
                    f"{self.root}: its certificate is not trusted. "
                    "Name your authority's file in REQUESTS_CA_BUNDLE."
                ) from None
            raise TransientError("no answer") from error
        except requests.RequestException as error:  # Its text may quote a signed redirect.
            raise RaycapError(f"{self.uri(path)}: {type(error).__name__}.") from None
        status = reply.status_code
        if status in (200, 206, 416):
            return reply
        reply.close()
        if status in (408, 429) or status >= 500:
            raise _busy_error(status, reply.headers)
        if status in (404, 410):
            raise FileNotFoundError(path)
        hint = self.login_hint if status in (401, 403) else ""
        raise RaycapError(f"{self.uri(path)}: the server answers {status}. {hint}".strip())


class HubStore(WebStore):
    login_hint = "If it is private or gated, set HF_TOKEN."

    def __init__(self, root: str) -> None:
        super().__init__(root)
        self.hub = HfFileSystem(skip_instance_cache=True)
        # requests drops the token when the hub redirects to another host.
        self.session.headers.update(build_hf_headers())

    def url(self, path: str) -> str:
        found = self._call_hub(self.hub.resolve_path, path)
        kind, revision = found.repo_type, found.revision
        return str(hf_hub_url(found.repo_id, found.path_in_repo, repo_type=kind, revision=revision))

    def info(self, path: str) -> Info:
        try:
            return _hub_info(self.with_retries(lambda: self._call_hub(self.hub.info, path)))
        except FileNotFoundError:
            return Info()

    def entries(self, folder: str, recursive: bool) -> dict[str, Info]:
        listing = self.hub.find if recursive else self.hub.ls
        try:
            found = self.with_retries(lambda: self._call_hub(listing, folder, detail=True))
        except FileNotFoundError:
            return {}
        return {row["name"]: _hub_info(row) for row in (found.values() if recursive else found)}

    def is_another_version(self, reply: requests.Response, version: str | None) -> bool:
        # The hub's answer names the file's hash. That of the host it redirects to does not.
        named = (reply.history or [reply])[0].headers.get("X-Linked-Etag")
        return bool(named and version and named.strip('"') != version)

    def _call_hub(self, method: Callable[..., Any], path: str, **options: Any) -> Any:
        try:
            return method(path, **options)
        except FileNotFoundError as error:
            if isinstance(error.__cause__, RepositoryNotFoundError):
                raise RaycapError(f"hf://{error}. {self.login_hint}") from None
            raise
        except Exception as error:  # The hub's client changes its HTTP library between releases.
            reply: Any = getattr(error, "response", None)
            status = getattr(reply, "status_code", 0)
            if status == 429 or status >= 500:
                raise _busy_error(status, reply.headers) from error
            if any(kind.__name__ == "TransportError" for kind in type(error).__mro__):
                raise TransientError("no answer") from error
            cause = f"the hub answers {status}. {self.login_hint}" if status else error
            raise RaycapError(f"{self.root}: {cause}") from None


def _hub_info(row: dict[str, Any]) -> Info:
    if row["type"] != "file":
        return Info(is_dir=True)
    version = row["lfs"].sha256 if row.get("lfs") else row.get("blob_id")
    return Info(is_file=True, size=row["size"], version=version)


def _busy_error(status: int, headers: Mapping[str, str]) -> TransientError:
    """The hub says in `RateLimit` when its window ends. Other servers use `Retry-After`."""
    window = re.search(r"\bt=(\d{1,9})", headers.get("RateLimit", "")) if status == 429 else None
    named = window or re.fullmatch(r"(\d{1,9})", headers.get("Retry-After", ""))
    seconds = min(float(named[1]), _MAX_RETRY_AFTER_SECONDS) if named else 0.0
    return TransientError(f"the server answers {status}", seconds)


def _is_bad_certificate(error: BaseException | None) -> bool:
    while error and not isinstance(error, ssl.SSLCertVerificationError):
        error = error.__cause__ or error.__context__
    return error is not None
