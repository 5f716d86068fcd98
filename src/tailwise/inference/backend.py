"""What the predictor needs from whatever runs the network."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from tailwise.data.decoded_images import DecodedImages


class Backend(Protocol):
    @property
    def is_full_precision(self) -> bool:
        """Whether outputs are computed in float32 even without ``full_precision``."""

    def compute_outputs(
        self,
        images: DecodedImages[Any],
        indices: np.ndarray,
        *,
        full_precision: bool = False,
        advance: Callable[[float], None] = ...,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Uncalibrated logits ``(N, C)`` and features ``(N, D)``, both float32.

        Args:
            images: Decoded at the network's input size. They may have no labels.
            indices: ``(N,)`` into ``images``.
            full_precision: Compute in float32, whatever precision was requested.
            advance: Called with the number of images that have just been finished.
        """
