"""A ResNet-32 epoch and a DRA epoch, beside plain PyTorch. Usage: epoch.py CIFAR10"""

import copy
import sys
import time

import numpy as np
import torch
import torch.nn.functional as F
from common import plain_epoch_seconds

import tailwise
from tailwise.config import find_recipe
from tailwise.config.overrides import with_settings
from tailwise.data.decoded_images import decode_dataset
from tailwise.data.imbalance import draw_imbalanced
from tailwise.data.readers.sources import read_data
from tailwise.data.resize import ResizeConfig
from tailwise.methods import DRA
from tailwise.training.device import create_device_context
from tailwise.training.inputs import Inputs
from tailwise.training.trainer import Trainer

STRENGTH = 1000
DRA_BATCHES = 6


def take_naive_dra_step(network, optimizer, images, labels, penalties, tolerance):
    """Algorithm 1 as one would first write it: float32, `backward`, and a mask for stopping."""
    penalty = penalties[labels].view(-1, 1, 1, 1)
    point, moving, kept = images, torch.ones_like(penalty), []
    network.eval()
    for step in range(10):
        u = point.clone().requires_grad_()
        cost = (penalty * (u - images) ** 2).sum() / 2
        (cost - F.cross_entropy(network(u), labels, reduction="sum")).backward()
        if step >= 5:
            kept.append(point)
        point = point - moving * (1 / penalty).clamp(max=0.1) * u.grad
        moving = moving * (u.grad.flatten(1).norm(dim=1) > tolerance).view_as(moving)
    network.train()
    optimizer.zero_grad()
    F.cross_entropy(network(torch.cat(kept)), labels.repeat(5)).backward()
    optimizer.step()


def main(data):
    device_context = create_device_context("cpu")
    images = draw_imbalanced(read_data(data).splits["train"], "lt:100")
    before = plain_epoch_seconds()
    model = tailwise.train(images, recipe="ce", epochs=3, device="cpu", report=False)
    plain = (before + plain_epoch_seconds()) / 2
    tailwise_seconds = np.median(model.training["epoch_seconds"])
    print(f"{device_context}; R = {200 * plain:.0f} s")
    print(
        f"ResNet-32 epoch: plain {plain:.1f} s, tailwise {tailwise_seconds:.1f} s, "
        f"{plain / tailwise_seconds:.2f}x"
    )

    # Both start from that briefly trained network, and are scaled up from the same few batches.
    sample = images.take(np.random.default_rng(0).permutation(len(images))[: 128 * DRA_BATCHES])
    inputs = Inputs.from_images(decode_dataset(sample, ResizeConfig(32))[0], device_context)
    epoch_scale = len(images) / len(sample)
    penalties = DRA(sample.counts.tolist(), strength=STRENGTH).penalties
    for tolerance in (0.05, 0.0):
        network = copy.deepcopy(model.network).to(memory_format=torch.contiguous_format)
        optimizer = torch.optim.SGD(network.parameters(), 1e-3, momentum=0.9, weight_decay=2e-4)
        batches = torch.arange(len(inputs)).split(128)
        for index, (batch, pixels) in enumerate(
            zip(batches, inputs.iter_batches(batches), strict=True)
        ):
            if index == 1:  # the first builds the kernels
                start_time = time.perf_counter()
            normalised = network.normalise(pixels).contiguous()
            take_naive_dra_step(
                network, optimizer, normalised, inputs.labels[batch], penalties, tolerance
            )
        naive = (time.perf_counter() - start_time) * DRA_BATCHES / (DRA_BATCHES - 1) * epoch_scale
        perturb = {"name": "dra", "strength": STRENGTH, "tolerance": tolerance}
        settings = {"epochs": 2, "lr": 1e-3, "schedule": "steps", "perturb": perturb}
        recipe = with_settings(find_recipe("ce"), settings)
        trainer = Trainer(
            network=copy.deepcopy(model.network), inputs=inputs, recipe=recipe, class_count=10
        )
        trainer.fit()
        tailwise_seconds = trainer.state.history[-1]["seconds"] * epoch_scale
        print(
            f"DRA epoch, ε={tolerance}: naive {naive:.0f} s, tailwise {tailwise_seconds:.0f} s, "
            f"{naive / tailwise_seconds:.2f}x"
        )


if __name__ == "__main__":
    main(sys.argv[1])
