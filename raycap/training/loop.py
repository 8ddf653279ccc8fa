"""The one training loop: a list of phases, each resumable at any step."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import starmap
from typing import Any, Protocol

import numpy as np
import torch

from raycap.config import Phase
from raycap.data.batches import Batch, read_batches
from raycap.data.index import Block, Rows, first_images, with_readers
from raycap.data.order import Order, Stretch
from raycap.data.photos import Photos
from raycap.data.prepared import ShardReader
from raycap.errors import RaycapError
from raycap.models.devices import autocast
from raycap.training import ranks
from raycap.training.checkpoints import Position
from raycap.training.plan import Training
from raycap.training.refinement import RefinementCache
from raycap.training.trainee import Trainee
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


def train(
    training: Training, numbers: range, device: torch.device, feed: Feed, monitor: Monitor
) -> None:
    """Run what is left of one of `training.rounds()`."""
    for number in numbers:
        position = training.of_phase(training.config.phases[number]).position()
        if not position.finished:
            position.key, position.metric = training.key(number), training.config.train.select_by
            _PhaseRun(training, number, device, position, monitor).run(feed)
        ranks.wait_for_all()


class _PhaseRun:
    def __init__(
        self,
        training: Training,
        number: int,
        device: torch.device,
        position: Position,
        monitor: Monitor,
    ) -> None:
        self.number, self.position, self.monitor = number, position, monitor
        self.phases_so_far = training.config.phases[: number + 1]
        self.phase = phase = self.phases_so_far[-1]
        self.config, self.data = training.settings_of(phase), training.data
        self.checkpoints = training.of_phase(phase)
        self.photos = Photos(training.shards, self.config.encoder)

        self.decoder = training.decoder_before(number).to(device)
        live = phase.features == "live"
        self.encoder = training.encoder_before(number).to(device) if live else None
        parts = self.decoder.vocabularies
        self.parts = [part for part in parts if phase.is_scaffold or part in phase.trains]
        self.terms = self.decoder.terms(self.parts)
        weights = [phase.topic_weight if t == "topics" else phase.word_weight for t in self.terms]
        self.weights = torch.tensor(weights, device=device)  # λ_T and λ_W
        tuned = self.encoder if phase.tunes_encoder else None
        # Photos are found by way of the blocks that the index lists.
        gathered = None if tuned else training.validation
        self.validation = gathered or self.data.blocks("val")
        self.trainee = Trainee(self.decoder, self.parts, tuned)
        groups = self.trainee.learning()
        self.parameters = [tensor for group in groups for tensor in group]
        # Fused Adagrad has no CUDA kernel in the older torch releases that raycap supports.
        fused = phase.optimizer != "adagrad" or device.type == "cpu"
        self.optimizer = _OPTIMIZERS[phase.optimizer](
            [{"params": group} for group in groups], phase.learning_rate, fused=fused
        )
        if position.total_steps:
            self.checkpoints.restore(position, self.trainee, self.optimizer)
        self.model = ranks.replicated(self.trainee)
        self.refinements = RefinementCache(self.decoder)
        self.saved_at = time.monotonic()

    def run(self, feed: Feed) -> None:
        while not self.position.finished:
            self._train_epoch(feed)
            self._close_epoch()

    def _train_epoch(self, feed: Feed) -> None:
        position, rates = (
            self.position,
            (self.phase.learning_rate, self.phase.encoder_learning_rate),
        )
        for group, rate in zip(self.optimizer.param_groups, rates, strict=False):
            group["lr"] = rate * self._schedule()
        self.trainee.begin_epoch()
        for batch in self._batches(feed):
            values = self._step(batch)
            position.step += 1
            position.total_steps += 1
            if time.monotonic() - self.saved_at >= self.config.resources.checkpoint_seconds:
                self._save()
            self.monitor.stepped(self.phase, position, values)

    def _batches(self, feed: Feed) -> Iterator[Batch]:
        """What is left of this epoch."""
        config, position, live = self.config, self.position, self.encoder is not None
        size = config.train.images_per_step(self.data.size("train"))
        # A phase that began with the order of the one before would fit those batches twice over.
        epoch = position.epoch + sum(phase.epochs for phase in self.phases_so_far[:-1])
        order = Order.of(self.data.blocks("train"), size, config.seed, epoch)
        image_bytes = 2 * math.prod(self.data.shape)
        stretches = order.stretches(ranks.rank(), ranks.workers(), position.step, live, image_bytes)
        photos = replace(self.photos, crop_seed=(config.seed, epoch)) if live else None
        layout = (self.decoder.vocabularies, self.data.shape, config.train.max_words)
        read = partial(read_batches, *layout, photos=photos)
        for batch in feed(stretches, read) if stretches else ():
            if self.encoder and not self.phase.tunes_encoder:
                batch = replace(batch, features=self.encoder.encode(batch.features))
            yield batch
        assert position.step == order.steps

    def _step(self, batch: Batch) -> dict[str, float]:
        position, device = self.position, self.decoder.device
        # Dropout then depends on the position alone, so a resumed run repeats it exactly.
        where = [self.config.seed, self.number, position.total_steps, ranks.rank()]
        torch.manual_seed(int(np.random.SeedSequence(where).generate_state(1)[0]))
        with autocast(device):
            losses = self.model(batch, partial(self.refinements.refine, batch))
        summed = batch.weight * torch.stack([losses[term][0] for term in self.terms])
        tokens = batch.weight * summed.new_tensor([losses[term][1] for term in self.terms])
        totals = ranks.total(torch.stack([summed.detach(), tokens]))
        # DDP averages over workers; this makes it the mean over the global batch's real tokens.
        ((summed * self.weights).sum() * ranks.workers() / totals[1].sum()).backward()
        norm = torch.nn.utils.clip_grad_norm_(self.parameters, self.phase.clip)
        if not (norm.isfinite() and totals.isfinite().all()):
            raise RaycapError(
                f"Training stopped at step {position.step + 1} of epoch {position.epoch + 1} in "
                f"phase '{self.phase.name}': the loss or its gradient is not finite (NaN). "
                f"Lower train.phases.{self.config.train.phases.index(self.phase)}.learning_rate."
            )
        self.optimizer.step()
        self.optimizer.zero_grad()
        sums = np.array(totals.tolist())
        position.loss_sums = (sums + (position.loss_sums or 0)).tolist()
        return self._mean_losses(sums) | {"gradient_norm": float(norm)}

    def _close_epoch(self) -> None:
        config, position = self.config, self.position
        blocks = first_images(self.validation, config.train.validation_images)
        mine = starmap(self._validation_rows, with_readers(blocks[ranks.rank() :: ranks.workers()]))
        described = any("attributes" in phase.trains for phase in self.phases_so_far)
        bare = config.model.decoder == "skeleton" and not described
        scores = validate(self.decoder, mine, config, self.parts, self.refinements, bare)
        self.refinements.share()
        rate = {"learning_rate": self.phase.learning_rate * self._schedule()}
        position.history.append(self._mean_losses(np.array(position.loss_sums)) | rate | scores)
        position.epoch, position.step, position.loss_sums = position.epoch + 1, 0, []
        since_best = position.epoch - 1 - (position.best_epoch or 0)
        position.finished = position.epoch >= self.phase.epochs or since_best >= self.phase.patience
        self._save()
        self.monitor.validated(self.phase, position)

    def _validation_rows(self, block: Block, reader: ShardReader) -> Rows:
        if not self.trainee.encoder:
            return block.read(reader)
        rows = self.photos.read(block, range(block.count))
        pieces = rows.in_batches(self.config.train.images_per_step(self.data.size("train")))
        encoded = [self.trainee.encoder.encode(piece.features) for piece in pieces]
        return Rows(rows.parsed, np.concatenate(encoded))

    def _schedule(self) -> float:
        phase, position = self.phase, self.position
        decays = position.stalls(phase.decay_patience) if phase.decay_patience else position.epoch
        halved = phase.halve_on_plateau and position.has_plateaued
        return phase.decay**decays / (2 if halved else 1)

    def _mean_losses(self, sums: np.ndarray) -> dict[str, float]:
        means = zip(self.terms, (sums[0] / sums[1]).tolist(), strict=True)
        return {f"{term}_loss": mean for term, mean in means}

    def _save(self) -> None:
        if ranks.rank() == 0:
            self.checkpoints.save(self.position, self.trainee, self.optimizer)
        self.saved_at = time.monotonic()
