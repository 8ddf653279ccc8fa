"""An S3 client from the standard AWS settings, and messages that say how to fix S3's errors."""

import contextlib
import os
import socket
from pathlib import Path
from typing import Any

import boto3
import botocore
import botocore.session
from botocore import exceptions
from botocore.config import Config

from raycap.errors import RaycapError
from raycap.storage.remote import CONNECT_TIMEOUT, READ_TIMEOUT, TransientError
from raycap.storage.store import MAX_CONCURRENCY

_EC2_MARKERS = {
    "/sys/devices/virtual/dmi/id/sys_vendor": "amazon ec2",
    "/sys/hypervisor/uuid": "ec2",
}
_BAD_CREDENTIALS = ("InvalidAccessKeyId", "SignatureDoesNotMatch", "InvalidToken", "InvalidTokenId")
_TRANSIENT = ("RequestTimeout", "IncompleteBody", "ConditionalRequestConflict", "OperationAborted")
_CREDENTIALS_HINT = (
    "Set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or give the machine a role."
)
_ACTIONS = {
    "ListObjectsV2": "s3:ListBucket",
    "HeadObject": "s3:GetObject",
    "GetObject": "s3:GetObject",
    "DeleteObject": "s3:DeleteObject",
}


def make_client(signed: bool) -> Any | None:
    """None if a signed one is asked for and there are no credentials."""
    config = Config(
        signature_version=None if signed else botocore.UNSIGNED,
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


class S3Error(RaycapError):
    """A request that the server refused."""

    status: int


def explain_error(error: exceptions.ClientError, uri: str, signed: bool) -> Exception:
    """The exception to raise, in our own words: S3's may quote the key id and signed request."""
    status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    code, here = error.response.get("Error", {}).get("Code", ""), socket.gethostname()
    if status in (408, 429, 500, 502, 503, 504) or code in _TRANSIENT:
        return TransientError(f"the server answers {status}")
    if code == "NoSuchKey":
        return FileNotFoundError(uri)
    action = _ACTIONS.get(error.operation_name, "s3:PutObject")
    if code == "NoSuchBucket":
        cause = "no such bucket. Check its name and AWS_ENDPOINT_URL, or create it."
    elif code in _BAD_CREDENTIALS:
        cause = f"the AWS credentials on {here} were not accepted ({code}). {_CREDENTIALS_HINT}"
    elif code in ("ExpiredToken", "TokenRefreshRequired"):
        cause = f"the AWS credentials on {here} have expired. Renew them, as by `aws sso login`."
    elif code == "RequestTimeTooSkewed":
        cause = f"the clock of {here} is too far from the server's. Set it."
    elif status == 403 and not signed:
        cause = f"is not public, and {here} has no AWS credentials. {_CREDENTIALS_HINT}"
    elif status == 403:
        cause = f"access denied. The AWS identity on {here} needs {action} there."
        if not _requester_pays():  # S3's answer is the same.
            cause += " Or the bucket is Requester Pays: to pay, set AWS_REQUEST_PAYER=requester."
    elif status == 507:
        cause = "the server's disk is full. Make room, and run the command again."
    else:
        cause = f"{error.operation_name} failed with {code or status}."
    refusal = S3Error(f"{uri}: {cause}")
    refusal.status = status
    return refusal
