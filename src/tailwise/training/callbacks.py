"""Observers of a training run. They must not change the weights."""

from collections.abc import Callable
from dataclasses import dataclass

from tailwise.training.state import HistoryRow


class Callback:
    """Called at the end of each `EpochSegment`, in every process."""

    def compute_metrics(self, epoch: int) -> dict[str, float]:
        """Return further columns for the history row of ``epoch``, which counts from 1."""
        return {}

    def on_segment_end(self, row: HistoryRow) -> None:
        """Receive a copy of the complete history row."""


@dataclass(frozen=True)
class HistoryLogger(Callback):
    """Passes each history row to ``log``."""

    log: Callable[[HistoryRow], None]

    def on_segment_end(self, row: HistoryRow) -> None:
        self.log(row)
