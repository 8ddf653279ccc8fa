"""Read-only files of a Hugging Face repository: listed by the hub's client, read as on the web."""

from collections.abc import Callable
from typing import Any

import requests
from huggingface_hub import HfFileSystem, hf_hub_url
from huggingface_hub.utils import build_hf_headers

from raycap.errors import RaycapError
from raycap.storage.remote import TransientError, refusal_for_now
from raycap.storage.store import Info
from raycap.storage.web import WebStore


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
            return _info(self.with_retries(lambda: self._call_hub(self.hub.info, path)))
        except FileNotFoundError:
            return Info()

    def entries(self, folder: str, recursive: bool) -> dict[str, Info]:
        listing = self.hub.find if recursive else self.hub.ls
        try:
            found = self.with_retries(lambda: self._call_hub(listing, folder, detail=True))
        except FileNotFoundError:
            return {}
        return {row["name"]: _info(row) for row in (found.values() if recursive else found)}

    def is_another_version(self, reply: requests.Response, version: str | None) -> bool:
        # The hub's own answer names the file's hash; that of the host it redirects to does not.
        named = (reply.history or [reply])[0].headers.get("X-Linked-Etag")
        return bool(named and version and named.strip('"') != version)

    def _call_hub(self, method: Callable[..., Any], path: str, **options: Any) -> Any:
        try:
            return method(path, **options)
        except FileNotFoundError as error:
            if "repository not found" in str(error):
                raise RaycapError(f"hf://{error}. {self.login_hint}") from None
            raise
        except Exception as error:  # The hub's client changes its HTTP library between releases.
            reply: Any = getattr(error, "response", None)
            status = getattr(reply, "status_code", 0)
            if status == 429 or status >= 500:
                raise refusal_for_now(status, reply.headers) from error
            if any(kind.__name__ == "TransportError" for kind in type(error).__mro__):
                raise TransientError("no answer") from error
            cause = f"the hub answers {status}. {self.login_hint}" if status else error
            raise RaycapError(f"{self.root}: {cause}") from None


def _info(row: dict[str, Any]) -> Info:
    if row["type"] != "file":
        return Info(is_dir=True)
    version = row["lfs"].sha256 if row.get("lfs") else row.get("blob_id")
    return Info(is_file=True, size=row["size"], version=version)
