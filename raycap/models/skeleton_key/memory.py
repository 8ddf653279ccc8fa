"""How many hypotheses a search may hold at once."""

from collections.abc import Sequence

from raycap.models.skeleton_key.decoders import Decoder

# The numbers that one search or replay may hold: 512 MB. Usual settings need a tenth for a batch.
_MAX_NUMBERS = 1 << 27


def how_many_fit(numbers_each: int) -> int:
    return max(_MAX_NUMBERS // numbers_each, 1)


def numbers_per_row(members: Sequence[Decoder], part: str, length: int) -> int:
    """About what a hypothesis holds during a step: logits, gates, and its words so far."""
    numbers = 16 * length
    for member in members:
        config, is_skeleton = member.config, part == "skeleton"
        hidden = config.hidden if is_skeleton else config.attribute_hidden
        numbers += 4 * len(member.vocabularies[part]) + 16 * hidden
        if is_skeleton and config.sequence == "transformer":
            numbers += 4 * config.layers * hidden * length  # Keys and values, and their copy.
    return numbers
