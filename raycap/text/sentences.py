# MOVED
# ruff: noqa
from raycap.text.tokens import ends_badly, sentence_ends, split_sentences, whole_sentences  # noqa: F401
