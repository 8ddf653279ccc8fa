"""What a `skeleton_key` recipe starts from, in each release that changed it.

The fields of Config keep their first defaults, which stored files and fingerprints leave out.
"""

from typing import Any

from raycap.config import EncoderConfig

DEFAULTS: dict[int, dict[str, Any]] = {
    1: {},
    2: {
        "text.language": "auto",
        "text.written": True,
        "text.rare_words": True,
        "encoder.vision_only": True,
        "encoder.as_published": True,
        "model.attribute_context": True,
        "model.trailing_attributes": True,
        "train.select_by": "CIDEr+Pairs",
        "decode.attribute_words": 8,
        "decode.no_repeat": 3,
        "decode.repeat_penalty": 1.0,
    },
}
DEFAULTS[3] = DEFAULTS[2]  # And `encoder_defaults`.
LATEST = max(DEFAULTS)

_INT8_SINCE, _PATCHES_A_SIDE = 3, 14


def encoder_defaults(encoder: EncoderConfig, version: int) -> dict[str, Any]:
    """Only for the default encoder, on which their cost in CIDEr was measured."""
    if version < _INT8_SINCE or encoder.name != EncoderConfig().name:
        return {}
    suits_224_px = encoder.resize or encoder.grid > _PATCHES_A_SIDE
    return {"encoder.int8": True} | ({} if suits_224_px else {"encoder.size": 196})
