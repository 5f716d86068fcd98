"""Estimates a run's duration by timing a small batch."""

import timeit

import torch

from tailwise.config import NetworkSpec
from tailwise.config.workload import Workload
from tailwise.models.network import Network
from tailwise.training.device import DeviceContext
from tailwise.training.inference import select_batch_size

# A training step is a forward pass, a backward pass of twice its cost, and some overhead.
PASSES_PER_STEP = 3.2
SEARCH_SECONDS = 1e-3  # for the near-duplicates of one image
OUTPUT_SECONDS = 4.0  # the report and the model directory
TIMING_MARGIN = 1.15


@torch.no_grad()
def measure_pass_seconds(network: Network, context: DeviceContext, image_size: int) -> float:
    """Return the time of one image's forward pass, divided by the number of processes."""
    context.prepare_module(network).eval()
    count = max(1, select_batch_size(image_size, context.device) // 4)
    batch = context.to_float_input(torch.zeros(count, image_size, image_size, 3, dtype=torch.uint8))
    with context.autocast():
        # The first calls build the kernels and cast the weights.
        seconds = min(timeit.repeat(lambda: network(batch).cpu(), repeat=4, number=1))
    return seconds / count / context.distributed.size


def estimate_closing_seconds(workload: Workload, spec: NetworkSpec, pass_seconds: float) -> float:
    """Return the time from a run's last step to its end. See `measure_pass_seconds`."""
    pass_count = workload.count_closing_inferences(is_pretrained=spec.pretrained) * spec.view_count
    search_seconds = 2 * SEARCH_SECONDS * workload.evaluated_count
    return TIMING_MARGIN * pass_seconds * pass_count + search_seconds + OUTPUT_SECONDS


def format_duration(seconds: float) -> str:
    """
    >>> [format_duration(seconds) for seconds in (3, 47, 200, 9000)]
    ['10 s', '50 s', '3 min', '2.5 h']
    """
    if seconds < 90:
        return f"{max(10, round(seconds, -1)):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
