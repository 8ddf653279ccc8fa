"""Captions under `max_chars`, `ban`, `require` and `prefix`, in both passes."""
