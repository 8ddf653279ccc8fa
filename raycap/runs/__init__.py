"""A run's folder, its lock and its files."""

from raycap.runs.folder import RunFolder
from raycap.runs.scores import SECTIONS, image_name, read_counts, write_counts
