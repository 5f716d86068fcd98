"""Maps a recipe's epochs and phases to steps."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from tailwise.config import Recipe


@dataclass(frozen=True)
class EpochSegment:
    """The steps that one epoch and one phase share. Steps and epochs count from 0."""

    epoch: int
    phase: int
    steps: range


class StepSchedule:
    """The steps of ``recipe`` on ``sample_count`` samples, in ``process_count`` processes.

    Attributes:
        batches: The slices of an epoch's sample order, one for each step.
        phase_steps: Each phase's steps, counted from the start of the run.
        main_step_count: The number of steps in the phases whose ``until`` is at most 1.
    """

    def __init__(self, recipe: Recipe, sample_count: int, process_count: int = 1) -> None:
        self.recipe = recipe
        sample_count = min(sample_count, recipe.epoch_size or sample_count)
        # On very few images, batches shrink until there are as many steps as phases.
        min_steps = math.ceil(sum(phase.until <= 1 for phase in recipe.phases) / recipe.epochs)
        size = min(recipe.batch_size, max(2 * process_count, sample_count // min_steps))
        starts = list(range(0, sample_count, size))
        # Batch norm needs two images in each process, so a shorter last batch is merged.
        if len(starts) > 1 and sample_count - starts[-1] < 2 * process_count:
            starts.pop()
        self.batches = [slice(start, end) for start, end in pairwise([*starts, sample_count])]
        total = recipe.epochs * len(self.batches)
        edges = [0]
        for phase in recipe.phases:
            edges.append(max(edges[-1] + 1, math.ceil(phase.until * total - 1e-9)))
        # In a very short run, earlier phases shrink so that each has a step.
        main = [phase.until for phase in recipe.phases].index(1) + 1
        edges[main] = self.main_step_count = max(total, main)
        for index in reversed(range(main)):
            edges[index] = min(edges[index], edges[index + 1] - 1)
        self.phase_steps = [range(start, end) for start, end in pairwise(edges)]

    @cached_property
    def segments(self) -> list[EpochSegment]:
        per_epoch = len(self.batches)
        return [
            EpochSegment(
                epoch,
                phase,
                range(
                    max(steps.start, epoch * per_epoch), min(steps.stop, (epoch + 1) * per_epoch)
                ),
            )
            for phase, steps in enumerate(self.phase_steps)
            for epoch in range(steps.start // per_epoch, (steps.stop - 1) // per_epoch + 1)
        ]

    def get_position(self, phase: int, step: int) -> tuple[float, float]:
        """Return the arguments of the phase's schedule: epochs done, and epochs in total."""
        has_schedule = self.recipe.phases[phase].schedule is not None
        span = self.phase_steps[phase] if has_schedule else range(self.main_step_count)
        return (step - span.start) / len(self.batches), len(span) / len(self.batches)
