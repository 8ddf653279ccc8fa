"""A flat decoder of the usual size for COCO, and generated batches for it."""

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from raycap.models.generation.config import PAD
from raycap.models.skeleton_key.config import SkeletonKeyConfig
from raycap.models.skeleton_key.decoder import Decoder
from raycap.models.skeleton_key.equations import SkelLSTM
from raycap.models.skeleton_key.vocabulary import END, UNKNOWN, Targets, Vocabulary

WORDS = 9500
SHAPE = (49, 2048)
SIZE = 512
CAPTIONS_PER_IMAGE = 5


def new_decoder(device: torch.device) -> tuple[Decoder, SkelLSTM]:
    torch.manual_seed(0)
    sizes = dict.fromkeys(["projection", "embedding", "hidden", "attention"], SIZE)
    config = SkeletonKeyConfig.model_validate({"decoder": "flat", **sizes})
    vocabulary = Vocabulary(f"w{number}" for number in range(UNKNOWN + 1, WORDS))
    decoder = Decoder({"skeleton": vocabulary}, SHAPE, config).to(device)
    assert isinstance(decoder.skeleton, SkelLSTM)
    return decoder, decoder.skeleton


def caption_lengths(count: int, rng: np.random.Generator) -> np.ndarray:
    """As COCO's when cut at 16 words: 10.4 on average."""
    return np.minimum(7 + rng.lognormal(1.08, 0.6, count).round().astype(int), 16)


def new_batch(images: int, captions_per_image: int = CAPTIONS_PER_IMAGE) -> Any:
    """The `features` and `targets` of a Batch. Importing that class would take pyarrow and PIL."""
    rng = np.random.default_rng(0)
    # An image's locations have much in common, so that images still differ after averaging.
    features = rng.normal(size=(images, *SHAPE)) + rng.normal(size=(images, 1, SHAPE[1]))
    image = np.repeat(np.arange(images), captions_per_image)
    lengths = caption_lengths(len(image), rng)[:, None]
    time = np.arange(lengths.max() + 1)
    words = rng.integers(UNKNOWN + 1, WORDS, (len(image), len(time)))
    targets = np.select([time < lengths, time == lengths], [words, END], PAD)
    collated = Targets(image, 0 * image, targets, np.empty(0))
    return SimpleNamespace(features=features.astype(np.float16), targets=collated)


@torch.no_grad()
def imitate_training(lstm: SkelLSTM) -> None:
    """Set weights under which a search takes as many steps as with a trained model.

    Random ones give flat distributions, and captions that end at once or never. Here the words
    are peaked, and hidden unit 0 counts steps, from a start that depends on the image, and
    raises the end token.
    """
    lstm.word_gates.gates.weight.mul_(5)
    lstm.output.weight.mul_(60)
    for layer in (lstm.word_gates.gates, lstm.context_gates, lstm.hidden_gates):
        layer.weight[::SIZE] = 0
    lstm.word_gates.gates.bias[::SIZE] = torch.tensor([20, 20, 0.05, 20])  # Its gates stay open.
    lstm.initial.weight[SIZE].mul_(0.5)
    lstm.initial.bias[SIZE] = 0
    lstm.output.weight[:, 0] = 0
    lstm.output.weight[END].mul_(0.4)
    lstm.output.weight[END, 0] = 50
    lstm.output.bias[END] = -1.5
