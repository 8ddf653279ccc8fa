"""The one training loop: a list of phases, each resumable at any step."""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch

from raycap.config import Config, Phase
from raycap.data.batches import Batch, read_batches
from raycap.data.index import DatasetIndex, first_images
from raycap.data.order import Order, Stretch
from raycap.errors import RaycapError
from raycap.models.decoders import Decoder, build_decoder
from raycap.models.devices import autocast
from raycap.storage import Location
from raycap.training import ranks
from raycap.training.checkpoints import Checkpoints, Position
from raycap.training.refinement import RefinementCache
from raycap.training.validation import validate

_OPTIMIZERS: dict[str, Any] = {
    "adam": torch.optim.Adam,
    "adagrad": torch.optim.Adagrad,
    "sgd": torch.optim.SGD,
}

# Turns stretches into their batches, in order, with the given reader: here or in other processes.
Feed = Callable[[list[Stretch], Callable[[Stretch], Iterable[Batch]]], Iterator[Batch]]


class Monitor(Protocol):
    """Every worker calls its own, at the same points."""

    def stepped(self, phase: Phase, position: Position, values: dict[str, float]) -> None: ...

    def validated(self, phase: Phase, position: Position) -> None: ...


@dataclass(frozen=True)
class Training:
    config: Config
    data: DatasetIndex
    checkpoints: Location

    def of_phase(self, phase: Phase) -> Checkpoints:
        return Checkpoints(self.checkpoints / phase.name)

    def finished(self) -> bool:
        return self.of_phase(self.config.train.phases[-1]).position().finished

    def new_decoder(self) -> Decoder:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(self.config.seed)
            vocabularies = self.data.vocabularies(self.config)
            return build_decoder(vocabularies, self.data.shape, self.config.model)

    def best_decoder(self) -> Decoder:
        """The result: the best epoch of the last phase."""
        decoder, phases = self.new_decoder(), self.config.train.phases
        self.of_phase(phases[-1]).load_best(decoder)
        decoder.post_word = _post_word(phases)
        return decoder.eval()


def train(training: Training, device: torch.device, feed: Feed, monitor: Monitor) -> None:
    """Run what is left of each phase. A phase starts from the best epoch of the one before."""
    decoder = training.new_decoder().to(device)
    for number, phase in enumerate(training.config.train.phases):
        checkpoints = training.of_phase(phase)
        position = checkpoints.position()
        if not position.finished:
            _PhaseRun(training, number, decoder, position, monitor).run(feed)
        ranks.wait_for_all()
        checkpoints.load_best(decoder)


class _PhaseRun:
    def __init__(
        self,
        training: Training,
        number: int,
        decoder: Decoder,
        position: Position,
        monitor: Monitor,
    ) -> None:
        self.config, self.data = training.config, training.data
        self.number, self.decoder, self.position, self.monitor = number, decoder, position, monitor
        self.phases_so_far = self.config.train.phases[: number + 1]
        self.phase = self.phases_so_far[-1]
        self.parts = [part for part in decoder.vocabularies if part in self.phase.trains]
        self.checkpoints = training.of_phase(self.phase)

        decoder.post_word = _post_word(self.phases_so_far)
        for part, module in decoder.named_children():
            module.requires_grad_(part in self.parts)
        self.parameters = [weights for weights in decoder.parameters() if weights.requires_grad]
        self.optimizer = _OPTIMIZERS[self.phase.optimizer](
            self.parameters, self.phase.learning_rate, fused=_can_fuse(self.phase, decoder)
        )
        if position.total_steps:
            self.checkpoints.restore(position, decoder, self.optimizer)
        self.model = ranks.replicated(decoder)
        self.refinements = RefinementCache(decoder.skeleton)
        self.saved_at = time.monotonic()

    def run(self, feed: Feed) -> None:
        while not self.position.finished:
            self._train_epoch(feed)
            self._close_epoch()

    def _train_epoch(self, feed: Feed) -> None:
        config, position = self.config, self.position
        self.optimizer.param_groups[0]["lr"] = self._learning_rate()
        for part, module in self.decoder.named_children():
            module.train(part in self.parts)
        size = config.train.images_per_step(self.data.size("train"))
        # A phase that began with the order of the one before would fit those batches twice over.
        epoch = position.epoch + sum(phase.epochs for phase in self.phases_so_far[:-1])
        order = Order.of(self.data.blocks("train"), size, config.seed, epoch)
        stretches = order.stretches(ranks.rank(), ranks.workers(), position.step)
        vocabularies = self.decoder.vocabularies
        read = partial(read_batches, vocabularies, self.data.shape, config.train.max_words)
        for batch in feed(stretches, read) if stretches else ():
            values = self._step(batch)
            position.step += 1
            position.total_steps += 1
            if time.monotonic() - self.saved_at >= config.resources.checkpoint_seconds:
                self._save()
            self.monitor.stepped(self.phase, position, values)
        assert position.step == order.steps

    def _step(self, batch: Batch) -> dict[str, float]:
        position, device = self.position, self.decoder.device
        # Dropout then depends on the position alone, so a resumed run repeats it exactly.
        where = [self.config.seed, self.number, position.total_steps, ranks.rank()]
        torch.manual_seed(int(np.random.SeedSequence(where).generate_state(1)[0]))
        with autocast(device):
            losses = self.model(batch, self.parts, partial(self.refinements.refine, batch))
        summed = batch.weight * torch.stack([losses[part][0] for part in self.parts])
        tokens = batch.weight * summed.new_tensor([losses[part][1] for part in self.parts])
        totals = ranks.total(torch.stack([summed.detach(), tokens]))
        # DDP averages over workers; this makes it the mean over the global batch's real tokens.
        (summed.sum() * ranks.workers() / totals[1].sum()).backward()
        norm = torch.nn.utils.clip_grad_norm_(self.parameters, self.phase.clip)
        if not (norm.isfinite() and totals.isfinite().all()):
            raise RaycapError(
                f"Training stopped at step {position.step + 1} of epoch {position.epoch + 1} in "
                f"phase '{self.phase.name}': the loss or its gradient is not finite (NaN). "
                f"Lower train.phases.{self.number}.learning_rate."
            )
        self.optimizer.step()
        self.optimizer.zero_grad()
        sums = np.array(totals.tolist())
        position.loss_sums = (sums + (position.loss_sums or 0)).tolist()
        return self._mean_losses(sums) | {"gradient_norm": float(norm)}

    def _close_epoch(self) -> None:
        config, position = self.config, self.position
        self.refinements.share()
        blocks = first_images(self.data.blocks("val"), config.train.validation_images)
        described = any("attributes" in phase.trains for phase in self.phases_so_far)
        scores = validate(self.decoder, blocks, config.decode, skeletons_only=not described)
        losses = self._mean_losses(np.array(position.loss_sums))
        position.history.append(losses | {"learning_rate": self._learning_rate()} | scores)
        position.epoch, position.step, position.loss_sums = position.epoch + 1, 0, []
        since_best = position.epoch - 1 - (position.best_epoch or 0)
        position.finished = position.epoch >= self.phase.epochs or since_best >= self.phase.patience
        self._save()
        self.monitor.validated(self.phase, position)

    def _learning_rate(self) -> float:
        return self.phase.learning_rate * self.phase.decay**self.position.epoch

    def _mean_losses(self, sums: np.ndarray) -> dict[str, float]:
        means = zip(self.parts, (sums[0] / sums[1]).tolist(), strict=True)
        return {f"{part}_loss": mean for part, mean in means}

    def _save(self) -> None:
        if ranks.rank() == 0:
            self.checkpoints.save(self.position, self.decoder, self.optimizer)
        self.saved_at = time.monotonic()


def _post_word(phases: list[Phase]) -> bool:
    """The Attr-LSTM must be fed the kind of attention that it last trained on."""
    return next((phase.post_word for phase in phases[::-1] if "attributes" in phase.trains), False)


def _can_fuse(phase: Phase, decoder: Decoder) -> bool:
    # Fused Adagrad has no CUDA kernel in the older torch releases that raycap supports.
    return phase.optimizer != "adagrad" or decoder.device.type == "cpu"
