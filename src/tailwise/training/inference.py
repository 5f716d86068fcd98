"""Runs a network in eval mode, with the inputs sharded among the processes."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from tailwise.data.decoded_images import DecodedImages
from tailwise.models.network import Network
from tailwise.training.device import DeviceContext
from tailwise.training.inputs import Inputs

# The most logits that are held at once, however many images and classes there are.
MAX_LOGITS = 25_000_000
_FEATURE_BATCH_SIZE = 4096


def select_batch_size(image_size: int, device: torch.device) -> int:
    """Return the inference batch size: one that fits a CPU's cache, or that saturates a GPU."""
    pixel_count, max_batch_size = (2**19, 128) if device.type == "cpu" else (2**23, 1024)
    return max(1, min(pixel_count // image_size**2, max_batch_size))


def compute_features(
    network: Network,
    inputs: Inputs,
    indices: Tensor,
    advance: Callable[[float], None] = lambda done: None,
) -> Tensor:
    """Return float32 test-time features ``(len(indices), D)`` on the device.

    Args:
        network: A network on the device of ``inputs``. It is left in eval mode.
        inputs: Images or precomputed features.
        indices: The rows of ``inputs``, which must be the same in every process.
        advance: Called after each batch with the number of inputs that were processed.
    """
    context, size = inputs.device_context, _FEATURE_BATCH_SIZE
    if inputs.pixels is not None:
        size = select_batch_size(inputs.pixels.resize_config.size, context.device)
    return _embed_shards(network, inputs.iter_batches, indices, size, context, advance)


def compute_image_features(
    network: Network,
    images: DecodedImages,
    indices: np.ndarray,
    device_context: DeviceContext,
    advance: Callable[[float], None] = lambda done: None,
) -> Tensor:
    """Like `compute_features`, for ``images`` that need no labels and stay on the host."""

    def load_batches(batches: Sequence[Tensor]) -> Iterator[Tensor]:
        return map(
            device_context.to_float_input, images.batches([batch.numpy() for batch in batches])
        )

    size = select_batch_size(images.resize_config.size, device_context.device)
    return _embed_shards(
        network, load_batches, torch.tensor(indices), size, device_context, advance
    )


@torch.no_grad()
def compute_logits(network: Network, inputs: Inputs, indices: Tensor) -> Tensor:
    """Return float32 logits ``(len(indices), C)`` on the host. See `compute_features`."""
    return network.classify(compute_features(network, inputs, indices)).cpu()


@torch.no_grad()
def _embed_shards(
    network: Network,
    load_batches: Callable[[Sequence[Tensor]], Iterator[Tensor]],
    indices: Tensor,
    batch_size: int,
    device_context: DeviceContext,
    advance: Callable[[float], None],
) -> Tensor:
    distributed = device_context.distributed
    network.eval()
    shard = indices.tensor_split(distributed.size)[distributed.rank]
    blocks = []
    with device_context.inference_context():
        for batch in load_batches([batch for batch in shard.split(batch_size) if len(batch)]):
            blocks.append(network.embed(batch))
            advance(len(batch) * distributed.size)
    if distributed.size > 1:
        gathered = distributed.gather([block.cpu() for block in blocks])
        blocks = [device_context.to_device(block) for process in gathered for block in process]
    if not blocks:
        return torch.empty(0, network.feature_count, device=device_context.device)
    return torch.cat(blocks)
