"""The one training loop: a list of phases, each resumable at any step."""

import math
import time
from dataclasses import replace
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from raycap.config import Phase
from raycap.data.loader import Batch
from raycap.errors import Diverged
from raycap.models.devices import autocast, to_device
from raycap.training import distributed as dist
from raycap.training.checkpoints import TrainerState, TrainModule
from raycap.training.feed import Feed, epoch_batches, prefetched
from raycap.training.optimization import EMA, LRSchedule, averaged, new_optimizer
from raycap.training.plan import TrainingPlan
from raycap.training.self_critical import Reward, SelfCritical
from raycap.training.validation import validate, validation_share

Values = dict[str, float]


class Callback(Protocol):
    """Every worker calls its own, at the same points."""

    def on_step_end(self, phase: Phase, state: TrainerState, values: Values) -> None: ...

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
        self.state = state = plan.checkpoints(phase).load_state()
        state.key, state.metric = plan.key(number), plan.args.train.select_by
        self.args, self.data = plan.args.of_phase(phase), plan.data

        self.model = plan.model_before(number).to(device)
        self.encoder = plan.encoder_before(number).to(device) if phase.features == "live" else None
        self.module = TrainModule(self.model, self.encoder if phase.tunes_encoder else None)
        self.loss_weights = torch.tensor(list(self.model.loss_weights.values()), device=device)
        groups = self.module.parameter_groups()
        self.parameters = [tensor for group in groups for tensor in group]
        self.optimizer = new_optimizer(phase, groups, device)
        self.batch_size = self.args.train.images_per_step(self.data.size("train"))
        self.schedule = LRSchedule(phase, math.ceil(self.data.size("train") / self.batch_size))
        horizon = phase.average * self.schedule.steps
        self.ema = EMA(self.parameters, horizon) if horizon else None
        self.self_critical = None
        if phase.is_self_critical:
            reward = Reward(self.data.blocks("train"), phase.pairs_weight)
            self.self_critical = SelfCritical(self.model, reward, phase, self.args)
        if state.total_steps:
            plan.checkpoints(phase).restore(state, self.module, self.optimizer, self.ema)
        self.ddp = dist.wrap_ddp(self.module)
        self.saved_at = time.monotonic()

    def run(self, feed: Feed) -> None:
        while not self.state.finished:
            self._end_epoch(self._train_epoch(feed))

    def _train_epoch(self, feed: Feed) -> Values:
        """Returns the speed of its steps. `waiting` is the share of the worker that waited most."""
        state, images, waited = self.state, 0, 0.0
        started = requested = time.monotonic()
        self.model.on_epoch_begin(self.phase, state.epoch)
        batches = epoch_batches(
            self.plan, self.number, state, self.batch_size, self.model, self.encoder, feed
        )
        for batch, inputs in prefetched(batches, self.device):
            waited += time.monotonic() - requested
            images += len(inputs) if batch.weight else 0
            values = self._step(batch, inputs)
            state.step += 1
            state.total_steps += 1
            if time.monotonic() - self.saved_at >= self.plan.checkpoint_seconds:
                self._save()
            self.callback.on_step_end(self.phase, state, values)
            requested = time.monotonic()
        assert state.step == self.schedule.steps
        seconds = max(time.monotonic() - started, 1e-9)
        counts, waits = zip(*dist.all_gather([(images, waited)]), strict=True)
        return {"images_per_second": sum(counts) / seconds, "waiting": min(max(waits) / seconds, 1)}

    def _step(self, batch: Batch, inputs: Tensor) -> Values:
        state, device, terms = self.state, self.device, len(self.loss_weights)
        # Dropout and samples then depend on the step alone, so a resumed run repeats them.
        entropy = [self.args.seed, self.number, state.total_steps, dist.get_rank()]
        torch.manual_seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))
        if self.encoder and not self.phase.tunes_encoder:
            batch = replace(batch, features=self.encoder.encode(inputs))
            inputs = to_device(batch.features, device)
        rewards = []
        if self.self_critical:
            features = self.module.encoder.encode(inputs) if self.module.encoder else inputs
            batch, earned = self.self_critical.sample_batch(batch, features)
            rewards.append((torch.tensor(earned.sum(), device=device).float(), earned.size))
        self.model.train()
        with autocast(device):
            losses = self.ddp(batch, inputs)
        columns = [losses[name] for name in self.model.loss_weights] + rewards
        summed = batch.weight * torch.stack([total for total, _ in columns])
        counts = batch.weight * summed.new_tensor([count for _, count in columns])
        totals = dist.all_reduce(torch.stack([summed.detach(), counts]))
        # DDP averages over workers; this makes it the mean over the global batch's real tokens.
        loss = (summed[:terms] * self.loss_weights).sum() * dist.get_world_size()
        (loss / totals[1, :terms].sum()).backward()
        norm = self._update(totals)
        sums = np.array(totals.tolist())
        state.loss_sums = (sums + (state.loss_sums or 0)).tolist()
        return self._means(sums) | {"gradient_norm": norm}

    def _update(self, totals: Tensor) -> float:
        state, phase = self.state, self.phase
        norm = torch.nn.utils.clip_grad_norm_(self.parameters, phase.clip)
        if not (norm.isfinite() and totals.isfinite().all()):
            raise Diverged(
                f"Training stopped at step {state.step + 1} of epoch {state.epoch + 1} in "
                f"phase '{phase.name}': the loss or its gradient is not finite (NaN). "
                f"Lower train.phases.{self.args.train.phases.index(phase)}.learning_rate."
            )
        rates = (phase.learning_rate, phase.encoder_learning_rate)
        for group, rate in zip(self.optimizer.param_groups, rates, strict=False):
            group["lr"] = rate * self.schedule.factor(state, state.step)
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self.ema:
            self.ema.update(state.total_steps)
        return float(norm)

    def _end_epoch(self, speed: Values) -> None:
        state, phase, args = self.state, self.phase, self.args
        with averaged(self.ema):
            share = validation_share(self.plan, args, self.module.encoder, self.batch_size)
            scores = validate(self.model, share, args.decode, args.train.max_words)
        self.model.on_epoch_end(dist.all_gather)
        midway = self.schedule.factor(state, self.schedule.steps // 2)
        rate = {"learning_rate": phase.learning_rate * midway}
        state.history.append(self._means(np.array(state.loss_sums)) | rate | scores)
        state.epoch, state.step, state.loss_sums = state.epoch + 1, 0, []
        since_best = state.epoch - 1 - (state.best_epoch or 0)
        state.finished = state.epoch >= phase.epochs or since_best >= phase.patience
        self._save()
        self.callback.on_epoch_end(phase, state, speed)

    def _means(self, sums: np.ndarray) -> Values:
        """Weighted by advantages, a loss hovers around 0 and says nothing. The reward does."""
        means = (sums[0] / sums[1]).tolist()
        if self.self_critical:
            return {"reward": means[-1]}
        return {f"{name}_loss": x for name, x in zip(self.model.loss_weights, means, strict=True)}

    def _save(self) -> None:
        if dist.get_rank() == 0:
            checkpoints = self.plan.checkpoints(self.phase)
            checkpoints.save(self.state, self.module, self.optimizer, self.ema)
        self.saved_at = time.monotonic()
