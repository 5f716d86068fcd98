"""The training loop. It runs phases through the `Component` interface, and knows no method."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor, nn

from tailwise.common.errors import ConfigError, TrainingError
from tailwise.common.progress import SILENT, Progress
from tailwise.config import Recipe
from tailwise.data.splits import sample_classes_in_turn
from tailwise.methods.component import Component, HookContext
from tailwise.models.network import Network
from tailwise.training.callbacks import Callback
from tailwise.training.checkpoint import Checkpoint, Snapshot
from tailwise.training.executor import StepExecutor
from tailwise.training.inference import compute_features
from tailwise.training.inputs import Inputs
from tailwise.training.pacing import Pacer
from tailwise.training.phase import PhaseComponents, build_phase
from tailwise.training.registry import build_component
from tailwise.training.seeds import RunGenerator, derive_seed, seeded
from tailwise.training.snapshots import SharedSnapshots
from tailwise.training.state import TrainingState, create_training_state
from tailwise.training.step import Step
from tailwise.training.step_schedule import EpochSegment, StepSchedule
from tailwise.training.synchronization import reset_replicas, synchronize_buffers


@dataclass(kw_only=True)
class _SegmentCursor:
    """The state of the segment in progress."""

    segment: EpochSegment
    generator: RunGenerator
    # Each step's index, this process's inputs and teacher logits, and the global batch's labels.
    batches: Iterator[tuple[int, Tensor, Tensor, Tensor]]
    loss_sum: Tensor
    skipped_count: int = 0
    seconds: float = 0.0


@dataclass(kw_only=True, eq=False)
class Trainer:
    """Trains ``network`` in place: call `fit`, or else `train_step` repeatedly and then `finish`.

    Each `EpochSegment` has its own seed, so resuming or interleaving runs changes no result.
    Steps run on the CUDA stream that was current when the trainer was created.

    Attributes:
        network: The network, with its initial weights.
        inputs: The training samples, and the device.
        recipe: The phases, the optimiser and the schedule.
        class_count: The number of classes, including any without samples.
        seed: Determines sampling, augmentation and the components' initial weights.
        held_out_indices: The rows of ``inputs`` that phases with ``hold_out`` exclude.
        repeat_counts: ``(N,)``: how many samples each row of ``inputs`` counts as. By default one.
        scored_indices: The rows that are predicted when those phases end, into
            ``state.held_out_logits``.
        callbacks: Called after each segment.
        train_teacher: See `HookContext`.
        checkpoint: Where the state is saved after a segment, and where `resume` finds it.
        checkpoint_interval: The minimum number of seconds between two writes of it.
        sharing: The directory and the root digest of `SharedSnapshots`.
        pacer: Makes `fit` skip steps when it falls behind a deadline.
    """

    network: Network
    inputs: Inputs
    recipe: Recipe
    class_count: int
    seed: int = 0
    held_out_indices: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.long))
    repeat_counts: Tensor | None = None
    scored_indices: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.long))
    callbacks: Sequence[Callback] = ()
    train_teacher: Callable[[], nn.Module] | None = None
    checkpoint: Checkpoint | None = None
    checkpoint_interval: float = 0.0
    sharing: tuple[Path, str] | None = None
    pacer: Pacer | None = None

    def __post_init__(self) -> None:
        recipe, context = self.recipe, self.inputs.device_context
        self.device_context, self.distributed = context, context.distributed
        if min(len(self.inputs), recipe.batch_size) < 2 * self.distributed.size:
            raise ConfigError("Each process needs two images per batch. Use fewer processes.")
        self.schedule = StepSchedule(recipe, len(self.inputs), self.distributed.size)
        all_indices = torch.arange(len(self.inputs))
        if self.repeat_counts is not None:
            all_indices = all_indices.repeat_interleave(self.repeat_counts)
        kept = all_indices[~torch.isin(all_indices, self.held_out_indices)]
        self._phase_indices = [kept if phase.hold_out else all_indices for phase in recipe.phases]
        self.phases: list[PhaseComponents] = []
        for phase, indices in zip(recipe.phases, self._phase_indices, strict=True):
            counts = self.inputs.labels[indices].bincount(minlength=self.class_count)
            with seeded(context.device, self.seed):
                self.phases.append(
                    build_phase(recipe, phase, counts, self.network.feature_count, context.device)
                )
        self._finish: list[Component] = (
            [build_component("finish", recipe.finish)] if recipe.finish else []
        )
        context.prepare_module(self.network)
        self.state: TrainingState = create_training_state(
            self.network, recipe, [components.modules for components in self.phases], context
        )
        self._steps = [
            Step(
                network=self.network, recipe=recipe, components=components, state=self.state,
                device_context=context,
            )
            for components in self.phases
        ]  # fmt: skip
        self.shared = self.sharing and SharedSnapshots(
            *self.sharing, self.schedule, self._compute_factor
        )
        self._stream = context.get_current_stream()
        self._executor: StepExecutor | None = None
        self._cursor: _SegmentCursor | None = None
        self._last_checkpoint_time = time.monotonic()
        self.step_index = 0  # of the next step
        self.step_count = self.schedule.phase_steps[-1].stop

    @property
    def has_next_step(self) -> bool:
        return self.step_index < self.step_count

    def resume(self) -> None:
        """Restore the latest saved state, this run's or another recipe's, before any step."""

        def load_latest() -> Snapshot | None:
            candidates = (self.checkpoint, self.shared.find_latest() if self.shared else None)
            snapshots = [snapshot for one in candidates if one and (snapshot := one.load())]
            return max(snapshots, key=lambda snapshot: len(snapshot[1]["history"]), default=None)

        if snapshot := self.distributed.run_on_main_process(load_latest):
            with self.device_context.use_stream(self._stream):
                self.state.restore_snapshot(snapshot)
                for components in self.phases:
                    reset_replicas(self.distributed, components.get_accumulators())
            self.step_index = self.schedule.segments[len(self.state.history) - 1].steps.stop

    def estimate_remaining_work(self) -> float:
        """Return the cost of the remaining steps, in plain steps."""
        return sum(
            max(0, steps.stop - max(steps.start, self.step_index)) * components.relative_cost
            for steps, components in zip(self.schedule.phase_steps, self.phases, strict=True)
        )

    def fit(self, progress: Progress = SILENT) -> None:
        """Take the remaining steps, and `finish`."""
        task = progress.task("Training", self.estimate_remaining_work())
        with self.device_context.activate(), task as advance:
            while self.has_next_step:
                cost = self.phases[self._get_segment().phase].relative_cost
                if self.pacer and self.pacer.should_skip(cost, self.estimate_remaining_work()):
                    self.train_step(skip=True)
                else:
                    self.train_step()
                advance(cost)
        self.finish()

    def train_step(self, *, skip: bool = False) -> Tensor:
        """Take one optimiser step, with the hooks, callbacks and checkpoints that are due.

        With ``skip``, the batch is dropped, unless it is the last one of its segment.

        Returns:
            This process's term of the batch's loss, on the device. The next step may overwrite it.

        Raises:
            TrainingError: If a segment's mean loss is not finite, or if no step remains.
        """
        if not self.has_next_step:
            raise TrainingError(f"The run has taken all of its {self.step_index} steps.")
        start_time, context = time.perf_counter(), self.device_context
        with context.activate(), context.use_stream(self._stream):
            cursor = self._cursor = self._cursor or self._start_segment(self._get_segment())
            with cursor.generator.activate():
                if skip and self.step_index + 1 < cursor.segment.steps.stop:
                    next(cursor.batches)
                    cursor.skipped_count += 1
                    loss = torch.zeros_like(cursor.loss_sum)
                else:
                    loss = self._take_step(cursor)
            self.step_index += 1
            if self.step_index == cursor.segment.steps.stop:
                self._end_segment(cursor, start_time)
        cursor.seconds += time.perf_counter() - start_time
        return loss

    def finish(self) -> None:
        """Call the final hooks once, after the last step, and leave the network in eval mode."""
        segment = self.schedule.segments[-1]
        with self.device_context.activate(), self.device_context.use_stream(self._stream):
            self._call_hooks(segment, [c.on_before_evaluation for c in self._get_hooked(segment)])
            self._call_hooks(segment, [c.on_train_end for c in self._get_hooked(segment)])
            if self._is_scoring_due(segment):
                self._score_held_out()
        self.network.eval().requires_grad_(True).zero_grad()

    def release_graphs(self) -> None:
        """Free the CUDA graphs now: garbage collection could do so during another capture."""
        self._executor = None

    def _get_segment(self) -> EpochSegment:
        return self.schedule.segments[len(self.state.history)]

    def _compute_factor(self, phase_index: int, step: int) -> float:
        return self.phases[phase_index].schedule(*self.schedule.get_position(phase_index, step))

    def _start_segment(self, segment: EpochSegment) -> _SegmentCursor:
        phase, components = self.recipe.phases[segment.phase], self.phases[segment.phase]
        context, rank, size = self.device_context, self.distributed.rank, self.distributed.size
        self._call_hooks(segment, [component.on_epoch_start for component in components.declared])
        self.network.set_training_scope(phase.train, update_statistics=phase.statistics)
        generator = RunGenerator(context.device, self.seed, segment.steps.start, rank)
        with generator.activate():
            # All processes sample the same batches, and each loads its shard of every one.
            batches = self._sample_batches(segment)
            shards = [batch[rank::size] for batch in batches]
            inputs = self.inputs.iter_training_batches(shards)
        teacher_logits = self.inputs.iter_teacher_logits(shards, hold_out=phase.hold_out)
        labels = context.to_device_together([self.inputs.labels[batch] for batch in batches])
        return _SegmentCursor(
            segment=segment,
            generator=generator,
            batches=zip(segment.steps, inputs, teacher_logits, labels, strict=True),
            loss_sum=torch.zeros((), device=context.device),
        )

    def _sample_batches(self, segment: EpochSegment) -> list[Tensor]:
        indices, sampler = self._phase_indices[segment.phase], self.phases[segment.phase].sampler
        generator = torch.Generator().manual_seed(derive_seed(self.seed, segment.epoch))
        order = indices[sampler(self.inputs.labels[indices], len(self.inputs), generator)]
        slices = self.schedule.batches
        return [order[slices[step % len(slices)]] for step in segment.steps]

    def _take_step(self, cursor: _SegmentCursor) -> Tensor:
        phase_index = cursor.segment.phase
        self._executor = self._executor or StepExecutor(self._steps[phase_index])
        step, raw, teacher_logits, batch_labels = next(cursor.batches)
        divisor: Tensor | float = len(batch_labels)
        if self.recipe.phases[phase_index].divide_by == "weights":
            divisor = self.phases[phase_index].weights[batch_labels].sum()
        labels = batch_labels[self.distributed.rank :: self.distributed.size].contiguous()
        factor = self._compute_factor(phase_index, step)
        fraction = len(labels) / len(batch_labels)
        loss = self._executor(raw, labels, divisor, fraction, factor, teacher_logits)
        cursor.loss_sum += loss
        return loss

    def _end_segment(self, cursor: _SegmentCursor, step_start_time: float) -> None:
        segment, base_rate = cursor.segment, self.state.base_learning_rates[0]
        accumulators = self.phases[segment.phase].get_accumulators()
        synchronize_buffers(self.distributed, self.network, cursor.loss_sum, accumulators)
        loss = cursor.loss_sum.item() / (len(segment.steps) - cursor.skipped_count)
        self._cursor = None
        if segment.steps.stop == self.schedule.phase_steps[segment.phase].stop:
            self.release_graphs()
        if not math.isfinite(loss):
            raise TrainingError(
                f"The loss became NaN or infinite in epoch {segment.epoch + 1}. Lower the learning "
                f"rate with --set lr=... (it is {base_rate:g}), or try --precision fp32."
            )
        row = {
            "epoch": segment.epoch + 1,
            "phase": segment.phase + 1,
            "lr": base_rate * self._compute_factor(segment.phase, segment.steps[-1]),
            "loss": loss,
            "seconds": cursor.seconds + time.perf_counter() - step_start_time,
        }
        if self.has_next_step and self._is_scoring_due(segment):
            self._call_hooks(segment, [c.on_before_evaluation for c in self._get_hooked(segment)])
            self._score_held_out()
        for callback in self.callbacks:
            row |= callback.compute_metrics(segment.epoch + 1)
        self.state.history.append(row)
        for callback in self.callbacks:
            callback.on_segment_end(dict(row))
        self.distributed.run_on_main_process(self._save_checkpoints)

    def _is_scoring_due(self, segment: EpochSegment) -> bool:
        """Whether the last hold-out phase ends with ``segment``."""
        phases = zip(self.recipe.phases, self.schedule.phase_steps, strict=True)
        stops = [steps.stop for phase, steps in phases if phase.hold_out]
        return len(self.scored_indices) > 0 and stops[-1:] == [segment.steps.stop]

    @torch.no_grad()
    def _score_held_out(self) -> None:
        inputs = self.inputs.with_resize_config(self.recipe.network.resize_config)
        features = compute_features(self.network, inputs, self.scored_indices)
        self.state.held_out_features = features.cpu()
        self.state.held_out_logits = self.network.classify(features).cpu()

    def _get_hooked(self, segment: EpochSegment) -> list[Component]:
        return [*self.phases[segment.phase].declared, *self._finish]

    def _call_hooks(
        self, segment: EpochSegment, hooks: Sequence[Callable[[HookContext], None]]
    ) -> None:
        indices, components = self._phase_indices[segment.phase], self.phases[segment.phase]

        def load_batch(rows: Tensor, augment: bool) -> tuple[Tensor, Tensor]:
            source = self.inputs
            if not augment:
                source = source.with_resize_config(self.recipe.network.resize_config)
            raw = next(source.iter_batches([indices[rows]]))
            labels = self.device_context.to_device(source.labels[indices[rows]])
            return self._steps[segment.phase].preprocess(raw, labels, augment=augment), labels

        context = HookContext(
            network=self.network.eval(),
            loss=components.loss,
            labels=self.inputs.labels[indices],
            class_count=self.class_count,
            sampler=components.sampler,
            load_batch=load_batch,
            select_rows=lambda labels, count: torch.from_numpy(
                sample_classes_in_turn(labels.numpy(), count)
            ),
            is_phase_start=segment.steps.start == self.schedule.phase_steps[segment.phase].start,
            epochs_done=segment.steps.start / len(self.schedule.batches),
            epoch_count=self.recipe.epochs,
            train_teacher=self.train_teacher or _refuse_teacher,
            autocast=self.device_context.autocast,
        )
        for hook in hooks:
            with seeded(self.device_context.device, self.seed):
                hook(context)

    def _save_checkpoints(self) -> None:
        due = [self.shared.get_fork(len(self.state.history) - 1) if self.shared else None]
        if time.monotonic() - self._last_checkpoint_time >= self.checkpoint_interval:
            self._last_checkpoint_time = time.monotonic()
            due.insert(0, self.checkpoint)
        for checkpoint in filter(None, due):
            checkpoint.save(*self.state.create_snapshot())


def _refuse_teacher() -> nn.Module:
    raise ConfigError("This method needs a teacher, and so a phase that trains on images.")
