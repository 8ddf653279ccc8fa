"""One update: from a batch to the optimiser's step, without waiting for the device.

Gradients of the summed losses are added up over micro-batches and workers, and only then divided
by the global batch's tokens. So the update is the same however the batch is cut, and each worker
can cut its share as its own memory needs.

A GPU says when its memory is short, and the step is repeated in twice as many micro-batches. A
CPU would be killed instead, so its activations are measured before the first step.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from raycap.config import Phase
from raycap.data.loader import Batch
from raycap.models.base import CaptionModel
from raycap.models.devices import autocast, has_bf16, to_device
from raycap.models.outputs import Losses
from raycap.models.vision.encoder import ImageEncoder
from raycap.models.weights import with_prefix
from raycap.training import distributed as dist
from raycap.training.optimization import new_optimizer

# The same on every machine, as dropout depends on the cut. A CPU is no faster with more at once.
_CPU_ACTIVATION_BYTES = 1 << 30
_IMAGES_ENCODED_AT_ONCE = 64


class TrainModule(nn.Module):
    """A configured model, and the encoder if that learns too.

    The encoder stays in evaluation mode. Batch statistics would differ from worker to worker, and
    from the features that are cached afterwards.
    """

    def __init__(self, model: CaptionModel, encoder: ImageEncoder | None) -> None:
        super().__init__()
        self.model, self.encoder = model, encoder
        if encoder:
            encoder.unfreeze()

    def parameter_groups(self) -> list[list[nn.Parameter]]:
        """The model's, and then the encoder's: each has its own learning rate."""
        return [[x for x in child.parameters() if x.requires_grad] for child in self.children()]

    def forward(self, batch: Batch, inputs: Tensor) -> Losses:
        """`inputs` are features, or pixels for an encoder that learns."""
        return self.model(batch, self.encoder(inputs) if self.encoder else inputs)

    def checkpoint_weights(self) -> dict[str, Tensor]:
        encoder = self.encoder.state_dict(prefix="encoder.") if self.encoder else {}
        return {f"decoder.{k}": x for k, x in self.model.trained_state_dict().items()} | encoder

    def load_checkpoint_weights(self, weights: Mapping[str, Tensor]) -> None:
        self.model.load_trained_state_dict(with_prefix("decoder.", weights))
        if self.encoder:
            self.encoder.load_state_dict(with_prefix("encoder.", weights))


@dataclass(frozen=True)
class StepResult:
    """Of the global batch. A step leaves it on the device as one row of numbers."""

    gradient_norm: float
    sums: np.ndarray  # [2, terms] Each loss and its tokens. The last term is rewards and samples.
    micro_batches: list[int]  # Of each worker.

    @classmethod
    def read(cls, rows: list[Tensor]) -> list[Self]:
        """This waits for the device."""
        workers = dist.get_world_size()
        return [
            cls(norm, np.reshape(rest[:-workers], (2, -1)), list(map(int, rest[-workers:])))
            for norm, *rest in torch.stack(rows).tolist()
        ]

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.gradient_norm) and bool(np.isfinite(self.sums).all())


class TrainStep:
    def __init__(self, module: TrainModule, phase: Phase, micro_batches: int | None = None) -> None:
        """`micro_batches` is how many this worker has needed so far, if that is known."""
        self.module, self.phase, self.micro_batches = module, phase, micro_batches
        self.device = device = module.model.device
        groups = module.parameter_groups()
        self.parameters: list[Tensor] = [tensor for group in groups for tensor in group]
        self.optimizer = new_optimizer(phase, groups, device)
        self.loss_weights = torch.tensor(list(module.model.loss_weights.values()), device=device)
        self.exchange = None
        if dist.get_world_size() > 1:
            self.exchange = dist.GradientExchange(self.parameters, has_bf16(device))

    def __call__(
        self, batch: Batch, inputs: Tensor, seed: int, rate: float, rewards: np.ndarray | None
    ) -> Tensor:
        """`rate` multiplies the learning rates. Returns a row for `StepResult.read`."""
        losses, tokens = self._backward_within_memory(batch, inputs, seed)
        rewards = np.zeros(0) if rewards is None else rewards
        micro_batches = [0] * dist.get_world_size()
        micro_batches[dist.get_rank()] = self.micro_batches or 1
        known = np.array([rewards.sum(), *tokens, rewards.size, *micro_batches], np.float32)
        totals = dist.all_reduce(torch.cat([losses, to_device(known, self.device)]))
        all_tokens = totals[len(losses) + 1 :][: len(tokens)].sum()
        return torch.cat([self._update(all_tokens, rate)[None], totals])

    def _backward_within_memory(
        self, batch: Batch, inputs: Tensor, seed: int
    ) -> tuple[Tensor, np.ndarray]:
        if not self.micro_batches:
            self.micro_batches = self._micro_batches_on_cpu(batch, inputs) if inputs.is_cpu else 1
        while True:
            seed_dropout(seed, self.device)
            self.optimizer.zero_grad()
            try:
                return self._backward(batch.split(self.micro_batches), inputs)
            except torch.OutOfMemoryError:
                if self.micro_batches >= len(inputs):
                    raise
            # Not in the handler, where the traceback still holds the activations.
            self.micro_batches *= 2

    def _backward(self, pieces: list[Batch], inputs: Tensor) -> tuple[Tensor, np.ndarray]:
        """Adds up the pieces' gradients. Returns each summed loss [terms] and its tokens."""
        sums, counts = [], []
        sizes = [len(piece.features) for piece in pieces]
        for piece, some in zip(pieces, inputs.split(sizes), strict=True):
            with autocast(self.device):
                losses = self.module(piece, some)
            totals, tokens = zip(*map(losses.get, self.module.model.loss_weights), strict=True)
            summed = piece.weight * torch.stack(totals).float()
            summed.backward(self.loss_weights)
            sums.append(summed.detach())
            counts.append(piece.weight * np.array(tokens))
        for tensor in self.parameters:
            if tensor.grad is None:  # Another worker's batch may have used it.
                tensor.grad = torch.zeros_like(tensor)
        return torch.stack(sums).sum(0), np.sum(counts, axis=0)

    def _update(self, tokens: Tensor, rate: float) -> Tensor:
        """Returns the norm of the mean gradient, before clipping."""
        phase = self.phase
        gradients = [tensor.grad for tensor in self.parameters if tensor.grad is not None]
        if self.exchange:
            self.exchange.sum_(gradients)
        norm = nn.utils.get_total_norm(gradients) / tokens
        # As clip_grad_norm_, in the same pass as the division.
        torch._foreach_mul_(gradients, (phase.clip / (norm + 1e-6)).clamp(max=1) / tokens)
        initial_rates = (phase.learning_rate, phase.encoder_learning_rate)
        for group, initial in zip(self.optimizer.param_groups, initial_rates, strict=False):
            group["lr"] = initial * rate
        self.optimizer.step()
        self.optimizer.zero_grad()
        return norm

    def _micro_batches_on_cpu(self, batch: Batch, inputs: Tensor) -> int:
        """Starts with one image, and doubles them for as long as their activations fit."""
        parts = len(inputs)
        while parts > 1:
            piece = batch.split(parts)[-1]
            needed = self._activation_bytes(piece, inputs[-len(piece.features) :])
            if needed * parts <= _CPU_ACTIVATION_BYTES:
                return 1
            if needed * 2 > _CPU_ACTIVATION_BYTES:
                break
            parts = math.ceil(parts / 2)
        return parts

    def _activation_bytes(self, batch: Batch, inputs: Tensor) -> int:
        """What a forward pass keeps for the backward pass, besides its inputs and the weights."""
        kept: dict[int, torch.UntypedStorage] = {}

        def keep(tensor: Tensor) -> None:
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
            self.module(batch, inputs)
        for tensor in (inputs, *self.module.parameters()):
            kept.pop(tensor.untyped_storage().data_ptr(), None)
        return sum(storage.nbytes() for storage in kept.values())


def seed_dropout(seed: int, device: torch.device) -> None:
    """As torch.manual_seed, which also records a traceback for each kind of device not in use."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


@torch.no_grad()
def encode_on_device(encoder: ImageEncoder, pixels: Tensor) -> Tensor:
    """As `encoder.encode`, but the features stay on the device."""
    limit = torch.finfo(torch.float16).max
    with autocast(pixels.device, on_cpu=encoder.config.bf16):
        features = torch.cat(list(map(encoder, pixels.split(_IMAGES_ENCODED_AT_ONCE))))
    return features.float().clamp(-limit, limit).half()
