"""Train, tune and score controllable image captioners.

The public Python interface is the names in `__all__`. Importing this loads neither torch nor Ray.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from raycap.errors import RaycapError

if TYPE_CHECKING:
    from raycap.api import RunResult, read, run
    from raycap.batch_captioner import BatchCaptioner
    from raycap.captioner import Caption, Captioner, ScoredCaption

__version__ = "0.1.0"
__all__ = [
    "BatchCaptioner",
    "Caption",
    "Captioner",
    "RaycapError",
    "RunResult",
    "ScoredCaption",
    "read",
    "run",
]

_MODULES = dict.fromkeys(("Caption", "Captioner", "ScoredCaption"), "captioner")
_MODULES |= dict.fromkeys(("RunResult", "read", "run"), "api")
_MODULES["BatchCaptioner"] = "batch_captioner"


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'raycap' has no attribute '{name}'")
    return getattr(import_module(f"raycap.{_MODULES[name]}"), name)
