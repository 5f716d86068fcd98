"""Step rules: how a batch becomes the gradient that the optimiser gets."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from tailwise.methods.component import Component


class PlainStep(Component):
    """One forward and one backward pass."""

    capturable = True

    def __call__(self, network: nn.Module, backward: Callable[[], Tensor]) -> Tensor:
        network.zero_grad()
        return backward()


class SAM(Component):
    """Sharpness-aware minimisation (Foret et al. 2021).

    Calling it leaves in ``.grad`` the gradient after an ascent step of length ``radius``; the
    caller steps the optimiser. ``backward`` computes the loss, backpropagates and returns it.

    Both passes use batch statistics, but only the first updates the running ones, where
    DDC's code updates them twice. If either pass is not finite, neither is the result, so a
    ``GradScaler`` skips the step; the weights are restored exactly in any case.
    """

    capturable = True
    relative_cost = 2.0

    def __init__(self, *, radius: float = 0.05) -> None:
        if radius < 0:
            raise ValueError(f"radius must not be negative, got {radius}")
        self.radius = radius

    def __call__(self, network: nn.Module, backward: Callable[[], Tensor]) -> Tensor:
        network.zero_grad()
        loss = backward()
        weights: list[Tensor] = [p for p in network.parameters() if p.grad is not None]
        state = [*weights, *network.buffers()]
        with torch.no_grad():
            saved = [torch.empty_like(tensor) for tensor in state]
            torch._foreach_copy_(saved, state)
            ascent = _get_gradients(weights)
            norm = nn.utils.get_total_norm(ascent)
            torch._foreach_mul_(ascent, self.radius / (norm + 1e-12))
            torch._foreach_add_(weights, ascent)
        network.zero_grad()
        try:
            backward()
        finally:
            with torch.no_grad():
                torch._foreach_copy_(state, saved)
        # 1 after a finite first pass and NaN otherwise, without synchronising with the host.
        torch._foreach_mul_(_get_gradients(weights), 1 + 0 * norm)
        return loss


def _get_gradients(weights: list[Tensor]) -> list[Tensor]:
    return [weight.grad for weight in weights if weight.grad is not None]
