# MOVED
from raycap.text.sentences import sentence_ends, whole_sentences  # noqa: F401
