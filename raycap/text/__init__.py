"""Captions as words: normalising, parsing and decomposing."""
