"""The one training loop: a list of phases, each resumable at any step.

The host runs ahead of the device. It reads the steps' losses only for a log line or a checkpoint,
and that is where it finds a NaN: a few steps late, but before anything is stored.
"""

import math
import time
from collections.abc import Iterator
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from raycap.config import Phase
from raycap.data.loader import Batch
from raycap.errors import Diverged
from raycap.training import distributed as dist
from raycap.training.checkpoints import TrainerState
from raycap.training.feed import Feed, phase_batches, prefetched
from raycap.training.optimization import EMA, LRSchedule, averaged
from raycap.training.plan import TrainingPlan
from raycap.training.self_critical import Reward, SelfCritical
from raycap.training.step import StepResult, TrainModule, TrainStep, encode_on_device, seed_dropout
from raycap.training.validation import validate, validation_share

Values = dict[str, float]


class Callback(Protocol):
    """Every worker calls its own, at the same points."""

    def on_step_end(self, phase: Phase, state: TrainerState, values: Values) -> None:
        """`values` is empty if the device may still be at work, which is between log lines."""

    def on_epoch_end(self, phase: Phase, state: TrainerState, speed: Values) -> None: ...


def train(
    plan: TrainingPlan, numbers: range, device: torch.device, feed: Feed, callback: Callback
) -> None:
    """Run what is left of one of `plan.rounds()`."""
    for number in numbers:
        if not plan.checkpoints(plan.args.phases[number]).load_state().finished:
            PhaseTrainer(plan, number, device, callback).run(feed)
        dist.barrier()


class PhaseTrainer:
    def __init__(
        self, plan: TrainingPlan, number: int, device: torch.device, callback: Callback
    ) -> None:
        self.plan, self.number, self.device, self.callback = plan, number, device, callback
        self.phase = phase = plan.args.phases[number]
        self.checkpoints = plan.checkpoints(phase)
        self.state = state = self.checkpoints.load_state()
        state.key, state.metric = plan.key(number), plan.args.train.select_by
        self.args, self.data = plan.args.of_phase(phase), plan.data

        self.model = plan.model_before(number).to(device)
        self.encoder = plan.encoder_before(number).to(device) if phase.features == "live" else None
        self.module = TrainModule(self.model, self.encoder if phase.tunes_encoder else None)
        is_cut_as_before = len(state.micro_batches) == dist.get_world_size()
        micro_batches = state.micro_batches[dist.get_rank()] if is_cut_as_before else None
        self.step = TrainStep(self.module, phase, micro_batches)
        self.unread: list[Tensor] = []  # The last steps' results, on the device.
        self.batch_size = self.args.train.images_per_step(self.data.size("train"))
        self.schedule = LRSchedule(phase, math.ceil(self.data.size("train") / self.batch_size))
        horizon = phase.average * self.schedule.steps
        self.ema = EMA(self.step.parameters, horizon) if horizon else None
        self.self_critical = None
        if phase.is_self_critical:
            reward = Reward(self.data.blocks("train"), phase.pairs_weight)
            self.self_critical = SelfCritical(self.model, reward, phase, self.args)
        if state.total_steps:
            self.checkpoints.restore(state, self.module, self.step.optimizer, self.ema)
        self.saved_at = time.monotonic()

    def run(self, feed: Feed) -> None:
        epochs = phase_batches(
            self.plan, self.number, self.state, self.batch_size, self.model, self.encoder, feed
        )
        try:
            while not self.state.finished:
                self._end_epoch(self._train_epoch(next(epochs)))
        finally:
            epochs.close()
            self.checkpoints.wait()

    def _train_epoch(self, batches: Iterator[Batch]) -> Values:
        """Returns the speed of its steps. `waiting` is the share of the worker that waited most."""
        state, images, waited = self.state, 0, 0.0
        started = requested = time.monotonic()
        self.model.train().on_epoch_begin(self.phase, state.epoch)
        for batch, inputs in prefetched(batches, self.device):
            waited += time.monotonic() - requested
            images += len(inputs) if batch.weight else 0
            self._step(batch, inputs)
            self.checkpoints.raise_if_failed()
            saves = time.monotonic() - self.saved_at >= self.plan.checkpoint_seconds
            # The next samples would meet a NaN first, and they wait for the device anyway.
            reads = saves or state.is_at_log_line or self.self_critical
            values = self._read_results() if reads else {}
            if saves:
                self._check_weights()
                self._save()
            self.callback.on_step_end(self.phase, state, values)
            requested = time.monotonic()
        assert state.step == self.schedule.steps
        if self.unread:
            self._read_results()
        seconds = max(time.monotonic() - started, 1e-9)
        counts, waits = zip(*dist.all_gather([(images, waited)]), strict=True)
        return {"images_per_second": sum(counts) / seconds, "waiting": min(max(waits) / seconds, 1)}

    def _step(self, batch: Batch, inputs: Tensor) -> None:
        state, rewards = self.state, None
        # Dropout and samples then depend on the step alone, so a resumed run repeats them.
        entropy = [self.args.seed, self.number, state.total_steps, dist.get_rank()]
        seed, of_samples = np.random.SeedSequence(entropy).generate_state(2).tolist()
        if self.encoder and not self.phase.tunes_encoder:
            inputs = encode_on_device(self.encoder, inputs)
        if self.self_critical:
            tuned = self.module.encoder
            features = encode_on_device(tuned, inputs) if tuned else inputs
            seed_dropout(of_samples, self.device)
            batch, rewards = self.self_critical.sample_batch(batch, features)
            self.model.train()
        rate = self.schedule.factor(state, state.step)
        self.unread.append(self.step(batch, inputs, seed, rate, rewards))
        if self.ema:
            self.ema.update(state.total_steps)
        state.step += 1
        state.total_steps += 1

    def _read_results(self) -> Values:
        """Waits for the device, and brings the state up to date. Returns the last step's values."""
        state, results = self.state, StepResult.read(self.unread)
        self.unread = []
        for step, result in enumerate(results, state.step + 1 - len(results)):
            if not result.is_finite:
                raise self._diverged(step, "the loss or its gradient is")
            sums = result.sums if self.self_critical else result.sums[:, :-1]
            state.loss_sums = (sums + (state.loss_sums or 0)).tolist()
        state.micro_batches = result.micro_batches
        return self._means(sums) | {"gradient_norm": result.gradient_norm}

    def _check_weights(self) -> None:
        """A finite gradient can still overflow them, which only the next step's loss shows."""
        if not torch.nn.utils.get_total_norm(self.step.parameters, math.inf).isfinite():
            raise self._diverged(self.state.step, "the weights are")

    def _diverged(self, step: int, what: str) -> Diverged:
        return Diverged(
            f"Training stopped at step {step} of epoch {self.state.epoch + 1} in "
            f"phase '{self.phase.name}': {what} not finite (NaN). "
            f"Lower train.phases.{self.args.train.phases.index(self.phase)}.learning_rate."
        )

    def _end_epoch(self, speed: Values) -> None:
        state, phase, args = self.state, self.phase, self.args
        self._check_weights()
        parts = dist.get_world_size() * (self.step.micro_batches or 1)
        at_once = math.ceil(self.batch_size / parts)  # As many images as are known to fit.
        with averaged(self.ema):
            share = validation_share(self.plan, args, self.module.encoder, at_once)
            scores = validate(self.model, share, args, at_once)
        self.model.on_epoch_end(dist.all_gather)
        midway = self.schedule.factor(state, self.schedule.steps // 2)
        rate = {"learning_rate": phase.learning_rate * midway}
        state.history.append(self._means(np.array(state.loss_sums)) | rate | scores)
        state.epoch, state.step, state.loss_sums = state.epoch + 1, 0, []
        since_best = state.epoch - 1 - (state.best_epoch or 0)
        state.finished = state.epoch >= phase.epochs or since_best >= phase.patience
        self._save()
        self.checkpoints.wait()  # The callback may report it to Ray.
        self.callback.on_epoch_end(phase, state, speed)

    def _means(self, sums: np.ndarray) -> Values:
        """Weighted by advantages, a loss hovers around 0 and says nothing. The reward does."""
        means = (sums[0] / sums[1]).tolist()
        if self.self_critical:
            return {"reward": means[-1]}
        return {f"{name}_loss": x for name, x in zip(self.model.loss_weights, means, strict=True)}

    def _save(self) -> None:
        if dist.get_rank() == 0:
            self.checkpoints.save(self.state, self.module, self.step.optimizer, self.ema)
        self.saved_at = time.monotonic()
