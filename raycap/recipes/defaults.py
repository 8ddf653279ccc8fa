"""What a `skeleton_key` recipe starts from, in each release that changed it.

The fields of Config keep their first defaults, which stored files and fingerprints leave out.
"""

from typing import Any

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
LATEST = max(DEFAULTS)
