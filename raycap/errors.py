"""The one exception that stands for a user's mistake."""


class RaycapError(Exception):
    """A problem that the user can fix. The message names the place, the cause and the fix."""


class Diverged(RaycapError):
    """Training met a NaN. In a search, that ends only its own trial."""


class NoCaption(RaycapError):
    """The model gave some image no caption. It may give one to another."""


class ConstraintsNotMet(NoCaption):
    """The search found no caption that meets the constraints."""


class EmptyCaption(NoCaption):
    """The model wrote nothing, or only spaces and punctuation."""

    def __init__(self, what: str = "an empty caption") -> None:
        super().__init__(what)

    def __str__(self) -> str:
        return f"The model wrote {self.args[0]}. Try another prompt, higher dials or another model."


def first_line(error: Exception) -> str:
    """The first line of another library's error, to quote in ours."""
    return (str(error).strip() or repr(error)).splitlines()[0]
