"""What fitting returns."""

from dataclasses import dataclass

import numpy as np

from tailwise.data.dataset import ImageSet
from tailwise.evaluation.diagnostics import Diagnostics
from tailwise.evaluation.scoring import BatchOutput
from tailwise.training.state import HistoryRow
from tailwise.training.trainer import Trainer
from tailwise.workflows.fitting.diagnostics import compute_diagnostics


@dataclass(frozen=True)
class FitResult:
    """The records of a fit. The network itself, ``context.network``, is trained in place."""

    trainer: Trainer
    # Indices (N,) and logits (N, C) of images that the predicting model had not trained on.
    held_out: tuple[ImageSet, BatchOutput] | None
    # If the backbone trains: that model's outputs on those and on a sample of its training images.
    hold_out_features: BatchOutput | None = None

    @property
    def history(self) -> list[HistoryRow]:
        """One row for each epoch, and one more wherever a phase ends within an epoch."""
        return self.trainer.state.history

    def compute_diagnostics(self, test_feature_means: np.ndarray | None) -> Diagnostics:
        """The measures that need training images. ``test_feature_means`` is ``(C, D)``."""
        with self.trainer.device_context.activate():
            return compute_diagnostics(self.trainer, test_feature_means)
