"""The processes of one run. Accelerate connects them; in one process, every call is local.

Gradients are summed by hand and not by DistributedDataParallel, whose hooks do not fit
phases that freeze weights, SAM's two passes or a loss divided by the whole batch's weight.
"""

import atexit
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tailwise.common.errors import DataError, TailwiseError

# Processes exchange objects after downloading, decoding or writing, each of which can take hours
# longer on one machine than on another. Gradient reductions keep the backend's short timeout.
_CONTROL_TIMEOUT = timedelta(days=2)


@dataclass(frozen=True)
class DistributedContext:
    """This process's ``rank`` among ``size`` processes. All must make the same calls."""

    rank: int = 0
    size: int = 1

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def all_reduce_sum(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor by its sum over the processes, in one exchange."""
        if self.size == 1 or not tensors:
            return
        flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
        dist.all_reduce(flat)
        for tensor, total in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
            tensor.copy_(total.view(tensor.shape))

    def gather[Value](self, value: Value) -> list[Value]:
        """Every process's value, by rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, _get_control_group())
        return values

    def check_consistent(self, fingerprint: object) -> None:
        """Raise a `DataError` unless ``fingerprint`` is equal in every process."""
        if any(other != fingerprint for other in self.gather(fingerprint)):
            raise DataError(
                "The processes have different images or settings. Give every machine the same "
                "DATA and flags, and seed any random split."
            )

    def run_on_main_process[Value](self, function: Callable[[], Value]) -> Value:
        """Call ``function`` in the main process only. All get its result, or its error."""
        if self.size == 1:
            return function()
        outcome: list[Any] = [None, None]
        if self.is_main_process:
            try:
                outcome[0] = function()
            except (TailwiseError, OSError) as error:
                outcome[1] = error
        dist.broadcast_object_list(outcome, 0, _get_control_group())
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]


@cache
def _get_control_group() -> Any:
    return dist.new_group(timeout=_CONTROL_TIMEOUT)


def init_distributed(device: torch.device) -> tuple[DistributedContext, torch.device]:
    """Join the launcher's process group, if any. Also return this process's device."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return DistributedContext(), device
    from accelerate import PartialState

    is_first_call = not dist.is_initialized()
    state = PartialState(cpu=device.type != "cuda")
    if is_first_call:
        # gloo's threads need the interpreter to release their last tensors, and abort the
        # process if it is gone. A barrier would hang whenever one process has failed.
        atexit.register(time.sleep, 0.5)
        atexit.register(state.destroy_process_group)
    _get_control_group()  # a collective call, made while the processes are still in step
    return DistributedContext(state.process_index, state.num_processes), state.device
