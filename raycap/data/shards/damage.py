"""Finding the damaged shards ahead of the work, so that a run can go on without them.

A damaged shard counts for nothing, however much of it could be read. The others keep their
identities, so nothing that was cached for them is made again.
"""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

from raycap.data.samples import Problem
from raycap.data.shards.shard import Shard, read_shard
from raycap.data.shards.shard_set import ShardSet, check_size
from raycap.data.shards.tars import DamagedShard
from raycap.errors import RaycapError
from raycap.storage import Location, each

Check = Callable[[Shard], Problem | None]
Spread = Callable[[Check, list[Shard]], Iterable[Problem | None]]  # A `map`, in order.


def as_problem(error: DamagedShard) -> Problem:
    return Problem(str(error.shard), f"damaged shard: {error.cause}")


def without_damaged(found: ShardSet, cache: Location, spread: Spread = each) -> ShardSet:
    """Reads each shard that `cache` does not already know to be whole."""
    verdicts = list(spread(partial(_damage, cache / "whole"), found.shards))
    whole = [shard for shard, damage in zip(found.shards, verdicts, strict=True) if not damage]
    damaged = list(filter(None, verdicts))
    if not whole:
        raise RaycapError(f"{damaged[0].where}: {damaged[0].cause}, and no other shard is whole.")
    return replace(found, shards=whole, problems=found.problems + damaged)


def _damage(known: Location, shard: Shard) -> Problem | None:
    try:
        check_size(shard)
        if not (mark := known / shard.identity()).exists():
            deque(read_shard(shard, need_captions=False), maxlen=0)
            mark.write_bytes(b"")
    except DamagedShard as error:
        return as_problem(error)
    return None
