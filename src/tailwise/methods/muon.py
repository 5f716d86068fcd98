"""Muon (Jordan 2024) for convolutions that batch norm follows."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


class Muon(torch.optim.Optimizer):
    """Nesterov momentum, orthogonalised, on filters that are held at unit norm on average.

    ``torch.optim.Muon`` takes only matrices and always works in bfloat16, which is many
    times slower than float32 on a CPU without it.
    """

    # GradScaler then passes `found_inf` on the device, without synchronising.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        params: Iterable[Tensor],
        *,
        lr: float = 0.08,
        momentum: float = 0.85,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__(params, {"lr": lr, "momentum": momentum})
        self.dtype = dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        found_inf, scale = getattr(self, "found_inf", None), getattr(self, "grad_scale", None)
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                state = self.state[weight]
                if not state:
                    state["velocity"] = torch.zeros_like(weight)
                gradient = weight.grad if scale is None else weight.grad / scale
                velocity = gradient.add(state["velocity"], alpha=group["momentum"])
                update = self._orthogonalise(gradient.add(velocity, alpha=group["momentum"]))
                updated = weight * (len(weight) ** 0.5 / weight.norm())
                updated -= group["lr"] * update.to(updated.dtype)  # the rate may be a tensor
                for target, value in ((weight, updated), (state["velocity"], velocity)):
                    target.copy_(
                        value if found_inf is None else value.where(found_inf == 0, target)
                    )

    def _orthogonalise(self, update: Tensor) -> Tensor:
        """Three Newton-Schulz steps, which bring the singular values near 1."""
        filters = update.movedim(1, -1)  # a view that is contiguous for channels-last weights
        matrix = (filters / (filters.norm() + 1e-12)).flatten(1).to(self.dtype)
        for _ in range(3):
            gram = matrix @ matrix.T
            polynomial = torch.addmm(gram, gram, gram, beta=-4.7750, alpha=2.0315)
            matrix = torch.addmm(matrix, polynomial, matrix, beta=3.4445)
        return matrix.view(filters.shape).movedim(-1, 1)
