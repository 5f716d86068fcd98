"""Reconciles the buffers that each process updates from its own shard of the batches."""

from collections.abc import Sequence

from torch import Tensor, nn

from tailwise.training.distributed import DistributedContext


def synchronize_buffers(
    distributed: DistributedContext,
    network: nn.Module,
    loss_sum: Tensor,
    accumulators: Sequence[Tensor],
) -> None:
    """Average ``network``'s batch-norm statistics, and sum the other tensors, all in place."""
    if distributed.size == 1:
        return
    statistics = [
        buffer.div_(distributed.size)
        for module in network.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if module.training and name.startswith("running_")
    ]
    distributed.all_reduce_sum([loss_sum, *statistics, *accumulators])
    reset_replicas(distributed, accumulators)


def reset_replicas(distributed: DistributedContext, accumulators: Sequence[Tensor]) -> None:
    """Zero ``accumulators`` outside the main process, or the next sum would count them again."""
    if not distributed.is_main_process:
        for accumulator in accumulators:
            accumulator.zero_()
