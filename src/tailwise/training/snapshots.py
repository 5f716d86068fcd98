"""Snapshots at the steps where recipes may diverge, so that a common prefix is trained once."""

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from tailwise.common.cache import compute_digest
from tailwise.config.serialization import to_table
from tailwise.training.checkpoint import Checkpoint
from tailwise.training.step_schedule import StepSchedule

# Where the protocols' recipes commonly diverge, as fractions of the run.
_COMMON_FORKS = (0.5, 0.8, 8 / 9, 0.9, 1.0)


class SharedSnapshots:
    """One run's view of a directory of snapshots, each named by a digest of its whole history.

    Two recipes with a common prefix compute the same names for it.

    Args:
        directory: Shared by the runs.
        root_digest: Of the data, the seed and everything else that no recipe specifies.
        schedule: The run's segments.
        compute_factor: From a phase index and a step to the learning-rate multiplier.
    """

    def __init__(
        self,
        directory: Path,
        root_digest: str,
        schedule: StepSchedule,
        compute_factor: Callable[[int, int], float],
    ) -> None:
        recipe = schedule.recipe
        settings = (
            recipe.network, recipe.optimizer, recipe.batch_size, recipe.micro_batches,
            recipe.max_gradient_norm, recipe.epoch_size,
        )  # fmt: skip
        digest = compute_digest(root_digest, json.dumps(to_table(settings), sort_keys=True))
        fork_steps = {steps.stop for steps in schedule.phase_steps} | {
            int(fraction * recipe.epochs + 1e-9) * len(schedule.batches)
            for fraction in _COMMON_FORKS
        }
        self._directory = directory
        self._digests: list[str] = []  # of the state after each segment
        self._forks: list[int] = []  # the indices of the segments after which this run saves
        for index, segment in enumerate(schedule.segments):
            phase = to_table(replace(recipe.phases[segment.phase], until=1.0, schedule=None))
            factors = [compute_factor(segment.phase, step) for step in segment.steps]
            # The run's length is in the key because some components scale with it.
            key = [phase, segment.phase, segment.steps.start, factors, recipe.epochs]
            digest = compute_digest(digest, json.dumps(key, sort_keys=True))
            self._digests.append(digest)
            if segment.steps.stop in fork_steps:
                self._forks.append(index)

    def find_latest(self) -> Checkpoint | None:
        """Return the latest existing snapshot that this run can continue from."""
        checkpoints = map(self._get_checkpoint, reversed(range(len(self._digests))))
        return next((checkpoint for checkpoint in checkpoints if checkpoint.path.exists()), None)

    def get_fork(self, segment_index: int) -> Checkpoint | None:
        """Return where to save the state after this segment, if another recipe may fork there."""
        return self._get_checkpoint(segment_index) if segment_index in self._forks else None

    def has_common_fork(self, other: SharedSnapshots, segment_index: int) -> bool:
        """Whether this run saves, at or after ``segment_index``, a state that ``other`` reaches."""
        # Each digest covers all earlier segments, so the next fork decides.
        index = next((index for index in self._forks if index >= segment_index), None)
        return (
            index is not None
            and index < len(other._digests)
            and other._digests[index] == self._digests[index]
        )

    def _get_checkpoint(self, segment_index: int) -> Checkpoint:
        return Checkpoint(self._directory / f"{self._digests[segment_index]}.safetensors")
