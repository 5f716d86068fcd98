"""Replays a step as a CUDA graph: one launch for the hundreds of kernels of a small network."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor
from torch.optim import Optimizer

# Eager steps first, in which cuDNN selects its kernels and the optimisers create their state.
_WARM_UP_CALLS = 2


@dataclass(frozen=True)
class _CapturedGraph:
    graph: torch.cuda.CUDAGraph
    arguments: list[Tensor]
    result: Tensor


class CUDAGraphRunner:
    """Wraps a function that launches the same kernels whenever its arguments' shapes agree.

    Numbers reach it as tensors, so that they can change from call to call. A result is valid
    until the next call.
    """

    def __init__(
        self, function: Callable[..., Tensor], optimizers: Sequence[Optimizer], device: torch.device
    ) -> None:
        self.function, self.optimizers, self.device = function, optimizers, device
        self.pool = torch.cuda.graph_pool_handle()
        self.call_counts: Counter[Hashable] = Counter()
        self.graphs: dict[Hashable, _CapturedGraph] = {}

    def __call__(self, *values: Tensor | float) -> Tensor:
        shapes = tuple(value.shape if isinstance(value, Tensor) else () for value in values)
        self.call_counts[shapes] += 1
        if self.call_counts[shapes] <= _WARM_UP_CALLS:
            with _use_capture_stream(self.device):
                return self.function(*self._copy_arguments(values))
        if shapes not in self.graphs:
            self.graphs[shapes] = self._capture(self._copy_arguments(values))
        captured = self.graphs[shapes]
        for argument, value in zip(captured.arguments, values, strict=True):
            if isinstance(value, Tensor):
                argument.copy_(value)
            else:
                argument.fill_(value)
        captured.graph.replay()
        return captured.result

    def _copy_arguments(self, values: Sequence[Tensor | float]) -> list[Tensor]:
        return [
            v.clone() if isinstance(v, Tensor) else torch.full((), float(v), device=self.device)
            for v in values
        ]

    def _capture(self, arguments: list[Tensor]) -> _CapturedGraph:
        graph = torch.cuda.CUDAGraph()
        # Adam requires this flag during capture, and warns about it at any other time.
        groups = [g for one in self.optimizers for g in one.param_groups if "capturable" in g]
        for group in groups:
            group["capturable"] = True
        with torch.cuda.graph(graph, self.pool, _get_capture_stream(self.device), "thread_local"):
            result = self.function(*arguments)
        for group in groups:
            group["capturable"] = False
        return _CapturedGraph(graph, arguments, result)


def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    """The default stream cannot be captured.

    cuBLAS keeps a workspace for each stream. So consecutive runs share one stream, and
    concurrent runs, each on a stream of its own, must not.
    """
    current = torch.cuda.current_stream(device)
    return (
        _get_shared_capture_stream(device)
        if current == torch.cuda.default_stream(device)
        else current
    )


@cache
def _get_shared_capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def _use_capture_stream(device: torch.device) -> Iterator[None]:
    main, side = torch.cuda.current_stream(device), _get_capture_stream(device)
    side.wait_stream(main)
    with torch.cuda.stream(side):
        yield
    main.wait_stream(side)
