"""What all groups of settings share: strict names, lenient spelling, and plain errors."""

import contextlib
import difflib
import re
from collections.abc import Callable, Iterator
from typing import Annotated, Any, ClassVar, Self

import pydantic
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from raycap.errors import RaycapError

Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
Probability = Annotated[float, Field(ge=0, le=1)]
Share = Annotated[float, Field(ge=0, lt=1)]

Ignored = dict[str, str]  # Settings that no value would give an effect, each with the reason.


def ignored_if(condition: object, reason: str, *names: str) -> Ignored:
    return dict.fromkeys(names, reason) if condition else {}


def _other_readings(value: Any) -> Iterator[Any]:
    """What else a person may mean: 1e3 for 1000, Flat for flat, and 1,3 or 3 for a list."""
    if isinstance(value, str):
        if re.fullmatch(r"[\d.]+e[-+]?\d+", value, re.IGNORECASE):
            with contextlib.suppress(ValueError):
                yield float(value)
        yield value.strip().lower()
        # 0,5 may be a decimal comma.
        if not re.fullmatch(r"-?0,\d+", value):
            yield [part.strip() for part in value.split(",")]
    elif isinstance(value, int | float):
        yield [value]


class Checked(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    @classmethod
    def checked(cls, values: Any, source: str) -> Self:
        """Validate `values`, blaming `source` for what is wrong with them."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            first = error.errors()[0]
            cause = first["msg"].removeprefix("Value error, ")
            if first["type"] == "missing":
                cause = "is missing"
            elif first["type"] != "value_error":
                cause += f" (got {first['input']!r})"
            place = ".".join(map(str, first["loc"]))
            raise RaycapError(": ".join(filter(None, [source, place, cause]))) from None


class Section(Checked):
    model_config = ConfigDict(coerce_numbers_to_str=True)
    left_out_of_keys: ClassVar[dict[str, Any]] = {}  # See `migrations.WHEN_ABSENT`.

    @pydantic.model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        for key in values if isinstance(values, dict) else ():
            if key not in cls.model_fields:
                nearest = difflib.get_close_matches(str(key), cls.model_fields, n=1, cutoff=0.5)
                choices = f"Valid names: {', '.join(cls.model_fields)}"
                hint = f"Did you mean '{nearest[0]}'?" if nearest else choices
                raise ValueError(f"unknown setting '{key}'. {hint}")
        return values

    @pydantic.field_validator("*", mode="wrap")
    @classmethod
    def _as_typed(cls, value: Any, validate: Callable[[Any], Any]) -> Any:
        try:
            return validate(value)
        except ValidationError:
            for reading in _other_readings(value):
                with contextlib.suppress(ValidationError):
                    return validate(reading)
            raise

    def for_key(self, **options: Any) -> dict[str, Any]:
        """`model_dump`, for a fingerprint. It depends on the values alone, never on a default."""
        values, omitted = self.model_dump(**options).items(), self.left_out_of_keys.items()
        return dict(item for item in values if item not in omitted)
