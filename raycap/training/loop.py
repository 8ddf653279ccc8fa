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
from torch import Tensor

from raycap.config import Phase
from raycap.data.cache.files import ShardReader
from raycap.data.cache.index import Block, Samples, first_images, with_readers
from raycap.data.loader.batches import Batch, read_batches
from raycap.data.loader.pixels import PixelLoader
from raycap.data.loader.sampler import EpochSampler, ReadTask
from raycap.errors import Diverged
from raycap.models.devices import autocast, to_device
from raycap.models.skeleton_key.refinement import RefinementCache
from raycap.training import distributed
from raycap.training.checkpoints import TrainerState
from raycap.training.ema import EMA, averaged
from raycap.training.plan import TrainingPlan
from raycap.training.prefetch import ThroughputMeter, prefetched
from raycap.training.schedule import LRSchedule
from raycap.training.self_critical import SelfCriticalSampler
from raycap.training.train_module import TrainModule
from raycap.training.validation import validate

_OPTIMIZERS: dict[str, Any] = {
    "adam": torch.optim.Adam,
    "adagrad": torch.optim.Adagrad,
    "sgd": torch.optim.SGD,
}

# Turns stretches into their batches, in order, with the given reader: here or in other processes.
Feed = Callable[[list[ReadTask], Callable[[ReadTask], Iterable[Batch]]], Iterator[Batch]]


def read_locally(
    tasks: list[ReadTask], read: Callable[[ReadTask], Iterable[Batch]]
) -> Iterator[Batch]:
    return (batch for task in tasks for batch in read(task))


class Callback(Protocol):
    """Every worker calls its own, at the same points."""

    def on_step_end(
        self, phase: Phase, position: TrainerState, values: dict[str, float]
    ) -> None: ...

    def on_epoch_end(
        self, phase: Phase, position: TrainerState, pace: dict[str, float]
    ) -> None: ...


def train(
    training: TrainingPlan, numbers: range, device: torch.device, feed: Feed, monitor: Callback
) -> None:
    """Run what is left of one of `training.rounds()`."""
    for number in numbers:
        position = training.of_phase(training.config.phases[number]).position()
        if not position.finished:
            position.key, position.metric = training.key(number), training.config.train.select_by
            _PhaseRun(training, number, device, position, monitor).run(feed)
        distributed.barrier()


class _PhaseRun:
    def __init__(
        self,
        training: TrainingPlan,
        number: int,
        device: torch.device,
        position: TrainerState,
        monitor: Callback,
    ) -> None:
        self.number, self.position, self.monitor = number, position, monitor
        self.phases_so_far = training.config.phases[: number + 1]
        self.phase = phase = self.phases_so_far[-1]
        self.config, self.data = training.settings_of(phase), training.data
        self.checkpoints = training.of_phase(phase)
        self.photos = PixelLoader(training.shards, self.config.encoder)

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
        self.trainee = TrainModule(self.decoder, self.parts, tuned)
        groups = self.trainee.learning()
        self.parameters = [tensor for group in groups for tensor in group]
        # Fused Adagrad has no CUDA kernel in the older torch releases that raycap supports.
        fused = phase.optimizer != "adagrad" or device.type == "cpu"
        self.optimizer = _OPTIMIZERS[phase.optimizer](
            [{"params": group} for group in groups], phase.learning_rate, fused=fused
        )
        self.batch_size = self.config.train.images_per_step(self.data.size("train"))
        self.schedule = LRSchedule(phase, math.ceil(self.data.size("train") / self.batch_size))
        horizon = phase.average * self.schedule.steps
        self.average = EMA(self.parameters, horizon) if horizon else None
        self.critic = None
        if phase.is_self_critical:
            self.critic = SelfCriticalSampler(
                self.decoder, self.data.blocks("train"), phase, self.config
            )
        if position.total_steps:
            self.checkpoints.restore(position, self.trainee, self.optimizer, self.average)
        self.model = distributed.wrap_ddp(self.trainee)
        self.refinements = RefinementCache(self.decoder)
        self.saved_at = time.monotonic()

    def run(self, feed: Feed) -> None:
        while not self.position.finished:
            self._close_epoch(self._train_epoch(feed))

    def _train_epoch(self, feed: Feed) -> dict[str, float]:
        position, pace = self.position, ThroughputMeter()
        for batch, inputs in pace.timing(prefetched(self._batches(feed), self.decoder.device)):
            values = self._step(batch, inputs)
            position.step += 1
            position.total_steps += 1
            if time.monotonic() - self.saved_at >= self.config.resources.checkpoint_seconds:
                self._save()
            self.monitor.on_step_end(self.phase, position, values)
        assert position.step == self.schedule.steps
        return pace.summary()

    def _batches(self, feed: Feed) -> Iterator[Batch]:
        """What is left of this epoch."""
        config, position, live = self.config, self.position, self.encoder is not None
        # A phase that began with the order of the one before would fit those batches twice over.
        epoch = position.epoch + sum(phase.epochs for phase in self.phases_so_far[:-1])
        order = EpochSampler.of(self.data.blocks("train"), self.batch_size, config.seed, epoch)
        image_bytes = 2 * math.prod(self.data.shape)
        tasks = order.tasks(
            distributed.rank(), distributed.workers(), position.step, live, image_bytes
        )
        photos = replace(self.photos, crop_seed=(config.seed, epoch)) if live else None
        layout = (self.decoder.vocabularies, self.data.shape, config.train.max_words)
        read = partial(read_batches, *layout, photos=photos, references=self.critic is not None)
        return feed(tasks, read) if tasks else iter(())

    def _step(self, batch: Batch, inputs: Tensor) -> dict[str, float]:
        position, device = self.position, self.decoder.device
        # Dropout and samples then depend on the position alone, so a resumed run repeats them.
        where = [self.config.seed, self.number, position.total_steps, distributed.rank()]
        torch.manual_seed(int(np.random.SeedSequence(where).generate_state(1)[0]))
        if self.encoder and not self.phase.tunes_encoder:
            batch = replace(batch, features=self.encoder.encode(inputs))
            inputs = to_device(batch.features, device)
        rewards = []
        if self.critic:
            features = self.trainee.encoder.encode(inputs) if self.trainee.encoder else inputs
            batch, earned = self.critic.sampled(batch, features)
            rewards.append((torch.tensor(earned.sum(), device=device).float(), earned.size))
        self.trainee.begin_step()
        with autocast(device):
            refine = partial(self.refinements.refine, batch)
            losses = self.model(batch, inputs, refine, self.schedule.teaching(position))
        columns = [losses[term] for term in self.terms] + rewards
        summed = batch.weight * torch.stack([total for total, _ in columns])
        counts = batch.weight * summed.new_tensor([count for _, count in columns])
        totals, terms = distributed.total(torch.stack([summed.detach(), counts])), len(self.terms)
        # DDP averages over workers; this makes it the mean over the global batch's real tokens.
        (
            (summed[:terms] * self.weights).sum() * distributed.workers() / totals[1, :terms].sum()
        ).backward()
        norm = self._update(totals)
        sums = np.array(totals.tolist())
        position.loss_sums = (sums + (position.loss_sums or 0)).tolist()
        return self._means(sums) | {"gradient_norm": norm}

    def _update(self, totals: Tensor) -> float:
        position, phase = self.position, self.phase
        norm = torch.nn.utils.clip_grad_norm_(self.parameters, self.phase.clip)
        if not (norm.isfinite() and totals.isfinite().all()):
            raise Diverged(
                f"Training stopped at step {position.step + 1} of epoch {position.epoch + 1} in "
                f"phase '{self.phase.name}': the loss or its gradient is not finite (NaN). "
                f"Lower train.phases.{self.config.train.phases.index(self.phase)}.learning_rate."
            )
        rates = (phase.learning_rate, phase.encoder_learning_rate)
        for group, rate in zip(self.optimizer.param_groups, rates, strict=False):
            group["lr"] = rate * self.schedule.rate(position, position.step)
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self.average:
            self.average.update(position.total_steps)
        return float(norm)

    def _close_epoch(self, pace: dict[str, float]) -> None:
        config, position = self.config, self.position
        blocks = first_images(self.validation, config.train.validation_images)
        mine = starmap(
            self._validation_rows, with_readers(blocks[distributed.rank() :: distributed.workers()])
        )
        described = any("attributes" in phase.trains for phase in self.phases_so_far)
        bare = config.model.decoder == "skeleton" and not described
        with averaged(self.average):
            scores = validate(self.decoder, mine, config, self.parts, self.refinements, bare)
        self.refinements.share()
        midway = self.schedule.rate(position, self.schedule.steps // 2)
        rate = {"learning_rate": self.phase.learning_rate * midway}
        position.history.append(self._means(np.array(position.loss_sums)) | rate | scores)
        position.epoch, position.step, position.loss_sums = position.epoch + 1, 0, []
        since_best = position.epoch - 1 - (position.best_epoch or 0)
        position.finished = position.epoch >= self.phase.epochs or since_best >= self.phase.patience
        self._save()
        self.monitor.on_epoch_end(self.phase, position, pace)

    def _validation_rows(self, block: Block, reader: ShardReader) -> Samples:
        if not self.trainee.encoder:
            return block.read(reader)
        rows = self.photos.read(block, range(block.count))
        pieces = rows.in_batches(self.batch_size)
        encoded = [self.trainee.encoder.encode(piece.features) for piece in pieces]
        return Samples(rows.parsed, np.concatenate(encoded))

    def _means(self, sums: np.ndarray) -> dict[str, float]:
        """Weighted by advantages, a loss hovers around 0 and says nothing. The reward does."""
        means = (sums[0] / sums[1]).tolist()
        if self.critic:
            return {"reward": means[-1]}
        return {f"{term}_loss": mean for term, mean in zip(self.terms, means, strict=True)}

    def _save(self) -> None:
        if distributed.rank() == 0:
            self.checkpoints.save(self.position, self.trainee, self.optimizer, self.average)
        self.saved_at = time.monotonic()
