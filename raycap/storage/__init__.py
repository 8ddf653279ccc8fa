"""Locations as URIs, writes that are complete or absent, and the hashes that name what is stored.

The hashes never change: users' splits and cache names depend on them.
"""

import hashlib
import json
from typing import Any

from raycap.storage.location import Location
from raycap.storage.store import thread_map


def fingerprint(*parts: Any) -> str:
    """A short, stable name for JSON-like values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def stable_hash(text: str) -> int:
    """63 bits that are the same in every process and release."""
    digest = hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest) >> 1
