"""Stored names as a reader would say them."""

SEARCHED = {
    "skeleton_gamma": "skeleton γ",
    "skeleton_beam": "skeleton beam",
    "attribute_gamma": "attribute γ",
    "attribute_beam": "attribute beam",
    "stop_threshold": "stop threshold",
}
_NAMES = SEARCHED | {
    **{f"Bleu_{order}": f"BLEU-{order}" for order in range(1, 5)},
    "ROUGE_L": "ROUGE-L",
    "validation_loss": "validation",
    "skeleton_loss": "train: skeleton",
    "attributes_loss": "train: attributes",
    "topics_loss": "train: topics",
}


def name_of(stored: str) -> str:
    return _NAMES.get(stored, stored.replace("_", " "))
