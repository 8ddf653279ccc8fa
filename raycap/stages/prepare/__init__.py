"""From a user's files to cached captions and features."""
