"""Who may use the server: whoever has its token, or without one, this machine's own programs.

Any page in the user's browser can post to 127.0.0.1, which shows in `Origin`. It can also point its
own name at 127.0.0.1 and then read the answers (DNS rebinding), which shows in `Host`. No browser
sends a token by itself, so a server that has one need not look at either.
"""

import ipaddress
import secrets
from fnmatch import fnmatchcase
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.types import Scope

from raycap.web.server.refusals import Refused
from raycap.web.server.schema import TOKEN_VARIABLE, ServerOptions, host_name


def new_token() -> str:
    return secrets.token_hex(16)


def lacks_token(options: ServerOptions, host: str | None) -> bool:
    """Whether a server that listens on `host` must make one. An unknown host counts as open."""
    return not options.token and not (host and _is_loopback(host))


def token_notice(token: str, url: str) -> str:
    """For a token that raycap made. A URL's fragment is never sent, so no access log has it."""
    return (
        f"Other machines may reach this server, so it requires a token. Open {url}/#token="
        f"{quote(token)} or send the header 'Authorization: Bearer {token}'. "
        f"Set {TOKEN_VARIABLE} to choose one that lasts."
    )


def refusal(scope: Scope, options: ServerOptions) -> Refused | None:
    """Why this request may not be served, if it may not."""
    headers = Headers(scope=scope)
    if options.token:
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        is_public = path in ("", "/", "/health") or path.startswith("/page/")
        return None if is_public else _wrong_token(headers, options.token)
    if scope.get("server") and not _is_loopback(scope["server"][0]):
        how = f"Start it with {TOKEN_VARIABLE} set to open it to others."
        return Refused(403, f"This server has no token, so it serves only its own machine. {how}")
    return _foreign_site(headers, options.allow_host)


def _wrong_token(headers: Headers, token: str) -> Refused | None:
    scheme, _, given = headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer":
        how = "Programs send it in the header 'Authorization: Bearer TOKEN'."
        return Refused(401, f"this server requires one. {how}", "token")
    if not secrets.compare_digest(given.strip().encode(), token.encode()):
        return Refused(401, "that is not this server's. Ask whoever started it.", "token")
    return None


def _foreign_site(headers: Headers, allowed: tuple[str, ...]) -> Refused | None:
    def is_allowed(address: str) -> bool:
        return any(fnmatchcase(host_name(address), pattern) for pattern in allowed)

    host = headers.get("host", "localhost")  # Any port will do, as a tunnel has its own.
    origin = headers.get("origin")
    how = "If a proxy of yours sends it, name that host in --allow-host."
    if not (_is_loopback(host_name(host)) or is_allowed(host)):
        return Refused(403, f"Host: {host[:100]!r} is not a name of this server. {how}")
    if origin and origin.partition("://")[2].lower() != host.lower() and not is_allowed(origin):
        return Refused(403, f"Origin: {origin[:100]!r} is not this server's own page. {how}")
    return None


def _is_loopback(name: str) -> bool:
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        return name.lower().rstrip(".").rpartition(".")[2] == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
