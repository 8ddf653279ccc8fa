"""An S3 client from the standard AWS settings, and S3's errors with their mends."""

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
from raycap.storage.remote import CONNECT_SECONDS, SILENCE_SECONDS
from raycap.storage.store import REQUESTS_AT_ONCE

_MARKS_OF_EC2 = {
    "/sys/devices/virtual/dmi/id/sys_vendor": "amazon ec2",
    "/sys/hypervisor/uuid": "ec2",
}
_BAD_CREDENTIALS = ("InvalidAccessKeyId", "SignatureDoesNotMatch", "InvalidToken", "InvalidTokenId")
_GIVE_CREDENTIALS = (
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
        connect_timeout=CONNECT_SECONDS,
        read_timeout=SILENCE_SECONDS,
        # One repeat here spares a multipart upload from starting over. The caller does the rest.
        retries={"mode": "standard", "total_max_attempts": 2},
        max_pool_connections=2 * REQUESTS_AT_ONCE,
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
        return boto3.Session(botocore_session=session).client("s3", config=config)
    except (exceptions.BotoCoreError, ValueError) as error:
        raise RaycapError(f"AWS settings: {error}. Check them with `aws configure list`.") from None


def _has_metadata_service() -> bool:
    """Off EC2, asking for a role would send requests to an address that nobody chose."""
    if os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "false":
        return True
    if os.environ.get("AWS_EC2_METADATA_SERVICE_ENDPOINT"):
        return True
    for file, mark in _MARKS_OF_EC2.items():
        with contextlib.suppress(OSError):
            if Path(file).read_text().lower().startswith(mark):
                return True
    return False


def status_of(error: exceptions.ClientError) -> int:
    return int(error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0))


def code_of(error: exceptions.ClientError) -> str:
    return str(error.response.get("Error", {}).get("Code", ""))


def explained(error: exceptions.ClientError, uri: str, signed: bool) -> RaycapError:
    """In our own words: S3's may quote the key id and the signed request."""
    code, here = code_of(error), socket.gethostname()
    action = _ACTIONS.get(error.operation_name, "s3:PutObject")
    if code == "NoSuchBucket":
        cause = "no such bucket. Check its name and AWS_ENDPOINT_URL, or create it."
    elif code in _BAD_CREDENTIALS:
        cause = f"the AWS credentials on {here} were not accepted ({code}). {_GIVE_CREDENTIALS}"
    elif code in ("ExpiredToken", "TokenRefreshRequired"):
        cause = f"the AWS credentials on {here} have expired. Renew them, as by `aws sso login`."
    elif code == "RequestTimeTooSkewed":
        cause = f"the clock of {here} is too far from the server's. Set it."
    elif status_of(error) == 403 and not signed:
        cause = f"is not public, and {here} has no AWS credentials. {_GIVE_CREDENTIALS}"
    elif status_of(error) == 403:
        cause = f"access denied. The AWS identity on {here} needs {action} there."
    elif status_of(error) == 507:
        cause = "the server's disk is full. Make room, and run the command again."
    else:
        cause = f"{error.operation_name} failed with {code or status_of(error)}."
    return RaycapError(f"{uri}: {cause}")
