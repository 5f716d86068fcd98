"""Samplers: from ``labels`` ``(N,)`` to the indices ``(draws,)`` of one epoch."""

import torch
from torch import Generator, Tensor


class ShuffleSampler:
    """Every image once, in random order; further draws start a new permutation."""

    def __call__(self, labels: Tensor, draws: int, generator: Generator | None = None) -> Tensor:
        permutation_count = -(-draws // len(labels))
        orders = [
            torch.randperm(len(labels), generator=generator) for _ in range(permutation_count)
        ]
        return torch.cat(orders)[:draws]


class BalancedSampler:
    """Independent draws with every class equally likely, as in deferred re-sampling."""

    def __call__(self, labels: Tensor, draws: int, generator: Generator | None = None) -> Tensor:
        probabilities = 1 / labels.bincount()[labels].double()
        return torch.multinomial(probabilities, draws, replacement=True, generator=generator)


class PowerSampler:
    """Classes in proportion to ``n**power``: natural at 1 and balanced at 0.

    Each image is drawn as often as expected, rounded up or down at random, which wastes fewer
    steps on repeats than independent draws do.
    """

    def __init__(self, *, power: float = 0.5) -> None:
        self.power = power

    def __call__(self, labels: Tensor, draws: int, generator: Generator | None = None) -> Tensor:
        order = torch.randperm(len(labels), generator=generator)
        edges = (labels.bincount()[labels[order]].double() ** (self.power - 1)).cumsum(dim=0)
        offset = torch.rand((), dtype=torch.float64, generator=generator)
        points = (torch.randperm(draws, generator=generator) + offset) * (edges[-1] / draws)
        return order[torch.searchsorted(edges, points).clamp(max=len(labels) - 1)]
