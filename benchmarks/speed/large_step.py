"""The loop's step on the decoder of `large` at its full size, against a padded one with nn.LSTM."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from benchmarks.speed.timing import Options, Result, Work, compare_models
from benchmarks.speed.train_step import update
from benchmarks.speed.workload import caption_lengths
from raycap.config import Phase
from raycap.data.loader import Batch
from raycap.models.devices import autocast, to_device
from raycap.models.generation.config import PAD
from raycap.models.skeleton_key.config import FULL_SIZE
from raycap.models.skeleton_key.model import SkeletonKeyModel
from raycap.models.skeleton_key.vocabulary import END, START, Targets, Vocabulary, WordCollator
from raycap.recipes import load_config
from raycap.text.decompose import Decomposition, ParsedCaption
from raycap.training.step import StepResult, TrainModule, TrainStep

WORDS = 10_000
SHAPE = (1, 768)
SIZES = FULL_SIZE
PHASE = Phase(learning_rate=1e-3)


def measure(options: Options) -> Result:
    images = 1024 if options.device.type == "cuda" else 16 if options.quick else 128
    model = new_model(options.device)
    batch = new_batch(model, images)
    sides = our_step(model, batch), padded_step(PaddedDecoder(model), batch)
    return compare_models("images", images, *sides, options)


def new_model(device: torch.device, **settings: Any) -> SkeletonKeyModel:
    torch.manual_seed(0)
    config = load_config("large", {f"model.{k}": x for k, x in (SIZES | settings).items()}).model
    vocabulary = Vocabulary(f"w{number}" for number in range(WORDS))
    shape = (49, SHAPE[1]) if settings.get("attention") else SHAPE
    model = SkeletonKeyModel(config, shape, {"skeleton": vocabulary, "attributes": vocabulary})
    model.configure(PHASE, [])
    return model.to(device).train()


def new_batch(model: SkeletonKeyModel, images: int, seed: int = 0) -> Batch:
    """One generated caption an image. As in COCO's, a third of its words are attributes."""
    rng = np.random.default_rng(seed)

    def words(count: int) -> list[str]:
        return [f"w{number % WORDS}" for number in rng.zipf(1.3, count)]

    captions = [
        [ParsedCaption(Decomposition(words(length), list(map(words, rng.poisson(0.5, length)))))]
        for length in caption_lengths(images, rng) * 2 // 3
    ]
    features = rng.normal(size=(images, *model.shape)).astype(np.float16)
    return Batch.of(features, captions, WordCollator(model.decoder.vocabularies, 30))


def our_step(model: SkeletonKeyModel, batch: Batch) -> Work:
    train_step = TrainStep(TrainModule(model, None), PHASE, micro_batches=1)

    def step() -> float:
        row = train_step(batch, to_device(batch.features, model.device), 0, 1.0, None)
        total, tokens = StepResult.read([row])[0].sums.sum(1)
        return total / tokens

    return step


def padded_step(model: "PaddedDecoder", batch: Batch) -> Work:
    optimizer = torch.optim.Adam(model.parameters(), PHASE.learning_rate)
    device = model.decoder.device
    tensors = torch.tensor(batch.features), *_padded_targets(batch.targets)

    def step() -> float:
        with autocast(device):
            loss = model(*(x.to(device) for x in tensors))
        return update(loss, optimizer)

    return step


def _padded_targets(targets: Targets) -> tuple[Tensor, Tensor, Tensor]:
    """Skeletons, each caption's attributes end to end, and the word that each of those is for."""
    skeleton = torch.tensor(targets.skeleton)
    captions = torch.tensor(targets.attributes).split((skeleton > END).sum(1).tolist())
    attributes = pad_sequence([x[x != PAD] for x in captions], True, PAD)
    return skeleton, attributes, pad_sequence([(x != PAD).nonzero()[:, 0] for x in captions], True)


class PaddedDecoder(nn.Module):
    """The baseline: the same network as one would first write it, from the same weights."""

    def __init__(self, model: SkeletonKeyModel) -> None:
        super().__init__()
        self.decoder: Any = copy.deepcopy(model.decoder)
        self.first, self.second = map(_stock_lstm, self.decoder.children())

    def forward(self, features: Tensor, skeleton: Tensor, wanted: Tensor, word: Tensor) -> Tensor:
        one, two = self.decoder.skeleton, self.decoder.attributes
        image = one.embed_image(F.layer_norm(features.float(), features.shape[-1:]))
        inputs = torch.cat([image, one.embedding(_shifted(skeleton))], dim=1)
        hidden = self.first(one.dropout(inputs))[0][:, 1:]

        is_word = (skeleton > END)[..., None]
        embedded = one.embedding(skeleton.clamp(min=0))
        slots = (two.from_word(embedded) + two.from_hidden(hidden)).relu() * is_word
        following = F.pad(slots[:, 1:], (0, 0, 0, 1))
        left = (is_word.sum(1, keepdim=True) - is_word.cumsum(1)).clamp(min=1)
        rest = torch.cat([following, following.flip(1).cumsum(1).flip(1) / left], dim=2)
        slots = two.dropout(slots + two.from_rest(rest)).take_along_dim(word[..., None], 1)
        inputs = torch.cat([two.dropout(two.embedding(_shifted(wanted))), slots], dim=2)
        readout = two.deep_output(torch.cat([self.second(inputs)[0], slots], dim=2))

        total = _loss(one, hidden, skeleton) + _loss(two, readout, wanted)
        return total / ((skeleton != PAD).sum() + (wanted != PAD).sum())


def _stock_lstm(ours: Any) -> nn.LSTM:
    inputs, hidden, bias = (
        ours.input_weights(),
        ours.hidden_gates.weight,
        ours.word_gates.gates.bias,
    )
    lstm = nn.LSTM(inputs.shape[1], hidden.shape[1], batch_first=True, device=inputs.device)
    for weights, source in zip(lstm.parameters(), [inputs, hidden, bias, 0 * bias], strict=True):
        weights.detach().copy_(source.detach())
    lstm.get_parameter("bias_hh_l0").requires_grad_(False)
    return lstm


def _shifted(targets: Tensor) -> Tensor:
    return F.pad(targets[:, :-1], (1, 0), value=START).clamp(min=0)


def _loss(lstm: Any, readout: Tensor, targets: Tensor) -> Tensor:
    logits = lstm.output(lstm.dropout(readout)).flatten(0, 1)
    return F.cross_entropy(logits, targets.flatten(), ignore_index=PAD, reduction="sum")
