# MOVED
from raycap.data.samples import lacks_level  # noqa: F401
from raycap.data.samples import sentences_to_parse  # noqa: F401
from raycap.data.samples import take_parses  # noqa: F401
from raycap.data.samples import texts_at  # noqa: F401
