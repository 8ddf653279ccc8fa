"""The captions and features that `prepare` caches, and their index."""
