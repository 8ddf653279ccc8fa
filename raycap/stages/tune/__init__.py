"""The search for decoding settings."""
