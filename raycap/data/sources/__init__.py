"""Users' caption files and image folders."""

from raycap.data.sources.formats.table import CaptionTable
from raycap.data.sources.source import open_captions, open_source
