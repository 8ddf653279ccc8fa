"""Notes from training workers to the driver, which arrive even if the storage is down or full."""

import json
import uuid
from dataclasses import dataclass, field
from typing import Any, Literal

Subject = Literal["status", "failure"]
_NAMESPACE = "raycap"


@dataclass(frozen=True)
class StatusStore:
    """The latest note on each subject, in Ray's own key-value store."""

    name: str = field(default_factory=lambda: uuid.uuid4().hex)

    def post(self, subject: Subject, note: Any) -> None:
        from ray.experimental.internal_kv import _internal_kv_put

        _internal_kv_put(f"{self.name}/{subject}", json.dumps(note), namespace=_NAMESPACE)

    def read(self, subject: Subject) -> Any:
        from ray.experimental.internal_kv import _internal_kv_get

        return json.loads(
            _internal_kv_get(f"{self.name}/{subject}", namespace=_NAMESPACE) or "null"
        )

    def close(self) -> None:
        from ray.experimental.internal_kv import _internal_kv_del

        _internal_kv_del(self.name, del_by_prefix=True, namespace=_NAMESPACE)
