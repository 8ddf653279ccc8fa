"""Read-only files on a web server, which cannot be listed."""

import sys
from collections.abc import Iterator
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import NoReturn

import requests
from urllib3.exceptions import HTTPError

from raycap.errors import RaycapError
from raycap.storage.remote import TIMEOUTS, RemoteStore, TransientError, byte_range, refusal_for_now
from raycap.storage.store import MAX_CONCURRENCY, Info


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
        return Info(True, False, int(size), mtime_ns, headers.get("ETag"))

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
                    if (position := position + len(chunk)) >= end:
                        return
            except (HTTPError, OSError) as error:
                raise TransientError("the connection broke") from error

    def is_another_version(self, reply: requests.Response, version: str | None) -> bool:
        return version is not None and reply.headers.get("ETag", version) != version

    def commit(self, finished: Path, path: str) -> NoReturn:
        self.remove(path)

    def remove(self, path: str) -> NoReturn:
        raise RaycapError(f"{self.uri(path)}: is read-only. Write to a disk or to s3://.")

    def _request(self, path: str, wanted: str | None) -> requests.Response:
        try:
            reply = self.session.get(
                self.url(path),
                headers={"Range": wanted} if wanted else {},
                stream=True,
                timeout=TIMEOUTS,
            )
        except (requests.ConnectionError, requests.Timeout) as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise RaycapError(
                    f"{self.root}: its certificate is not trusted. "
                    "Name your authority's file in REQUESTS_CA_BUNDLE."
                ) from None
            raise TransientError("no answer") from error
        except requests.RequestException as error:  # Its text may quote a signed redirect.
            raise RaycapError(f"{self.uri(path)}: {type(error).__name__}.") from None
        if (status := reply.status_code) in (200, 206, 416):
            return reply
        reply.close()
        if status in (408, 429) or status >= 500:
            raise refusal_for_now(status, reply.headers)
        if status in (404, 410):
            raise FileNotFoundError(path)
        hint = self.login_hint if status in (401, 403) else ""
        raise RaycapError(f"{self.uri(path)}: the server answers {status}. {hint}".strip())
