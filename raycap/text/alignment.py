# MOVED
from raycap.text.style import (  # noqa: F401
    Alignment,
    align,
    count_forms,
    may_have_signs,
    starts_sentence,
    unsigned,
    word_of,
)
