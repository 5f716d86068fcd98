"""What end-to-end training and the linear probe share."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from tailwise.common.progress import Progress
from tailwise.config import Recipe
from tailwise.config.workload import Workload
from tailwise.data.dataset import ImageSet
from tailwise.data.decoded_images import DecodedImages
from tailwise.data.resize import ResizeConfig
from tailwise.data.splits import sample_by_class
from tailwise.models.network import Network
from tailwise.training.device import DeviceContext
from tailwise.training.estimate import (
    estimate_closing_seconds,
    format_duration,
    measure_pass_seconds,
)
from tailwise.training.inference import MAX_LOGITS
from tailwise.training.inputs import Inputs
from tailwise.training.pacing import Pacer
from tailwise.training.scheduler import is_scheduled
from tailwise.training.state import HistoryRow
from tailwise.training.trainer import Trainer
from tailwise.workflows.run_directory import RunDirectory

if TYPE_CHECKING:
    from tailwise.workflows.distillation.transfer_set import Distillation


@dataclass(frozen=True, kw_only=True)
class TrainingContext:
    """The inputs of `fit_model`.

    Attributes:
        network: The network to train in place.
        recipe: How to train it.
        splits: ``train``, and optionally ``val`` and ``test``. Only the size of ``test`` is read.
        seed: The run's seed.
        device_context: The device, the precision and the processes.
        run_directory: Where checkpoints are written.
        progress: Receives notes and tasks.
        log: Receives each history row.
        sharing: The directory of shared snapshots, and a digest of the data and the seed.
        oracle: The images that replace the training images in the shift study.
        has_parent: Whether ``network`` has the weights of a trained model.
        repeat_counts: See `Trainer`.
        deadline: See `TrainConfig.deadline`.
        distillation: Adds a teacher's logits and further images to the inputs.
    """

    network: Network
    recipe: Recipe
    splits: dict[str, DecodedImages]
    seed: int
    device_context: DeviceContext
    run_directory: RunDirectory
    progress: Progress
    log: Callable[[HistoryRow], None]
    sharing: tuple[Path, str] | None
    oracle: DecodedImages | None
    has_parent: bool = False
    repeat_counts: Tensor | None = None
    deadline: float | None = None
    distillation: Distillation | None = None

    @property
    def images(self) -> ImageSet:
        return self.splits["train"].images

    @property
    def resize_config(self) -> ResizeConfig:
        return self.recipe.network.resize_config

    @property
    def _workload(self) -> Workload:
        return Workload.from_splits(self.splits, len(self.images.classes))

    @cached_property
    def _pass_seconds(self) -> float:
        return measure_pass_seconds(self.network, self.device_context, self.resize_config.size)

    @property
    def max_prediction_count(self) -> int:
        """More held-out predictions than this would cost memory and not improve calibration."""
        return min(20_000, MAX_LOGITS // len(self.images.classes))

    def create_trainer(
        self,
        network: Network,
        inputs: Inputs,
        recipe: Recipe,
        checkpoint_name: str = "training",
        **options: Any,
    ) -> Trainer:
        """Return a `Trainer` with further ``options``, resumed from its checkpoint if any."""
        trainer = Trainer(
            network=network, inputs=inputs, recipe=recipe, class_count=len(self.images.classes),
            seed=self.seed, checkpoint=self.run_directory.checkpoint(checkpoint_name), **options,
        )  # fmt: skip
        trainer.resume()
        if trainer.state.history:
            self.progress.note(f"Resuming after epoch {trainer.state.history[-1]['epoch']}.")
        return trainer

    def create_pacer(self) -> Pacer | None:
        """Ends training in time for what follows it. Processes would not skip the same steps."""
        if self.deadline is None or self.device_context.distributed.size > 1:
            return None
        seconds = estimate_closing_seconds(self._workload, self.recipe.network, self._pass_seconds)
        return Pacer(self.deadline - seconds)

    def report_estimate(self, pass_count: float, other_seconds: float = 0.0) -> None:
        """Note the time of ``pass_count`` single-image forward passes and of the evaluation."""
        if is_scheduled():  # the time depends on the other runs
            return
        pass_count += self._workload.evaluated_count * self.recipe.network.view_count
        duration = format_duration(pass_count * self._pass_seconds + other_seconds)
        self.progress.note(f"This will take about {duration} on {self.device_context}.")


def enable_hold_out(recipe: Recipe) -> Recipe:
    """Return ``recipe`` with the held-out images excluded from every phase."""
    return replace(recipe, phases=tuple(replace(phase, hold_out=True) for phase in recipe.phases))


def limit_indices(indices: np.ndarray, images: ImageSet, max_count: int) -> Tensor:
    """Return at most ``max_count`` of ``indices``, subsampling the largest classes first."""
    if len(indices) > max_count:
        labels = images.labels[indices]
        sizes = np.bincount(labels)
        per_class = bisect_left(
            range(sizes.max()), max_count, key=lambda limit: int(sizes.clip(0, limit).sum())
        )
        selected = np.random.default_rng(0).permutation(sample_by_class(labels, per_class))
        indices = indices[np.sort(selected[:max_count])]
    return torch.from_numpy(indices)
