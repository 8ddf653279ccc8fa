"""Keeping other web sites away from a server on loopback.

Any page in the user's browser can post to 127.0.0.1, which shows in `Origin`. It can also point its
own name at 127.0.0.1 and then read the answers (DNS rebinding), which shows in `Host`.
"""

import ipaddress
from collections.abc import Collection
from fnmatch import fnmatchcase
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

_MOST_SHOWN = 100
_HOW = "If a proxy of yours sends it, name that host in --allow-host."


def host_name(address: str) -> str:
    """The host of a URL, or of a name with or without a port. Empty if there is none."""
    try:
        return urlsplit(address if "://" in address else f"//{address}").hostname or ""
    except ValueError:
        return ""


def _is_loopback(name: str) -> bool:
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        return name.rstrip(".").rpartition(".")[2] == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def with_host_check(app: ASGIApp, allowed: Collection[str]) -> ASGIApp:
    """Checks the requests that arrive on loopback. `allowed` has patterns of further names."""

    async def checked(scope: Scope, receive: Receive, send: Send) -> None:
        local_address = scope.get("server")
        refusal = None
        if scope["type"] == "http" and (not local_address or _is_loopback(local_address[0])):
            refusal = _refusal(Headers(scope=scope), allowed)
        answer = JSONResponse({"detail": refusal}, 403) if refusal else app
        await answer(scope, receive, send)

    return checked


def _refusal(headers: Headers, allowed: Collection[str]) -> str | None:
    def is_allowed(address: str) -> bool:
        return any(fnmatchcase(host_name(address), pattern) for pattern in allowed)

    host = headers.get("host", "localhost")  # Any port will do, as a tunnel has its own.
    origin = headers.get("origin")
    if not (_is_loopback(host_name(host)) or is_allowed(host)):
        return f"Host: {host[:_MOST_SHOWN]!r} is not a name of this server. {_HOW}"
    if origin and origin.partition("://")[2].lower() != host.lower() and not is_allowed(origin):
        return f"Origin: {origin[:_MOST_SHOWN]!r} is not this server's own page. {_HOW}"
    return None
