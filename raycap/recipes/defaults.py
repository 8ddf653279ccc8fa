"""What a recipe starts from, in each release that changed it.

The fields of Config keep their first defaults, which stored files and fingerprints leave out.
"""

from typing import Any

from raycap.config import Config

# For the `skeleton_key` family.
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
DEFAULTS[3] = DEFAULTS[2]
LATEST = max(DEFAULTS)

# Only for the pretrained models on which their cost in CIDEr was measured.
_FASTER_ENCODERS: dict[str, dict[str, Any]] = {
    "facebook/dinov2-small": {"encoder.int8": True, "encoder.size": 196},
    "HuggingFaceTB/SmolVLM-256M-Instruct": {"encoder.int8": True},
}
_FASTER_SINCE = 3
_PATCHES_A_SIDE = 14


def encoder_defaults(config: Config, version: int) -> dict[str, Any]:
    encoder = config.encoder
    found = _FASTER_ENCODERS.get(config.model.base_name(encoder), {})
    if encoder.resize or encoder.grid > _PATCHES_A_SIDE:  # These were chosen for 224 px.
        found = {name: value for name, value in found.items() if name != "encoder.size"}
    return found if version >= _FASTER_SINCE else {}
