"""Train, val and test: the splits that the dataset states, or else ranges of a stable hash."""

from dataclasses import dataclass

import numpy as np

from raycap.config import DataConfig
from raycap.data.samples import DRAFT, Entry
from raycap.errors import RaycapError

DEFAULT_FRACTION = 0.1
DEFAULT_LIMIT = 5000
_HASH_LIMIT = 2**63


@dataclass(frozen=True)
class SplitRule:
    """Test takes the lowest hashes and val the highest, so resizing one never changes the other."""

    test_below: int = 0
    val_from: int = _HASH_LIMIT

    def split_of(self, stated: str | None, split_hash: int) -> str:
        if stated == DRAFT:
            return "train"
        if stated in ("val", "test"):
            return stated
        if split_hash < self.test_below:
            return "test"
        return "val" if split_hash >= self.val_from else "train"


def make_rule(pool: np.ndarray, stated: set[str | None], config: DataConfig) -> SplitRule:
    """Choose the splits that are not `stated` from `pool`, the hashes of the remaining images."""
    hashes = np.sort(pool)
    tests = 0 if "test" in stated else _count(config.test, len(hashes))
    vals = 0 if "val" in stated else _count(config.val, len(hashes))
    if tests + vals >= len(hashes):
        if config.test is None and config.val is None:
            return SplitRule()  # Too few to train on, which training reports; reading is fine.
        raise RaycapError(
            f"data.val and data.test ask for {vals:,} and {tests:,} of {len(hashes):,} images, "
            "which leaves none to train on. Lower them."
        )
    return SplitRule(
        test_below=int(hashes[tests - 1]) + 1 if tests else 0,
        val_from=int(hashes[-vals]) if vals else _HASH_LIMIT,
    )


def assign_splits(entries: list[Entry], config: DataConfig) -> None:
    """Replace each entry's stated split by its final one."""
    hashed = [(one, one.split_hash(config.group)) for one in entries if one.split != DRAFT]
    pool = [value for entry, value in hashed if entry.split in (None, "train")]
    rule = make_rule(np.array(pool, np.int64), {entry.split for entry in entries}, config)
    for entry, value in hashed:
        entry.split = rule.split_of(entry.split, value)


def _count(share: float | None, images: int) -> int:
    if share is None:
        return min(max(round(images * DEFAULT_FRACTION), 1), DEFAULT_LIMIT)
    return int(share) if share >= 1 else max(round(images * share), 1)
