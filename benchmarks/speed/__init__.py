"""raycap against a baseline, row by row. docs/results.md gives the method."""
