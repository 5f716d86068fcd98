"""Distributionally robust augmentation: training on images perturbed to raise their loss."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from tailwise.methods.component import Component, ComponentDiagnostics, Loss
from tailwise.methods.counts import Counts, clamp_counts
from tailwise.methods.deduplication import BATCH_MULTIPLE, DeduplicatedNetwork


class DRA(Component, nn.Module):
    """Algorithm 1 of the DRA paper: gradient ascent on ``loss(u) - λ * cost(u, x)``.

    With a ``strength``, each class has the paper's fixed λ, and an image that the network fits
    has no gradient and stays at ``x``. Without one, λ is solved for each image at each step,
    in proportion to its gradient's norm, so the distance does not depend on the loss's scale.

    Departures from the paper: the network runs in eval mode; a step is at most ``1 / λ``, so it
    cannot diverge; and an image that stops early repeats its last point and is not dropped.

    Args:
        counts: The number of training images in each class, ``(C,)``.
        strength: The paper's S: ``λ = strength * v / |v|`` with ``v = counts**beta``.
        movement: Without a ``strength``, an image of class y stays within the radius
            ``movement * |x| * (min(counts) / counts[y])**beta``. Its last point reaches that
            radius if the gradient's direction is constant.
        beta: The exponent β. At 0, all classes are treated alike.
        steps: M. The points are u⁰ = x to u^(M-1).
        keep_from: k, the index of the first point that is returned.
        step_size: η. Without a ``strength`` it is in units of ``1 / λ``.
        tolerance: ε. An image stops when the norm of the objective's gradient falls to it.
            Without a ``strength`` it is relative to the norm of the loss's gradient.
        squared: With a ``strength``, whether the cost is ``|u - x|² / 2`` or ``|u - x|``.
    """

    penalties: Tensor  # (C,): λ, or zeros without a strength
    relative_radii: Tensor  # (C,)
    totals: Tensor  # (C, 3): the image count, and the sums of distances and of loss increases
    capturable = True

    def __init__(
        self,
        counts: Counts,
        *,
        strength: float | None = None,
        movement: float = 0.01,
        beta: float = 0.5,
        steps: int = 10,
        keep_from: int = 5,
        step_size: float = 0.1,
        tolerance: float = 0.05,
        squared: bool = True,
    ) -> None:
        super().__init__()
        if not 0 <= keep_from < steps:
            raise ValueError(f"keep_from must be from 0 to {steps - 1}, got {keep_from}")
        for name, value in {
            "strength": strength or 0, "movement": movement, "beta": beta,
            "step_size": step_size, "tolerance": tolerance,
        }.items():  # fmt: skip
            if not 0 <= value < math.inf:
                raise ValueError(f"{name} must be finite and cannot be negative, got {value}")
        self.uses_radius, self.steps, self.keep_from = strength is None, steps, keep_from
        self.step_size, self.tolerance, self.squared = step_size, tolerance, squared
        self.relative_cost = 0.5 * (steps - 1) + steps - keep_from
        profile = clamp_counts(counts) ** beta
        penalties = (strength or 0) * profile / profile.norm()
        relative_radii = movement * profile.min() / profile
        self.register_buffer("penalties", penalties.float(), persistent=False)
        self.register_buffer("relative_radii", relative_radii.float(), persistent=False)
        self.register_buffer("totals", torch.zeros(len(profile), 3))

    def forward(
        self, network: nn.Module, loss: Loss, images: Tensor, labels: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Map normalised ``images`` ``(B, ...)`` and ``labels`` ``(B,)`` to the kept points.

        Returns ``((M - k) * B, ...)`` points, ordered by step, and their labels.
        """
        points, loss_increases = self.ascend(network, loss, images, labels, self.keep_from)
        distances = _compute_norms(points[-1] - images).flatten()
        rows = torch.stack([torch.ones_like(distances), distances, loss_increases], dim=1)
        self.totals.index_add_(0, labels, rows.to(self.totals.dtype))
        return torch.cat(points), labels.repeat(len(points))

    def wrap_network(self, network: nn.Module, batch_size: int) -> nn.Module:
        # Counting the repeated images would stall a GPU.
        if self.steps - self.keep_from > 1 and self.totals.device.type == "cpu":
            return DeduplicatedNetwork(network, batch_size)
        return network

    def get_accumulators(self) -> list[Tensor]:
        return [self.totals]

    def get_diagnostics(self) -> ComponentDiagnostics:
        return ComponentDiagnostics(
            perturbation_totals=self.totals,
            trace_perturbation=lambda *arguments: torch.stack(self.ascend(*arguments)[0], dim=1),
        )

    def ascend(
        self, network: nn.Module, loss: Loss, images: Tensor, labels: Tensor, keep_from: int = 0
    ) -> tuple[list[Tensor], Tensor]:
        """Return the points from ``keep_from`` on, each ``(B, ...)``, and ``(B,)`` loss increases.

        An increase is measured at the last point whose gradient was computed.
        """
        point = images = images.detach()
        penalties, step_sizes = self._compute_coefficients(images, labels)
        is_active = torch.ones(len(images), dtype=torch.bool, device=images.device)
        first_losses = last_losses = torch.zeros(len(images), device=images.device)
        points = [point] if keep_from == 0 else []
        with in_eval_mode(network):
            for step in range(1, self.steps):
                losses, loss_gradients = self._differentiate_active(
                    network, loss, point, labels, is_active
                )
                last_losses = losses.where(is_active, last_losses)
                first_losses = last_losses if step == 1 else first_losses
                gradients = penalties * self._differentiate_cost(point - images) - loss_gradients
                point = (point - step_sizes * gradients).where(_unsqueeze(is_active, point), point)
                is_active = is_active & (_compute_norms(gradients).flatten() > self.tolerance)
                if step >= keep_from:
                    points.append(point)
        return points, last_losses - first_losses

    def _compute_coefficients(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return each image's λ and step size. For a radius, they assume unit loss gradients."""
        if not self.uses_radius:
            penalties = _unsqueeze(self.penalties[labels], images)
            return penalties, penalties.reciprocal().clamp(max=self.step_size)
        radii = _unsqueeze(self.relative_radii[labels], images) * _compute_norms(images)
        # Each step covers `rate` of the remaining distance to the fixed point, which is at 1 / λ.
        rate = min(self.step_size, 1.0)
        fixed_point_distances = radii / (1 - (1 - rate) ** (self.steps - 1) or 1)
        return 1 / fixed_point_distances.clamp(min=1e-12), rate * fixed_point_distances

    def _differentiate_cost(self, offsets: Tensor) -> Tensor:
        return offsets if self.squared or self.uses_radius else _normalize(offsets)

    def _differentiate_active(
        self, network: nn.Module, loss: Loss, points: Tensor, labels: Tensor, is_active: Tensor
    ) -> tuple[Tensor, Tensor]:
        """`_differentiate_loss`, whose rows for inactive images may be zero."""
        row_count = _count_required_rows(is_active)
        if row_count == len(points):
            return self._differentiate_loss(network, loss, points, labels)
        losses, gradients = torch.zeros_like(is_active).float(), torch.zeros_like(points)
        if row_count:
            rows = is_active.argsort(descending=True, stable=True)[:row_count]
            losses[rows], gradients[rows] = self._differentiate_loss(
                network, loss, points[rows], labels[rows]
            )
        return losses, gradients

    def _differentiate_loss(
        self, network: nn.Module, loss: Loss, points: Tensor, labels: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the losses and their gradients at ``points``, of unit length for a radius."""
        with torch.enable_grad():
            points = points.detach().requires_grad_()
            logits = network(points)
            if self.uses_radius:
                # A fitted image's gradient would underflow on its way back through the network.
                logits.register_hook(_scale_rows)
            losses = loss(logits, labels)
            # Requesting only the input's gradient makes autograd skip those of the parameters.
            (gradients,) = torch.autograd.grad(losses.sum(), points)
        return losses.detach().float(), _normalize(gradients) if self.uses_radius else gradients


class WRM(DRA):
    """Wasserstein robust training (Sinha et al. 2017) as the DRA paper states it.

    It is `DRA` with ``beta=0`` that returns only the final point u^M, where M is ``steps``.
    """

    capturable = True

    def __init__(
        self,
        counts: Counts,
        *,
        strength: float | None = None,
        movement: float = 0.01,
        steps: int = 10,
        step_size: float = 0.1,
        tolerance: float = 0.05,
        squared: bool = True,
    ) -> None:
        super().__init__(
            counts, strength=strength, movement=movement, beta=0.0, steps=steps + 1,
            keep_from=steps, step_size=step_size, tolerance=tolerance, squared=squared,
        )  # fmt: skip


def _count_required_rows(is_active: Tensor) -> int:
    """On a CPU, inactive images leave the batch. On a GPU, counting them would synchronise."""
    if is_active.device.type != "cpu":
        return len(is_active)
    return min(len(is_active), math.ceil(int(is_active.sum()) / BATCH_MULTIPLE) * BATCH_MULTIPLE)


@contextmanager
def in_eval_mode(network: nn.Module) -> Iterator[None]:
    """Set ``network`` to eval mode, and restore each submodule's own mode afterwards."""
    modes = [(module, module.training) for module in network.modules()]
    network.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


def _scale_rows(gradients: Tensor) -> Tensor:
    """Scale each row of ``(B, C)`` to a maximum magnitude of 1. A norm would underflow."""
    maxima = gradients.abs().amax(dim=1, keepdim=True)
    return gradients / maxima.clamp(min=torch.finfo(gradients.dtype).tiny)


def _normalize(batch: Tensor) -> Tensor:
    return batch / _compute_norms(batch).clamp(min=1e-12)


def _compute_norms(batch: Tensor) -> Tensor:
    """Map ``(B, ...)`` to the L2 norms ``(B, 1, ..., 1)``."""
    return torch.linalg.vector_norm(batch, dim=tuple(range(1, batch.ndim)), keepdim=True)


def _unsqueeze(values: Tensor, batch: Tensor) -> Tensor:
    """Reshape ``values`` ``(B,)`` to broadcast against ``batch``."""
    return values.view(-1, *[1] * (batch.ndim - 1))
