"""How a transformers model wants its pixels."""

import contextlib
from pathlib import Path

from raycap.models.hub import hub_file

Statistics = tuple[list[float], list[float]]  # Each channel's mean and deviation, of 0 to 1.
IMAGENET: Statistics = ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
_FILES = ("preprocessor_config.json", "processor_config.json")


def processor_settings(name: str) -> tuple[Statistics, bool]:
    """Its statistics, and whether it takes BGR. The processor's class knows what its file omits."""
    from transformers import AutoImageProcessor

    if not (file := _processor_file(name)):
        return IMAGENET, False
    processor = AutoImageProcessor.from_pretrained(file.parent, trust_remote_code=False)
    normalises = getattr(processor, "do_normalize", False)
    mean, std = (processor.image_mean, processor.image_std) if normalises else (0.0, 1.0)
    white = 255 * processor.rescale_factor if getattr(processor, "do_rescale", False) else 255
    white = round(white, 6)  # So that 255 × 1/255 is 1, in whatever digits the file has it.
    # EfficientNet's may subtract 1 first, and divide by the deviation twice.
    offset = 1 if getattr(processor, "rescale_offset", False) else 0
    power = 2 if getattr(processor, "include_top", False) else 1
    means = [(x + offset) / white for x in _by_channel(mean)]
    deviations = [x**power / white for x in _by_channel(std)]
    return (means, deviations), bool(getattr(processor, "do_flip_channel_order", False))


def _processor_file(name: str) -> Path | None:
    for wanted in _FILES:
        with contextlib.suppress(FileNotFoundError):
            if (file := hub_file(name, wanted)).is_file():
                return file
    return None


def _by_channel(values: float | list[float]) -> list[float]:
    return [values] * 3 if isinstance(values, int | float) else list(values)
