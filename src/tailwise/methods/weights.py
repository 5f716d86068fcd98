"""Class weights ``(C,)``, scaled to sum to the number of classes, and the mean that uses them."""

from torch import Tensor

from tailwise.methods.counts import Counts, clamp_counts


def power_weights(counts: Counts, *, nu: float = 1.0) -> Tensor:
    """Proportional to ``prior**-nu``: plain re-weighting at 1, and ADRW (Wang et al. 2023)."""
    return _normalise_weights(clamp_counts(counts) ** -nu)


def effective_number_weights(counts: Counts, *, beta: float = 0.9999) -> Tensor:
    """Proportional to ``(1 - beta) / (1 - beta**n)`` (Cui et al. 2019)."""
    if not 0 <= beta < 1:
        raise ValueError(f"beta must be in [0, 1), got {beta}")
    return _normalise_weights((1 - beta) / (1 - beta ** clamp_counts(counts)))


def weighted_mean(
    losses: Tensor, labels: Tensor, weights: Tensor, total: Tensor | float | None = None
) -> Tensor:
    """The batch loss. It divides by the batch's weights, so their scale cannot act as a rate.

    Args:
        losses: ``(N,)``.
        labels: ``(N,)``.
        weights: ``(C,)`` class weights.
        total: The divisor, if the batch is part of a larger one: the weight of the whole.
    """
    sample_weights = weights[labels]
    return (sample_weights * losses).sum() / (sample_weights.sum() if total is None else total)


def _normalise_weights(weights: Tensor) -> Tensor:
    return (weights / weights.mean()).float()
