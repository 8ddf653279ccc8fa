"""Captions as words: normalising, parsing, decomposing and vocabularies."""
