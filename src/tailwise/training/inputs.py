"""What the trainer reads: pixels or features, resident on the device or streamed to it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tailwise.data.decoded_images import DecodedImages
from tailwise.data.resize import ResizeConfig
from tailwise.training.device import DeviceContext


@dataclass(frozen=True)
class Inputs:
    """Labelled samples.

    Attributes:
        stored: uint8 ``(N, H, W, 3)`` or features ``(N, D)`` on the device, or images to stream.
        labels: ``(N,)`` on the host, where the samplers run.
        device_context: Where batches are delivered.
        pixels: The source images, or None if the samples are features.
        oracle: A larger set of the same classes, for the shift study.
        appended: Samples that follow those of ``stored``. ``labels`` covers them too.
        teacher_logits: ``(N, C)`` on the host, for the phases that train on every sample.
        hold_out_teacher_logits: The same for hold-out phases.
    """

    stored: Tensor | DecodedImages
    labels: Tensor
    device_context: DeviceContext
    pixels: DecodedImages | None = None
    oracle: Inputs | None = None
    appended: Inputs | None = None
    teacher_logits: Tensor | None = None
    hold_out_teacher_logits: Tensor | None = None

    @classmethod
    def from_images(cls, pixels: DecodedImages, device_context: DeviceContext) -> Inputs:
        """Copy ``pixels`` to the device if they are resident in memory; else stream them."""
        labels = torch.from_numpy(pixels.images.labels)
        if pixels.resident is None:
            return cls(pixels, labels, device_context, pixels)
        stored = torch.from_numpy(pixels.resident).to(device_context.device)
        return cls(stored, labels, device_context, pixels)

    def with_resize_config(self, resize_config: ResizeConfig) -> Inputs:
        """The same images, decoded again if they are stored at another size or crop."""
        if self.pixels is None or self.pixels.resize_config == resize_config:
            return self
        pixels = replace(self.pixels, resize_config=resize_config, resident=None)
        return Inputs.from_images(pixels, self.device_context)

    def append(self, other: Inputs) -> Inputs:
        """Return these samples followed by ``other``, without copying the pixels of either."""
        appended = self.appended.append(other) if self.appended else other
        return replace(self, labels=torch.cat([self.labels, other.labels]), appended=appended)

    def __len__(self) -> int:
        return len(self.labels)

    def iter_training_batches(self, batches: Sequence[Tensor]) -> Iterator[Tensor]:
        """Like `iter_batches`, but an oracle replaces each sample by a random one of its class."""
        if self.oracle is None:
            return self.iter_batches(batches)
        order, sizes = self.oracle.labels.argsort(stable=True), self.oracle.labels.bincount()
        starts = sizes.cumsum(dim=0) - sizes
        batch_labels = (self.labels[batch] for batch in batches)
        offsets = (starts[y] + torch.randint(2**62, y.shape) % sizes[y] for y in batch_labels)
        return self.oracle.iter_batches([order[offset] for offset in offsets])

    def iter_batches(self, batches: Sequence[Tensor]) -> Iterator[Tensor]:
        """Float ``(B, 3, H, W)`` in [0, 1] or ``(B, D)`` on the device, for each index tensor."""
        if self.appended:
            return self._iter_joined_batches(batches, self.appended)
        stored, to_float_input = self.stored, self.device_context.to_float_input
        if isinstance(stored, DecodedImages):
            return map(to_float_input, stored.batches([batch.numpy() for batch in batches]))
        return (
            to_float_input(stored.index_select(0, indices))
            for indices in self.device_context.to_device_together(batches)
        )

    def iter_teacher_logits(self, batches: Sequence[Tensor], *, hold_out: bool) -> Iterator[Tensor]:
        """Float ``(B, C)`` on the device for each index tensor, or ``(B, 0)`` without a teacher."""
        context = self.device_context
        logits = self.hold_out_teacher_logits if hold_out else self.teacher_logits
        if logits is None:
            return (torch.empty(len(batch), 0, device=context.device) for batch in batches)
        return (context.to_device(logits[batch]).float() for batch in batches)

    def _iter_joined_batches(self, batches: Sequence[Tensor], appended: Inputs) -> Iterator[Tensor]:
        count = len(self.stored)
        parts = [(batch[batch < count], batch[batch >= count] - count) for batch in batches]
        iterators = [
            source.iter_batches([pair[side] for pair in parts if len(pair[side])])
            for side, source in enumerate((replace(self, appended=None), appended))
        ]
        for batch, pair in zip(batches, parts, strict=True):
            blocks = [next(iterators[side]) for side in (0, 1) if len(pair[side])]
            order = (batch >= count).argsort(stable=True).argsort()
            yield torch.cat(blocks)[self.device_context.to_device(order)]
