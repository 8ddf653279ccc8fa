"""Finding a family of models by its name."""

import pkgutil
from importlib.metadata import entry_points
from typing import Any

DEFAULT_FAMILY = "skeleton_key"
ENTRY_POINT_GROUP = "raycap.families"
# Not entry points, because a Ray job uploads raycap without installing it.
_BUILT_IN = {DEFAULT_FAMILY: "raycap.models.skeleton_key.config:SkeletonKeyConfig"}


def config_class(family: object) -> Any:
    """The family's ModelConfig subclass. A model's files name a family, never code to import."""
    name, known = str(family), _BUILT_IN
    if name not in known:
        known = {found.name: found.value for found in entry_points(group=ENTRY_POINT_GROUP)} | known
    if name not in known:
        raise ValueError(f"no family '{name}' is installed. Choose from: {', '.join(known)}.")
    return pkgutil.resolve_name(known[name])
