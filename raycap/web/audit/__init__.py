"""The page of `raycap audit`."""
