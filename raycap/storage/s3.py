"""S3, through boto3.

pyarrow's client has a credential chain of its own, which knows no profile's endpoint, and it has no
conditional requests: the run lock needs those, and so does resuming a read without mixing versions.
"""

import contextlib
import functools
import io
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from boto3.s3.transfer import TransferConfig
from botocore import exceptions
from urllib3.exceptions import HTTPError

from raycap.errors import RaycapError
from raycap.storage.aws import code_of, explained, make_client, status_of
from raycap.storage.remote import Body, Changed, RemoteStore, Transient, byte_range
from raycap.storage.store import Info, each

_PART_BYTES = 64 << 20
_BREAKS = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    exceptions.FlexibleChecksumError,
    HTTPError,
    ConnectionError,
)
_PASSING = ("RequestTimeout", "IncompleteBody", "ConditionalRequestConflict", "OperationAborted")


class _Refused(Exception):
    def __init__(self, error: exceptions.ClientError) -> None:
        self.error, self.status, self.code = error, status_of(error), code_of(error)


class S3Store(RemoteStore):
    mend = "Check the network and AWS_ENDPOINT_URL, and run the command again."

    def __init__(self, bucket: str) -> None:
        super().__init__()
        self.bucket, self.root = bucket, f"s3://{bucket}"
        self.signed = make_client(signed=True)
        self.writer = self.reader = self.signed or self.unsigned

    @functools.cached_property
    def unsigned(self) -> Any:
        return make_client(signed=False)

    def info(self, path: str) -> Info:
        key, refusal = _key(path), None
        with self._explaining(path):
            try:
                if key:
                    head = self.patiently(lambda: self._ask("head_object", Key=key))
                    return _file(head["ContentLength"], head)
            except _Refused as refused:
                refusal = refused
            # A HEAD's refusal has no cause. A listing tells a folder, and says what is wrong.
            try:
                page = self._page(Prefix=_prefix(path), MaxKeys=1)
            except _Refused as refused:
                # Whoever may read but not list is refused for every name that is no file.
                if refused.code == "AccessDenied" and "{" in key:
                    return Info()
                raise
            is_dir = not key or bool(page.get("Contents"))
            if refusal and refusal.status != 404 and not is_dir:
                raise refusal
            return Info(is_dir=is_dir)

    def entries(self, folder: str, recursive: bool) -> dict[str, Info]:
        found = {}
        for page in self._pages(folder, {} if recursive else {"Delimiter": "/"}):
            for row in page.get("CommonPrefixes", []):
                found[f"{self.bucket}/{row['Prefix'].rstrip('/')}"] = Info(is_dir=True)
            for row in page.get("Contents", []):
                if not row["Key"].endswith("/"):  # Consoles mark folders with such keys.
                    found[f"{self.bucket}/{row['Key']}"] = _file(row["Size"], row)
        return found

    def get(self, path: str, offset: int, size: int | None, version: str | None) -> Body:
        options = {"Key": _key(path), "Range": byte_range(offset, size), "IfMatch": version}
        with self._explaining(path):
            try:
                reply = self._ask("get_object", **{k: v for k, v in options.items() if v})
            except _Refused as refused:
                if refused.status == 416:  # The range starts past the end.
                    return Body(io.BytesIO(), 0, ())
                if refused.status == 412:
                    raise Changed.at(f"s3://{path}") from None
                raise
        return Body(reply["Body"], reply["ContentLength"], _BREAKS)

    def commit(self, finished: Path, path: str) -> None:
        large = finished.stat().st_size > _PART_BYTES
        parts = TransferConfig(_PART_BYTES, 4, _PART_BYTES, use_threads=large)

        def upload() -> None:
            with finished.open("rb") as file:
                self.writer.upload_fileobj(file, self.bucket, _key(path), Config=parts)

        with self._explaining(path):
            self.patiently(lambda: self._attempt(upload))

    def remove(self, path: str) -> None:
        below = [row["Key"] for page in self._pages(path, {}) for row in page.get("Contents", [])]
        with self._explaining(path):
            each(lambda key: self._change("delete_object", Key=key), [*below, _key(path)])

    def read_with_version(self, path: str) -> tuple[bytes, str | None]:
        """Without a version if there is no such file."""

        def attempt() -> tuple[bytes, str]:
            reply = self._ask("get_object", Key=_key(path))
            return Body(reply["Body"], reply["ContentLength"], _BREAKS).read(None), reply["ETag"]

        with contextlib.suppress(FileNotFoundError), self._explaining(path):
            return self.patiently(attempt)
        return b"", None

    def swap(self, path: str, version: str | None, content: bytes) -> str | None:
        """Write only over that `version`, or for None over nothing. Returns the new version."""
        condition = {"IfMatch": version} if version else {"IfNoneMatch": "*"}
        with self._explaining(path):
            try:
                reply = self._change("put_object", Key=_key(path), Body=content, **condition)
                return str(reply["ETag"])
            except _Refused as refused:
                if refused.status != 412 and refused.code != "NoSuchKey":
                    raise
        # If the reply to a write was lost, its repeat was refused although it had worked.
        found, now = self.read_with_version(path)
        return now if found == content else None

    def _pages(self, folder: str, options: dict[str, str]) -> Iterator[dict[str, Any]]:
        with self._explaining(folder):
            yield (page := self._page(Prefix=_prefix(folder), **options))
            while token := page.get("NextContinuationToken"):
                page = self._page(Prefix=_prefix(folder), ContinuationToken=token, **options)
                yield page

    def _page(self, **options: Any) -> Any:
        return self.patiently(lambda: self._ask("list_objects_v2", **options))

    def _change(self, operation: str, **options: Any) -> Any:
        request = functools.partial(getattr(self.writer, operation), Bucket=self.bucket, **options)
        return self.patiently(lambda: self._attempt(request))

    def _ask(self, operation: str, **options: Any) -> Any:
        def through(client: Any) -> Any:
            return self._attempt(lambda: getattr(client, operation)(Bucket=self.bucket, **options))

        try:
            return through(self.reader)
        except _Refused as refused:
            if refused.status not in (400, 403) or not self.signed:
                raise
            # A narrow role, or a stale key, is refused even where anybody may read.
            other = self.unsigned if self.reader is self.signed else self.signed
            with contextlib.suppress(_Refused):
                reply, self.reader = through(other), other
                return reply
            raise

    def _attempt(self, request: Callable[[], Any]) -> Any:
        try:
            return request()
        except exceptions.ClientError as error:
            status = status_of(error)
            if status in (408, 429, 500, 502, 503, 504) or code_of(error) in _PASSING:
                raise Transient(f"the server answers {status}") from error
            self._known_to_answer = True
            raise _Refused(error) from None
        except _BREAKS as error:
            raise Transient(f"no answer from {self.writer.meta.endpoint_url}") from error
        except exceptions.BotoCoreError as error:
            raise RaycapError(f"{self.root}: {' '.join(str(error).split())}") from None

    @contextlib.contextmanager
    def _explaining(self, path: str) -> Iterator[None]:
        try:
            yield
        except _Refused as refused:
            if refused.code == "NoSuchKey":
                raise FileNotFoundError(path) from None
            raise explained(refused.error, f"s3://{path}", bool(self.signed)) from None


def _key(path: str) -> str:
    return path.partition("/")[2]


def _prefix(folder: str) -> str:
    return f"{_key(folder)}/" if _key(folder) else ""


def _file(size: int, row: dict[str, Any]) -> Info:
    # A listing may have milliseconds, and a HEAD never does.
    seconds = int(row["LastModified"].timestamp())
    return Info(is_file=True, size=size, mtime_ns=seconds * 10**9, version=row["ETag"])
