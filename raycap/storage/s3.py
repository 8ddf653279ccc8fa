"""S3 through boto3, with the standard AWS settings, and errors that say how to fix them.

pyarrow 27's client has no conditional requests, which the lock needs, and ignores a profile's
endpoint. obstore 0.12 lists folder marks as files, and fails at a key with a control character.
"""

import contextlib
import functools
import os
import re
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import boto3
import botocore.session
from boto3.s3.transfer import TransferConfig
from botocore import UNSIGNED, exceptions
from botocore.config import Config
from urllib3.exceptions import HTTPError

from raycap.errors import RaycapError
from raycap.storage.remote import (
    CONNECT_TIMEOUT,
    READ_TIMEOUT,
    RemoteStore,
    TransientError,
    byte_range,
)
from raycap.storage.store import MAX_CONCURRENCY, Info, thread_map

_PART_BYTES = 64 << 20
_NETWORK_ERRORS = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    exceptions.FlexibleChecksumError,
    HTTPError,
    ConnectionError,
)
_EC2_MARKERS = {
    "/sys/devices/virtual/dmi/id/sys_vendor": "amazon ec2",
    "/sys/hypervisor/uuid": "ec2",
}
_BAD_CREDENTIALS = ("InvalidAccessKeyId", "SignatureDoesNotMatch", "InvalidToken", "InvalidTokenId")
_TRANSIENT = ("RequestTimeout", "IncompleteBody", "ConditionalRequestConflict", "OperationAborted")
# As in ThrottlingException and KMS.ThrottlingException, which come with the status 400.
_BUSY = ("Throttl", "SlowDown", "RequestLimitExceeded")
_KMS_ACTION = re.compile(r"\bkms:[A-Z]\w+")
_CREDENTIALS_HINT = (
    "Set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or give the machine a role."
)
_ACTIONS = {
    "ListObjectsV2": "s3:ListBucket",
    "HeadObject": "s3:GetObject",
    "GetObject": "s3:GetObject",
    "DeleteObject": "s3:DeleteObject",
}


class _Refused(RaycapError):
    """A request that the server refused."""

    status: int


class S3Store(RemoteStore):
    hint = "Check the network and AWS_ENDPOINT_URL, and run the command again."

    def __init__(self, bucket: str) -> None:
        super().__init__(f"s3://{bucket}")
        self.bucket = bucket
        self.signed = _make_client(signed=True)
        self.writer = self.reader = self.signed or self.unsigned

    @functools.cached_property
    def unsigned(self) -> Any:
        return _make_client(signed=False)

    def info(self, path: str) -> Info:
        key = _key(path)
        refusal = None
        try:
            if key:
                head = self.with_retries(lambda: self._read_request("head_object", path, Key=key))
                return _file_info(head["ContentLength"], head)
        except _Refused as error:
            refusal = error
        # A refused HEAD gives no cause. A listing finds a folder, or says what is wrong.
        # A page may be empty and yet go on, as among the marks of deleted versions.
        is_dir = any(page.get("Contents") for page in self._pages(path, MaxKeys=1)) or not key
        if refusal and refusal.status != 404 and not is_dir:
            raise refusal
        return Info(is_dir=is_dir)

    def entries(self, folder: str, recursive: bool) -> dict[str, Info]:
        found = {}
        pages = self._pages(folder) if recursive else self._pages(folder, Delimiter="/")
        for page in pages:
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
        except _Refused as error:
            if error.status == 416:  # The range starts past the end.
                return
            if error.status == 412:
                raise self.changed_error(path) from None
            raise
        with self._explaining(path), contextlib.closing(reply["Body"]) as body:
            yield from body.iter_chunks(self.chunk_size)

    def commit(self, finished: Path, path: str) -> None:
        parts = TransferConfig(
            multipart_threshold=_PART_BYTES,
            multipart_chunksize=_PART_BYTES,
            max_concurrency=4,
            use_threads=finished.stat().st_size > _PART_BYTES,
        )

        def upload() -> None:
            with finished.open("rb") as file, self._explaining(path):
                self.writer.upload_fileobj(file, self.bucket, _key(path), Config=parts)

        self.with_retries(upload)

    def remove(self, path: str) -> None:
        keys = [row["Key"] for page in self._pages(path) for row in page.get("Contents", [])]
        keys.append(_key(path))
        thread_map(lambda key: self._write_request("delete_object", path, Key=key), keys)

    def read_with_version(self, path: str) -> tuple[bytes, str | None]:
        """A file's content and ETag. The ETag is None if there is no such file."""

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
        except FileNotFoundError:
            return None
        except _Refused as error:
            if error.status != 412:
                raise
        # If the reply to a write was lost, its retry was refused although the write had worked.
        found, now = self.read_with_version(path)
        return now if found == content else None

    def _pages(self, path: str, **options: Any) -> Iterator[dict[str, Any]]:
        options["Prefix"] = f"{_key(path)}/" if _key(path) else ""
        while True:
            page = self.with_retries(lambda: self._read_request("list_objects_v2", path, **options))
            yield page
            if not page.get("NextContinuationToken"):
                return
            options["ContinuationToken"] = page["NextContinuationToken"]

    def _write_request(self, operation: str, path: str, **options: Any) -> Any:
        return self.with_retries(lambda: self._request(self.writer, operation, path, options))

    def _read_request(self, operation: str, path: str, **options: Any) -> Any:
        try:
            return self._request(self.reader, operation, path, options)
        except _Refused as error:
            if error.status not in (400, 403) or not self.signed:
                raise
            # A narrow role, or a stale key, is refused even where anybody may read.
            other = self.unsigned if self.reader is self.signed else self.signed
            with contextlib.suppress(_Refused, FileNotFoundError):
                reply = self._request(other, operation, path, options)
                self.reader = other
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
            explained = _explain_error(error, self.uri(path), bool(self.signed))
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


def _make_client(signed: bool) -> Any | None:
    """An S3 client, or None if it is to be signed and there are no credentials."""
    config = Config(
        signature_version=None if signed else UNSIGNED,
        connect_timeout=CONNECT_TIMEOUT,
        read_timeout=READ_TIMEOUT,
        # One repeat here spares a multipart upload from starting over. The caller does the rest.
        retries={"mode": "standard", "total_max_attempts": 2},
        max_pool_connections=2 * MAX_CONCURRENCY,
        tcp_keepalive=True,
    )
    try:
        session = botocore.session.get_session()
        # One try of one second fails now and then, when all of a new node's workers ask at once.
        for name, least in (("metadata_service_num_attempts", 5), ("metadata_service_timeout", 3)):
            session.set_config_variable(name, max(session.get_config_variable(name), least))
        if not _has_metadata_service():
            session.get_component("credential_provider").remove("iam-role")
        if signed and session.get_credentials() is None:
            return None
        client = boto3.Session(botocore_session=session).client("s3", config=config)
    except (exceptions.BotoCoreError, ValueError) as error:
        raise RaycapError(f"AWS settings: {error}. Check them with `aws configure list`.") from None
    if ".amazonaws." not in client.meta.endpoint_url:
        # Google Cloud Storage, among others, rejects the checksums that boto3 adds for AWS.
        client.meta.config.request_checksum_calculation = "when_required"
    if signed and _requester_pays():
        client.meta.events.register("before-call.s3", _accept_charges)
    return client


def _requester_pays() -> bool:
    return os.environ.get("AWS_REQUEST_PAYER", "").lower() == "requester"


def _accept_charges(params: dict[str, Any], **_: Any) -> None:
    params["headers"]["x-amz-request-payer"] = "requester"


def _has_metadata_service() -> bool:
    """Off EC2, asking for a role would send requests to an address that nobody chose."""
    if os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "false":
        return True
    if os.environ.get("AWS_EC2_METADATA_SERVICE_ENDPOINT"):
        return True
    for file, mark in _EC2_MARKERS.items():
        with contextlib.suppress(OSError):
            if Path(file).read_text().lower().startswith(mark):
                return True
    return False


def _explain_error(error: exceptions.ClientError, uri: str, signed: bool) -> Exception:
    """The exception to raise. S3's message is left out: it may quote the key id and signature."""
    status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    code = error.response.get("Error", {}).get("Code", "")
    message = error.response.get("Error", {}).get("Message") or ""
    host = socket.gethostname()
    if status in (408, 429, 500, 502, 503, 504) or code in _TRANSIENT:
        return TransientError(f"the server answers {status}")
    if any(word in code for word in _BUSY):
        return TransientError(f"the server answers {code}")
    if code == "NoSuchKey":
        return FileNotFoundError(uri)
    action = _ACTIONS.get(error.operation_name, "s3:PutObject")
    if code == "NoSuchBucket":
        cause = "no such bucket. Check its name and AWS_ENDPOINT_URL, or create it."
    elif code in _BAD_CREDENTIALS:
        cause = f"the AWS credentials on {host} were not accepted ({code}). {_CREDENTIALS_HINT}"
    elif code in ("ExpiredToken", "TokenRefreshRequired"):
        cause = f"the AWS credentials on {host} have expired. Renew them, as by `aws sso login`."
    elif code == "RequestTimeTooSkewed":
        cause = f"the clock of {host} is too far from the server's. Set it."
    elif code == "InvalidObjectState":
        cause = "is archived, as in Glacier. Restore it first, with `aws s3api restore-object`."
    elif status == 403 and (needed := _KMS_ACTION.search(message)):
        cause = (
            f"is encrypted with a KMS key, on which the AWS identity on {host} needs {needed[0]}."
        )
    elif status == 403 and not signed:
        cause = f"is not public, and {host} has no AWS credentials. {_CREDENTIALS_HINT}"
    elif status == 403:
        cause = f"access denied. The AWS identity on {host} needs {action} there."
        if not _requester_pays():  # S3's answer is the same.
            cause += " Or the bucket is Requester Pays: to pay, set AWS_REQUEST_PAYER=requester."
    elif status == 507:
        cause = "the server's disk is full. Make room, and run the command again."
    else:
        cause = f"{error.operation_name} failed with {code or status}."
    refusal = _Refused(f"{uri}: {cause}")
    refusal.status = status
    return refusal
