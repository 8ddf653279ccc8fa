"""Stored names as a reader would say them."""

_NAMES = {f"Bleu_{order}": f"BLEU-{order}" for order in range(1, 5)}
_NAMES |= {"ROUGE_L": "ROUGE-L", "validation_loss": "validation"}


def name_of(stored: str) -> str:
    if stored in _NAMES:
        return _NAMES[stored]
    if stored.endswith("_loss"):
        return f"train: {stored.removesuffix('_loss')}"
    return stored.replace("_gamma", " γ").replace("_", " ")
