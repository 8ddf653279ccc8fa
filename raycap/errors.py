"""The one exception that stands for a user's mistake."""


class RaycapError(Exception):
    """A problem that the user can mend. The message names the place, the cause and the mend."""


class Diverged(RaycapError):
    """Training met a NaN. In a search, that ends only its own trial."""
