"""Chooses the device, precision, memory format and threads that the machine supports."""

import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tailwise.common.errors import ConfigError
from tailwise.data.decoded_images import get_usable_core_count
from tailwise.training.distributed import DistributedContext, init_distributed

_PRECISIONS = {
    **dict.fromkeys(("fp32", "float32"), torch.float32),
    **dict.fromkeys(("bf16", "bfloat16"), torch.bfloat16),
    **dict.fromkeys(("fp16", "float16"), torch.float16),
}


@dataclass(frozen=True)
class DeviceContext:
    """Where and how a run computes. Creating one changes no global setting of torch.

    Attributes:
        device: This process's device.
        dtype: The autocast precision.
        distributed: The run's processes.
        compile: Whether training uses ``torch.compile``.
        thread_count: The number of CPU threads within `activate`, or None for torch's.
    """

    device: torch.device
    dtype: torch.dtype
    distributed: DistributedContext = field(default_factory=DistributedContext)
    compile: bool = False
    thread_count: int | None = None

    @property
    def precision(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    def __str__(self) -> str:
        thread_count = self.thread_count or torch.get_num_threads()
        threads = f", threads: {thread_count}" if self.device.type == "cpu" else ""
        processes = f", processes: {self.distributed.size}" if self.distributed.size > 1 else ""
        return f"{self.device.type} ({self.precision}{threads}{processes})"

    @property
    def _memory_format(self) -> torch.memory_format:
        # MPS has had wrong gradients in channels-last, and gains little from it.
        return torch.contiguous_format if self.device.type == "mps" else torch.channels_last

    @property
    def supports_cuda_graphs(self) -> bool:
        """Whether capturable steps are replayed as CUDA graphs."""
        return self.device.type == "cuda" and self.distributed.size == 1

    def autocast(self) -> torch.autocast:
        enabled = self.dtype != torch.float32
        return torch.autocast(self.device.type, self.dtype if enabled else None, enabled=enabled)

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Set the thread count and make cuDNN deterministic; restore both on exit.

        Changing the thread count discards oneDNN's kernels, so enter this once around a loop.
        Nested calls change nothing.
        """
        previous_count = torch.get_num_threads()
        # Benchmarking the kernels instead saves a seventh of a step, and costs seconds per run.
        sets_cudnn = self.device.type == "cuda" and not torch.backends.cudnn.deterministic
        sets_threads = self.thread_count not in (None, previous_count)
        if sets_cudnn:
            torch.backends.cudnn.deterministic = True
        if sets_threads and self.thread_count:
            torch.set_num_threads(self.thread_count)
        try:
            yield
        finally:
            if sets_cudnn:
                torch.backends.cudnn.deterministic = False
            if sets_threads:
                torch.set_num_threads(previous_count)

    def get_current_stream(self) -> torch.cuda.Stream | None:
        """Return this thread's CUDA stream, or None on other devices."""
        return torch.cuda.current_stream(self.device) if self.device.type == "cuda" else None

    def use_stream(self, stream: torch.cuda.Stream | None) -> AbstractContextManager[None]:
        """Make ``stream`` this thread's current stream, if it is not None."""
        return nullcontext() if stream is None else torch.cuda.stream(stream)

    @contextmanager
    def inference_context(self) -> Iterator[None]:
        """Autocast, with cuDNN neither rounding float32 to TF32 nor benchmarking its kernels."""
        # Not `cudnn.flags`, which fails once a program has set the precision of one operator.
        cudnn: Any = torch.backends.cudnn
        previous = cudnn.benchmark, cudnn.conv.fp32_precision
        cudnn.benchmark, cudnn.conv.fp32_precision = False, "ieee"
        try:
            with self.activate(), self.autocast():
                yield
        finally:
            cudnn.benchmark, cudnn.conv.fp32_precision = previous

    def create_scaler(self) -> torch.amp.GradScaler:
        """In any precision, it skips a step whose gradient is not finite."""
        if self.dtype == torch.float16:
            return torch.amp.GradScaler(self.device.type, init_scale=2.0**12)
        return torch.amp.GradScaler(self.device.type, init_scale=1.0, growth_interval=2**31 - 1)

    def prepare_module[Module: nn.Module](self, module: Module) -> Module:
        """Move ``module`` to the device, with its filters in the device's memory format."""
        module.to(self.device)
        for layer in module.modules():
            if isinstance(layer, nn.Conv2d):
                layer.weight.data = self.to_memory_format(layer.weight.data)
        return module

    def to_device(self, values: Tensor | np.ndarray) -> Tensor:
        """Copy to the device. From pinned memory, CUDA does so without blocking the host."""
        tensor = torch.as_tensor(values)
        if self.device.type == "cuda" and tensor.device.type == "cpu":
            return tensor.pin_memory().to(self.device, non_blocking=True)
        return tensor.to(self.device)

    def to_device_together(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Copy one-dimensional ``tensors`` of one dtype to the device in a single transfer."""
        if self.device.type == "cpu" or not tensors:
            return tensors
        return self.to_device(torch.cat(list(tensors))).split([len(one) for one in tensors])

    def to_float_input(self, stored: Tensor | np.ndarray) -> Tensor:
        """Float input from stored uint8 ``(B, H, W, 3)`` pixels or ``(B, D)`` features."""
        batch = self.to_device(stored)
        if batch.dtype != torch.uint8:
            return batch.float()
        return self.to_memory_format(batch.permute(0, 3, 1, 2).float().div_(255))

    def to_memory_format(self, batch: Tensor) -> Tensor:
        return batch.contiguous(memory_format=self._memory_format) if batch.ndim == 4 else batch


def create_device_context(
    device: str = "auto", precision: str = "auto", *, alone: bool = False
) -> DeviceContext:
    """Select the device and the precision.

    Args:
        device: ``auto``, ``cpu``, ``mps``, ``cuda`` or ``cuda:N``.
        precision: ``auto``, ``fp32``, ``bf16`` or ``fp16``.
        alone: Whether to ignore the process group of torchrun or accelerate launch.
    """
    if precision != "auto" and precision not in _PRECISIONS:
        raise ConfigError(f"--precision must be auto, fp32, bf16 or fp16, not {precision!r}.")
    selected, distributed = _select_device(device), DistributedContext()
    if not alone:
        distributed, selected = init_distributed(selected)
    thread_count = None
    if "OMP_NUM_THREADS" not in os.environ and torch.get_num_threads() > get_usable_core_count():
        thread_count = get_usable_core_count()
    dtype = _PRECISIONS.get(precision) or _select_dtype(selected)
    return DeviceContext(selected, dtype, distributed, thread_count=thread_count)


def _select_device(name: str) -> torch.device:
    device_counts = {
        "cuda": torch.cuda.device_count(),
        "mps": int(torch.mps.is_available()),
        "cpu": 1,
    }
    if name == "auto":
        return torch.device(next(kind for kind, count in device_counts.items() if count))
    kind, _, index = name.lower().partition(":")
    if not (index or "0").isdecimal() or int(index or 0) >= device_counts.get(kind, 0):
        available = ", ".join(kind for kind, count in device_counts.items() if count)
        raise ConfigError(f"--device {name} is not available. This machine has: {available}.")
    return torch.device(name.lower())


def _select_dtype(device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        return torch.bfloat16 if major >= 8 else torch.float16 if major == 7 else torch.float32
    # oneDNN also claims bfloat16 where it only emulates it, many times slower than float32.
    capabilities = torch.cpu.get_capabilities()
    is_native = capabilities.get("avx512_bf16") or capabilities.get("amx_tile")
    if device.type == "cpu" and is_native and torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return torch.bfloat16
    return torch.float32
