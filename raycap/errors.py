"""The one exception that stands for a user's mistake."""


class RaycapError(Exception):
    """A problem that the user can fix. The message names the place, the cause and the fix."""


class Diverged(RaycapError):
    """Training met a NaN. In a search, that ends only its own trial."""


class ConstraintsNotMet(RaycapError):
    """The search found no caption for some image. It may find one for another."""


def first_line(error: Exception) -> str:
    """The first line of another library's error, to quote in ours."""
    return (str(error).strip() or repr(error)).splitlines()[0]
