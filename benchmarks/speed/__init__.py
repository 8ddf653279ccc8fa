"""raycap against a baseline, row by row. docs/performance.md gives the method."""
