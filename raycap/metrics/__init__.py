"""Caption scores, with the keys and scale of pycocoevalcap."""
