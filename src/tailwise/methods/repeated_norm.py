"""Batch norm for a batch in which some images represent several copies of themselves."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.overrides import TorchFunctionMode

# torch's CPU kernels loop over one pixel's channels, and 16 of those leave most of a vector idle.
# So they are given up to this many pixels side by side, as if those were more channels.
_PIXELS_PER_ROW = 16

# A run-length encoding of a batch: each run's number of images, and of copies of each image.
type Runs = Sequence[tuple[int, int]]


class RepeatedNorm(TorchFunctionMode):
    """Within this context, batch-norm layers act as if the copies were in the batch.

    An image's gradient is the sum over its copies, both into the layer and out of it.
    """

    def __init__(self, runs: Runs) -> None:
        super().__init__()
        self.runs = [(size, repeat_count) for size, repeat_count in runs if size]

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is F.batch_norm and kwargs["training"]:
            return self._normalise(*args, **kwargs)
        return func(*args, **(kwargs or {}))

    def _normalise(
        self,
        maps: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        *,
        weight: Tensor | None,
        bias: Tensor | None,
        training: bool,
        momentum: float,
        eps: float,
    ) -> Tensor:
        maps = _to_channels_last(maps)
        mean, variance = _compute_statistics(maps.detach(), self.runs)
        if running_mean is not None and running_var is not None:
            count = _count_values(maps, self.runs)
            running_mean.lerp_(mean, momentum)
            running_var.lerp_(variance * count / (count - 1), momentum)
        weight = torch.ones_like(mean) if weight is None else weight
        bias = torch.zeros_like(mean) if bias is None else bias
        return _Normalise.apply(maps, weight, bias, mean, variance + eps, self.runs)


def _compute_statistics(maps: Tensor, runs: Runs) -> tuple[Tensor, Tensor]:
    """Each channel's mean and variance, from those of every run and every column in a row."""
    parts = []
    for repeat_count, part in _split_runs(maps, runs):
        rows = _view_as_rows(part)
        # The kernel returns the precision of the running statistics that it is given.
        unused = torch.zeros(2, rows.shape[1], dtype=torch.promote_types(maps.dtype, torch.float))
        means, variances = torch.batch_norm_update_stats(rows, unused[0], unused[1], 0.0)
        fractions = torch.full_like(means, repeat_count * len(rows) / _count_values(maps, runs))
        parts.append(torch.stack([fractions, means, variances]).view(3, -1, maps.shape[1]))
    fractions, means, variances = torch.cat(parts, dim=1)
    mean = (fractions * means).sum(dim=0)
    return mean, (fractions * (variances + (means - mean).square())).sum(dim=0)


class _Normalise(torch.autograd.Function):
    """The mean and variance are those of ``maps``, so its gradient passes through them too."""

    @staticmethod
    def forward(
        ctx: Any,
        maps: Tensor,
        weight: Tensor,
        bias: Tensor,
        mean: Tensor,
        variance: Tensor,
        runs: Runs,
    ) -> Tensor:
        terms, result = torch.stack([weight, bias, mean, variance]), torch.empty_like(maps)
        ctx.save_for_backward(maps, terms)
        ctx.runs = runs
        _write_normalised(maps, terms, result)
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        maps, terms = ctx.saved_tensors
        rows, result = _view_as_rows(_to_channels_last(upstream)), torch.empty_like(maps)
        weight, _, mean, variance = _tile_terms(terms, rows)
        _, *by_column = torch.ops.aten.native_batch_norm_backward(
            rows,
            _view_as_rows(maps),
            weight,
            mean,
            variance,
            None,
            None,
            False,
            0.0,
            [False, True, True],
        )
        to_weight_and_bias = torch.stack(by_column).view(2, -1, maps.shape[1]).sum(dim=1)
        gain = (weight * variance.rsqrt()).to(maps.dtype)
        # The statistics' small part comes first: added to a rounded gradient, it would be lost.
        per_copy = to_weight_and_bias * gain[: maps.shape[1]] / -_count_values(maps, ctx.runs)
        outs = _split_runs(result, ctx.runs)
        for (repeat_count, part), (_, out) in zip(_split_runs(maps, ctx.runs), outs, strict=True):
            _write_normalised(part, torch.cat([repeat_count * per_copy, terms[2:]]), out)
        _view_as_rows(result).addcmul_(rows, gain)
        return result, *to_weight_and_bias, None, None, None


def _write_normalised(maps: Tensor, terms: Tensor, out: Tensor) -> None:
    rows, outputs = (
        _view_as_rows(maps),
        (_view_as_rows(out), terms.new_empty(0), terms.new_empty(0)),
    )
    weight, bias, mean, variance = _tile_terms(terms, rows)
    torch.native_batch_norm(rows, weight, bias, mean, variance, False, 0.0, 0.0, out=outputs)


def _to_channels_last(maps: Tensor) -> Tensor:
    return maps.movedim(1, -1).contiguous().movedim(-1, 1)


def _view_as_rows(maps: Tensor) -> Tensor:
    channels = maps.shape[1]
    pixels = math.gcd(maps.numel() // channels, _PIXELS_PER_ROW)
    return maps.movedim(1, -1).view(-1, pixels * channels)


def _tile_terms(terms: Tensor, rows: Tensor) -> Tensor:
    return terms.repeat(1, rows.shape[1] // terms.shape[1])


def _split_runs(maps: Tensor, runs: Runs) -> Iterator[tuple[int, Tensor]]:
    sizes, repeat_count = zip(*runs, strict=True)
    return zip(repeat_count, maps.split(sizes), strict=True)


def _count_values(maps: Tensor, runs: Runs) -> int:
    """The number of values in a channel, copies included."""
    return sum(size * repeat_count for size, repeat_count in runs) * math.prod(maps.shape[2:])
