"""Locations as URIs, writes that are complete or absent, and fingerprints."""

from raycap.storage.hashes import fingerprint, stable_hash
from raycap.storage.location import Location
from raycap.storage.store import thread_map
