"""`encoder.json`: an encoder's settings, and what is known of it without loading it."""

from typing import Annotated, Any, Self

from pydantic import ConfigDict, Field, field_validator

from raycap.config import Checked, Count, EncoderConfig
from raycap.migrations import format_version, read_stored
from raycap.models.weights import Checksums
from raycap.storage import Location

DESCRIPTION = "encoder.json"
FORMAT_VERSION = format_version(DESCRIPTION)


class EncoderDescription(Checked):
    """What every encoder stores. A subclass adds what its own kind needs."""

    model_config = ConfigDict(extra="allow")

    config: EncoderConfig
    identity: Annotated[str, Field(pattern=r"^[\w-]+$")]  # It names folders of the cache.
    shape: tuple[Count, Count]
    memory: Annotated[int, Field(ge=0)] = 0  # Bytes of weights, if they are many.
    sha256: Checksums = Field(default_factory=dict)

    @classmethod
    def read(cls, folder: Location) -> Self:
        file = folder / DESCRIPTION
        return cls.checked(read_stored(file), str(file))

    @field_validator("config", mode="before")
    @classmethod
    def _is_whole(cls, stored: Any) -> Any:
        """A default in place of a lost setting would give other features, without a sign."""
        for name in EncoderConfig.model_fields:
            if isinstance(stored, dict) and name not in stored:
                raise ValueError(f"lacks '{name}'. Copy the folder again.")
        return stored
