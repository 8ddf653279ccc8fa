"""A run that resumes tolerates the bad data that it tolerated when it began."""

from raycap.config import Config
from raycap.plaintext import decode_and_warn
from raycap.recipes.values import parse_yaml
from raycap.storage import Location

# These may change under a run's name: if they change its data, the data's fingerprint says so.
TOLERANCE_SETTINGS = ("max_rejected", "skip_damaged", "follow_links", "prefix_keys")
# How runs were read whose config.yaml is from before these settings.
_EARLIER = {"max_rejected": 1.0, "follow_links": True, "prefix_keys": False}


def with_stored_tolerance(config: Config, stored: Location) -> Config:
    """`config`, with each tolerance that it leaves at its default taken from `stored`, if any."""
    if not stored.exists():
        return config
    values = parse_yaml(decode_and_warn(stored.read_bytes(), stored), str(stored))
    begun = _EARLIER | ((values.get("data") if isinstance(values, dict) else None) or {})
    given = config.data.model_dump(exclude_defaults=True)
    kept = {name: begun[name] for name in TOLERANCE_SETTINGS if name in begun}
    return config.model_copy(update={"data": config.data.checked(kept | given, str(stored))})
