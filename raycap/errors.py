"""The one exception that stands for a user's mistake."""


class RaycapError(Exception):
    """A problem that the user can mend. The message names the place, the cause and the mend."""
