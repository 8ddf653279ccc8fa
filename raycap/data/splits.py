"""Train, val and test: the splits that the dataset states, or else ranges of a stable hash.

Copies of a picture share a hash, and so a split. Where the dataset holds one of them out, the
others are left out of training, and a test image's also of validation. A split is a letter here,
so that millions fit in an array.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from raycap.config import DataConfig
from raycap.data.duplicates import connected
from raycap.data.samples import DRAFT, DROPPED, SPLITS, Entry
from raycap.errors import RaycapError

DEFAULT_FRACTION = 0.1
DEFAULT_LIMIT = 5000
LEFT_OUT = "left out"  # The split of a copy that would leak a held-out picture.
UNGROUPED = "ungrouped"  # The split of an image that lacks the field which `data.group` names.
LETTERS: dict[str | None, bytes] = {
    "train": b"t",
    "val": b"v",
    "test": b"e",
    None: b"-",
    DRAFT: b"d",
    DROPPED: b"x",
    LEFT_OUT: b"c",
    UNGROUPED: b"g",
}
NAMES = {letter: name for name, letter in LETTERS.items()}
_HASH_LIMIT = 2**63
_FEW_COPIES = 16


@dataclass(frozen=True)
class SplitRule:
    """Test takes the lowest hashes and val the highest, so resizing one never changes the other."""

    test_below: int = 0
    val_from: int = _HASH_LIMIT

    def split_of(self, stated: str | None, split_hash: int) -> str:
        return str(NAMES[self.apply(letters([stated]), np.array([split_hash]))[0]])

    def apply(self, stated: np.ndarray, hashes: np.ndarray) -> np.ndarray:
        """The final split of each image, whatever it shows."""
        splits = stated.copy()
        pool = among(stated, None, "train")
        splits[among(stated, None, DRAFT)] = LETTERS["train"]
        splits[pool & (hashes >= self.val_from)] = LETTERS["val"]
        splits[pool & (hashes < self.test_below)] = LETTERS["test"]
        return splits


@dataclass(frozen=True)
class CopyCounts:
    pictures: int = 0  # That are in the data more than once.
    images: int = 0  # That show those pictures.
    left_out: int = 0

    def __str__(self) -> str:
        pictures = "one picture" if self.pictures == 1 else f"{self.pictures:,} pictures"
        text = f"{self.images:,} images are copies of {pictures}"
        if self.left_out:
            text += f", and {self.left_out:,} of them are left out"
        return f"{text}. No picture is in two splits."


def letters(splits: Iterable[str | None]) -> np.ndarray:
    return np.frombuffer(b"".join(map(LETTERS.__getitem__, splits)), "S1")


def among(splits: np.ndarray, *names: str | None) -> np.ndarray:
    return np.isin(splits.view(np.uint8), letters(names).view(np.uint8))


def names_in(splits: np.ndarray) -> set[str | None]:
    return {NAMES[bytes([code])] for code in np.unique(splits.view(np.uint8))}


def make_rule(pool: np.ndarray, stated: set[str | None], config: DataConfig) -> SplitRule:
    """Choose the splits that are not `stated` from `pool`, the hashes of the remaining images."""
    hashes = np.sort(pool)
    tests = 0 if "test" in stated else _count(config.test, len(hashes))
    vals = 0 if "val" in stated else _count(config.val, len(hashes))
    if tests + vals >= len(hashes):
        if (config.test is None and config.val is None) or not tests + vals:
            return SplitRule()  # Too few to train on, which training reports; reading is fine.
        raise RaycapError(
            f"data.val and data.test ask for {vals:,} and {tests:,} of {len(hashes):,} images, "
            "which leaves none to train on. Lower them."
        )
    return SplitRule(
        test_below=int(hashes[tests - 1]) + 1 if tests else 0,
        val_from=int(hashes[-vals]) if vals else _HASH_LIMIT,
    )


def decide_splits(
    stated: np.ndarray, hashes: np.ndarray, pictures: np.ndarray, config: DataConfig
) -> np.ndarray:
    """Each image's final split, from its stated one, its split hash and the picture it shows."""
    splits = stated.copy()
    is_held_out = np.isin(pictures, pictures[among(stated, "val", "test")])
    has_captions = np.isin(pictures, pictures[among(stated, None, *SPLITS)])
    splits[among(stated, None, "train") & is_held_out] = LETTERS[LEFT_OUT]
    is_tested = np.isin(pictures, pictures[among(stated, "test")])
    splits[among(stated, "val") & is_tested] = LETTERS[LEFT_OUT]
    splits[among(stated, DRAFT) & has_captions] = LETTERS[LEFT_OUT]

    pool = np.flatnonzero(among(splits, None, "train"))
    shared = hashes.copy()
    shared[pool] = _shared_hashes(hashes[pool], pictures[pool])
    # A picture with thousands of copies, such as a site's placeholder, would fill a split alone.
    sizes = [_count(share, len(pool)) for share in (config.val, config.test)]
    is_common = np.bincount(pictures[pool])[pictures[pool]] > max(min(sizes), _FEW_COPIES)
    is_free = ~np.isin(shared[pool], shared[pool[is_common]])
    try:
        rule = make_rule(shared[pool[is_free]], names_in(splits), config)
    except RaycapError as error:
        if copies := np.sum(among(splits, LEFT_OUT)) + np.sum(~is_free):
            raise RaycapError(f"{error} Another {copies:,} images are copies.") from None
        raise
    splits = rule.apply(splits, shared)
    splits[pool[~is_free]] = LETTERS["train"]
    return splits


def count_copies(splits: np.ndarray, pictures: np.ndarray) -> CopyCounts:
    sizes = np.bincount(pictures)
    left_out = among(splits, LEFT_OUT).sum()
    return CopyCounts(int(np.sum(sizes > 1)), int(sizes[sizes > 1].sum()), int(left_out))


def assign_splits(
    entries: list[Entry], config: DataConfig, copies: Sequence[Sequence[Entry]] = ()
) -> None:
    """Replace each entry's stated split by its final one. Each of `copies` shows one picture."""
    stated = letters(entry.split for entry in entries)
    hashes = [0 if one.split == DRAFT else one.split_hash(config.group) for one in entries]
    splits = decide_splits(stated, np.array(hashes, np.int64), _pictures(entries, copies), config)
    for entry, letter in zip(entries, splits.tolist(), strict=True):
        if entry.split != DRAFT or NAMES[letter] == LEFT_OUT:
            entry.split = NAMES[letter]


def count_groups(copies: Sequence[Sequence[Entry]]) -> CopyCounts:
    """`count_copies` for entries that have their final splits."""
    entries = [entry for group in copies for entry in group]
    return count_copies(letters(entry.split for entry in entries), _pictures(entries, copies))


def _pictures(entries: list[Entry], copies: Sequence[Sequence[Entry]]) -> np.ndarray:
    numbers = {id(one): len(entries) + n for n, group in enumerate(copies) for one in group}
    return np.array([numbers.get(id(one), n) for n, one in enumerate(entries)], np.int64)


def _shared_hashes(hashes: np.ndarray, pictures: np.ndarray) -> np.ndarray:
    """One hash for all the images that equal hashes or equal pictures connect."""
    copies = np.flatnonzero(np.bincount(pictures)[pictures] > 1)
    copies = copies[np.argsort(pictures[copies])]
    is_pair = pictures[copies[1:]] == pictures[copies[:-1]]
    # Ranked by their low bits: the lowest hash of a group would put it into test too often.
    unsigned = hashes.astype(np.uint64)
    _, firsts, nodes = np.unique(
        unsigned << 32 | unsigned >> 32, return_index=True, return_inverse=True
    )
    edges = np.stack([nodes[copies[1:]], nodes[copies[:-1]]], axis=1)[is_pair]
    return hashes[firsts[connected(len(firsts), edges)[nodes]]]


def _count(share: float | None, images: int) -> int:
    if share is None:
        return min(max(round(images * DEFAULT_FRACTION), 1), DEFAULT_LIMIT)
    return int(share) if share >= 1 else max(round(images * share), 1)
