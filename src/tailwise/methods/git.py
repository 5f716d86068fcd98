"""Generative invariance transfer (Zhou et al. 2022), with a compact generator."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tailwise.methods.component import Component, HookContext, Loss
from tailwise.methods.counts import Counts, clamp_counts

_STYLE_SIZE = 8


def _build_layer(
    inputs: int, outputs: int, kernel: int, stride: int = 1, *after: nn.Module
) -> nn.Module:
    padding = (kernel - stride) // 2
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride, padding, padding_mode="reflect"), *after
    )


class _Residual(nn.Module):
    """With a ``style``, its instance norms take their scales and shifts from it (AdaIN)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            _build_layer(width, width, 3, 1, nn.InstanceNorm2d(width)) for _ in "ab"
        )

    def forward(self, maps: Tensor, style: Tensor | None = None) -> Tensor:
        result = maps
        for index, layer in enumerate(self.layers):
            result = layer(result.relu() if index else result)
            if style is not None:
                result = result * (1 + style[:, index, 0]) + style[:, index, 1]
        return maps + result


class Translator(nn.Module):
    """MUNIT's generator: it splits an image in -1..1 into content and style, and rebuilds it."""

    def __init__(self, width: int, blocks: int = 2) -> None:
        super().__init__()
        shapes = [(3, width, 7, 1), (width, 2 * width, 4, 2), (2 * width, 4 * width, 4, 2)]
        self.content = nn.Sequential(
            *(_build_layer(*shape, nn.InstanceNorm2d(shape[1]), nn.ReLU()) for shape in shapes),
            *(_Residual(4 * width) for _ in range(blocks)),
        )
        self.style = nn.Sequential(
            *(_build_layer(*shape, nn.ReLU()) for shape in shapes),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(4 * width, _STYLE_SIZE),
        )
        self.modulation = nn.Sequential(
            nn.Linear(_STYLE_SIZE, 256),
            nn.ReLU(),
            nn.Linear(256, blocks * 16 * width),
            nn.Unflatten(1, (blocks, 2, 2, 4 * width, 1, 1)),
        )
        self.blocks = nn.ModuleList(_Residual(4 * width) for _ in range(blocks))
        self.upsampling = nn.ModuleList(
            _build_layer(2 * half, half, 5, 1, nn.GroupNorm(1, half), nn.ReLU())
            for half in (2 * width, width)
        )
        self.output = _build_layer(width, 3, 7, 1, nn.Tanh())

    def decode(self, content: Tensor, style: Tensor) -> Tensor:
        for block, modulation in zip(self.blocks, self.modulation(style).unbind(1), strict=True):
            content = block(content, modulation)
        for layer in self.upsampling:
            content = layer(F.interpolate(content, scale_factor=2))
        return self.output(content)


class GIT(Component, nn.Module):
    """Replaces images of rare classes by the same content in a random style.

    Half of each batch is eligible, with a probability that falls from 1 for the rarest class
    to 0 at ``cutoff`` images (the paper has 500 for CIFAR-10 and 100 for CIFAR-100).

    Departures: one generator of half the width with two residual blocks, trained for
    ``steps_per_epoch`` batches of 32 for each epoch of the run, where the paper trains two
    for 140,000 single images; and the cutoff defaults to the median class size.
    """

    probabilities: Tensor
    relative_cost = 2.0

    def __init__(
        self,
        counts: Counts,
        size: int,
        *,
        cutoff: int | None = None,
        width: int = 32,
        steps_per_epoch: int = 50,
    ) -> None:
        super().__init__()
        if size % 4 or size < 16:
            raise ValueError(f"it needs an image size of 16 or more that 4 divides, got {size}")
        sizes = clamp_counts(counts)
        cutoff_size = cutoff or sizes.quantile(0.5).item()
        probabilities = (cutoff_size - sizes) / (cutoff_size - sizes.min()).clamp(min=1)
        self.register_buffer("probabilities", probabilities.clamp(min=0).float())
        self.width, self.steps_per_epoch = width, steps_per_epoch
        self.translator = Translator(width).requires_grad_(False)

    def on_epoch_start(self, context: HookContext) -> None:
        if not context.is_phase_start:
            return
        widths = [3, *(self.width * 2**level for level in range(4))]
        discriminator = nn.Sequential(
            *(_build_layer(a, b, 4, 2, nn.LeakyReLU(0.2)) for a, b in pairwise(widths)),
            nn.Conv2d(widths[-1], 1, 1),
        ).to(self.probabilities.device)
        translator = self.translator.requires_grad_(True)
        optimizers = [
            torch.optim.Adam(module.parameters(), 1e-4, (0.5, 0.999), weight_decay=1e-4)
            for module in (translator, discriminator)
        ]
        for images in context.iter_balanced_batches(32, self.steps_per_epoch * context.epoch_count):
            real = 2 * (images * context.network.std + context.network.mean) - 1
            content, style = translator.content(real), _sample_styles(real)
            fake = translator.decode(content, style)
            losses = (
                (discriminator(fake) - 1).square().mean()
                + 10 * F.l1_loss(translator.decode(content, translator.style(real)), real)
                + F.l1_loss(translator.content(fake), content)
                + F.l1_loss(translator.style(fake), style),
                (discriminator(real) - 1).square().mean()
                + discriminator(fake.detach()).square().mean(),
            )
            for optimizer, loss in zip(optimizers, losses, strict=True):
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
        translator.requires_grad_(False).zero_grad()

    @torch.no_grad()
    def forward(
        self, network: nn.Module, loss: Loss, images: Tensor, labels: Tensor
    ) -> tuple[Tensor, Tensor]:
        half = len(images) // 2
        mean, std = network.get_buffer("mean"), network.get_buffer("std")
        content = self.translator.content(2 * (images[:half] * std + mean) - 1)
        generated = (
            (self.translator.decode(content, _sample_styles(content)) + 1) / 2 - mean
        ) / std
        probabilities = self.probabilities[labels[:half]].view(-1, 1, 1, 1)
        return torch.cat(
            [
                generated.where(torch.rand_like(probabilities) < probabilities, images[:half]),
                images[half:],
            ]
        ), labels


def _sample_styles(batch: Tensor) -> Tensor:
    return torch.randn(len(batch), _STYLE_SIZE, device=batch.device)
