"""The flat decoder's forward pass, backward pass, clipping and Adam, against the textbook's."""

from typing import Any

import torch
from torch import Tensor

from benchmarks.speed.textbook import Textbook
from benchmarks.speed.timing import Options, Result, Work, compare_models
from benchmarks.speed.workload import new_batch, new_decoder
from raycap.models.devices import autocast
from raycap.models.skeleton_key.decoder import Decoder


def measure(options: Options) -> Result:
    decoder, lstm = new_decoder(options.device)
    batch = new_batch(10 if options.quick else 32)
    sides = our_step(decoder, batch), textbook_step(Textbook(lstm), batch)
    return compare_models("captions", len(batch.targets.image), *sides, options)


def our_step(decoder: Decoder, batch: Any) -> Work:
    optimizer = torch.optim.Adam(decoder.parameters(), fused=True)

    def step() -> float:
        with autocast(decoder.device):
            total, tokens = decoder(batch.features, batch.targets)["skeleton"]
        return update(total / tokens, optimizer)

    return step


def textbook_step(model: Textbook, batch: Any) -> Work:
    optimizer, device = torch.optim.Adam(model.parameters()), model.output.weight.device
    features, targets = map(
        torch.from_numpy, (batch.features[batch.targets.image], batch.targets.skeleton)
    )

    def step() -> float:
        with autocast(device):
            loss = model.loss(features.to(device), targets.to(device))
        return update(loss, optimizer)

    return step


def update(loss: Tensor, optimizer: torch.optim.Optimizer) -> float:
    loss.backward()
    torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()
