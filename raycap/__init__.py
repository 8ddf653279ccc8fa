"""Train, tune and score controllable image captioners."""

__version__ = "0.1.0"
