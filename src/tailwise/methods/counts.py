"""Class counts, as every method takes them."""

from collections.abc import Sequence

import torch
from torch import Tensor

type Counts = Tensor | Sequence[int]


def clamp_counts(counts: Counts) -> Tensor:
    """Return float64 ``(C,)`` of at least 1: log(0) and 1/0 would make a loss non-finite."""
    return torch.as_tensor(counts).cpu().double().clamp(min=1)


def compute_log_prior(counts: Counts) -> Tensor:
    """The logarithm of the class prior, as float32 ``(C,)``."""
    sizes = clamp_counts(counts)
    return (sizes / sizes.sum()).log().float()
