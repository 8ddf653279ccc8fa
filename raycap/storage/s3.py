"""S3, through boto3. pyarrow's client has no conditional requests, which the lock needs."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from boto3.s3.transfer import TransferConfig
from botocore import exceptions
from urllib3.exceptions import HTTPError

from raycap.errors import RaycapError
from raycap.storage.aws import S3Error, explain_error, make_client
from raycap.storage.remote import RemoteStore, TransientError, byte_range
from raycap.storage.store import Info, thread_map

_PART_BYTES = 64 << 20
_NETWORK_ERRORS = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    exceptions.FlexibleChecksumError,
    HTTPError,
    ConnectionError,
)


class S3Store(RemoteStore):
    hint = "Check the network and AWS_ENDPOINT_URL, and run the command again."

    def __init__(self, bucket: str) -> None:
        super().__init__(f"s3://{bucket}")
        self.bucket = bucket
        self.signed = make_client(signed=True)
        self.writer = self.reader = self.signed or self.unsigned

    @functools.cached_property
    def unsigned(self) -> Any:
        return make_client(signed=False)

    def info(self, path: str) -> Info:
        key, refusal = _key(path), None
        try:
            if key:
                head = self.with_retries(lambda: self._read_request("head_object", path, Key=key))
                return _file_info(head["ContentLength"], head)
        except S3Error as error:
            refusal = error
        # A refused HEAD gives no cause. A listing finds a folder, or says what is wrong.
        is_dir = bool(next(self._pages(path, MaxKeys=1)).get("Contents")) or not key
        if refusal and refusal.status != 404 and not is_dir:
            raise refusal
        return Info(is_dir=is_dir)

    def entries(self, folder: str, recursive: bool) -> dict[str, Info]:
        found = {}
        for page in self._pages(folder) if recursive else self._pages(folder, Delimiter="/"):
            for row in page.get("CommonPrefixes", []):
                found[f"{self.bucket}/{row['Prefix'].rstrip('/')}"] = Info(is_dir=True)
            for row in page.get("Contents", []):
                if not row["Key"].endswith("/"):  # Consoles mark folders with such keys.
                    found[f"{self.bucket}/{row['Key']}"] = _file_info(row["Size"], row)
        return found

    def get(self, path: str, offset: int, size: int | None, version: str | None) -> Iterator[bytes]:
        wanted = {"Key": _key(path), "Range": byte_range(offset, size), "IfMatch": version}
        try:
            reply = self._read_request("get_object", path, **{k: v for k, v in wanted.items() if v})
        except S3Error as error:
            if error.status == 416:  # The range starts past the end.
                return
            if error.status == 412:
                raise self.changed_error(path) from None
            raise
        with self._explaining(path), contextlib.closing(reply["Body"]) as body:
            yield from body.iter_chunks(self.chunk_size)

    def commit(self, finished: Path, path: str) -> None:
        large = finished.stat().st_size > _PART_BYTES
        parts = TransferConfig(_PART_BYTES, 4, _PART_BYTES, use_threads=large)

        def upload() -> None:
            with finished.open("rb") as file, self._explaining(path):
                self.writer.upload_fileobj(file, self.bucket, _key(path), Config=parts)

        self.with_retries(upload)

    def remove(self, path: str) -> None:
        below = [row["Key"] for page in self._pages(path) for row in page.get("Contents", [])]
        thread_map(
            lambda key: self._write_request("delete_object", path, Key=key), [*below, _key(path)]
        )

    def read_with_version(self, path: str) -> tuple[bytes, str | None]:
        """The version is None if there is no such file."""

        def attempt() -> tuple[bytes, str]:
            reply = self._read_request("get_object", path, Key=_key(path))
            with self._explaining(path):
                return reply["Body"].read(), reply["ETag"]

        with contextlib.suppress(FileNotFoundError):
            return self.with_retries(attempt)
        return b"", None

    def compare_and_swap(self, path: str, version: str | None, content: bytes) -> str | None:
        """Write if the file has that `version`, or for None is absent. Returns the new version."""
        match = {"IfMatch": version} if version else {"IfNoneMatch": "*"}
        try:
            reply = self._write_request("put_object", path, Key=_key(path), Body=content, **match)
            return str(reply["ETag"])
        except (S3Error, FileNotFoundError) as error:
            if isinstance(error, S3Error) and error.status != 412:
                raise
        # If the reply to a write was lost, its retry was refused although the write had worked.
        found, now = self.read_with_version(path)
        return now if found == content else None

    def _pages(self, path: str, **options: Any) -> Iterator[dict[str, Any]]:
        options["Prefix"] = f"{_key(path)}/" if _key(path) else ""
        while True:
            page = self.with_retries(lambda: self._read_request("list_objects_v2", path, **options))
            yield page
            if not (token := page.get("NextContinuationToken")):
                return
            options["ContinuationToken"] = token

    def _write_request(self, operation: str, path: str, **options: Any) -> Any:
        return self.with_retries(lambda: self._request(self.writer, operation, path, options))

    def _read_request(self, operation: str, path: str, **options: Any) -> Any:
        try:
            return self._request(self.reader, operation, path, options)
        except S3Error as error:
            if error.status not in (400, 403) or not self.signed:
                raise
            # A narrow role, or a stale key, is refused even where anybody may read.
            other = self.unsigned if self.reader is self.signed else self.signed
            with contextlib.suppress(S3Error, FileNotFoundError):
                reply, self.reader = self._request(other, operation, path, options), other
                return reply
            raise

    def _request(self, client: Any, operation: str, path: str, options: dict[str, Any]) -> Any:
        with self._explaining(path):
            return getattr(client, operation)(Bucket=self.bucket, **options)

    @contextlib.contextmanager
    def _explaining(self, path: str) -> Iterator[None]:
        try:
            yield
        except exceptions.ClientError as error:
            explained = explain_error(error, self.uri(path), bool(self.signed))
            self._known_to_answer |= not isinstance(explained, TransientError)
            raise explained from None
        except _NETWORK_ERRORS as error:
            raise TransientError(f"no answer from {self.writer.meta.endpoint_url}") from error
        except exceptions.BotoCoreError as error:
            raise RaycapError(f"{self.root}: {' '.join(str(error).split())}") from None


def _key(path: str) -> str:
    return path.partition("/")[2]


def _file_info(size: int, row: dict[str, Any]) -> Info:
    # A listing may have milliseconds, and a HEAD never does.
    seconds = int(row["LastModified"].timestamp())
    return Info(is_file=True, size=size, mtime_ns=seconds * 10**9, version=row["ETag"])
