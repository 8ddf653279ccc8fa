"""Captions in photo metadata: XMP packets, and the XMP, IPTC and EXIF inside image files."""

from raycap.data.metadata.captions import PhotoCaption
