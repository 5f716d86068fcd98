"""Runs each repeated image of DRA's batch once: an image that stops early fills every slot."""

import torch
from torch import Tensor, nn

from tailwise.methods.repeated_norm import RepeatedNorm

# Every new batch size makes a CPU rebuild its kernels, so sizes are multiples of this.
BATCH_MULTIPLE = 8


class DeduplicatedNetwork(nn.Module):
    """Gives ``network``'s logits and gradients for several slots of ``slot_size`` images each.

    An image that is identical in all slots is run once, so its copies share their dropout.
    """

    def __init__(self, network: nn.Module, slot_size: int) -> None:
        super().__init__()
        self.network, self.slot_size = network, slot_size

    def forward(self, inputs: Tensor) -> Tensor:
        slots = inputs.unflatten(0, (-1, self.slot_size))
        is_repeated = (slots == slots[0]).all(dim=(0, *range(2, slots.ndim)))
        repeated_count = int(is_repeated.sum()) // BATCH_MULTIPLE * BATCH_MULTIPLE
        if not repeated_count:
            return self.network(inputs)
        order = is_repeated.argsort(descending=True, stable=True)
        repeated, distinct = order[:repeated_count], order[repeated_count:]
        indices = torch.arange(len(inputs)).view(len(slots), self.slot_size)
        selected = torch.cat([repeated, indices[:, distinct].flatten()])
        sources = torch.empty_like(indices)
        sources.view(-1)[selected] = torch.arange(len(selected))
        sources[:, repeated] = torch.arange(repeated_count)
        with RepeatedNorm([(repeated_count, len(slots)), (len(selected) - repeated_count, 1)]):
            return self.network(inputs[selected])[sources.flatten()]
