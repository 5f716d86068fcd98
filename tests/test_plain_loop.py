"""The published recipes against a loop written from the papers, with no part of tailwise in it."""

from itertools import pairwise

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import make_arrays
from torch import nn

import tailwise

COUNTS = [12, 6, 2]  # one batch, so the order of the images does not matter
LR, DECAY = 0.002, 2.0  # a strong decay shows within ten steps
RATES = [0.5, 1, 1, 1, 1, 1, 1, 1, 0.01, 0.0001]


@pytest.fixture(autouse=True)
def double_precision(monkeypatch):
    """In float32, rounding occasionally flips a ReLU, and the two runs diverge."""
    monkeypatch.setattr(torch.Tensor, "float", torch.Tensor.double)
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


class PlainResNet(nn.Module):
    def __init__(self):
        super().__init__()
        widths = [3] + [16] * 11 + [32] * 10 + [64] * 10
        self.layers = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(before, after, 3, 2 if after == 2 * before else 1, 1, bias=False),
                nn.BatchNorm2d(after),
            )
            for before, after in pairwise(widths)
        )
        self.head = nn.Linear(64, len(COUNTS))

    def forward(self, maps):
        maps = self.layers[0](maps).relu()
        for first, second in zip(self.layers[1::2], self.layers[2::2], strict=True):
            result = second(first(maps).relu())
            if result.shape != maps.shape:
                maps = F.pad(maps[:, :, ::2, ::2], [0] * 4 + [result.shape[1] // 4] * 2)
            maps = (result + maps).relu()
        return self.head(maps.mean(dim=(2, 3)))


def compute_plain_loss(recipe, logits, labels, is_late):
    counts = torch.tensor(COUNTS).float()
    prior = counts / counts.sum()
    if recipe == "ce":
        return F.cross_entropy(logits, labels)
    if is_late:
        return F.cross_entropy(logits + prior.log(), labels, prior**-0.15)
    return F.cross_entropy(logits * (counts / counts.max()) ** 0.05 + prior.log(), labels)


@pytest.mark.parametrize("recipe", ["ce", "vs-tla-adrw"])
def test_a_recipe_ends_where_a_plain_loop_does(recipe):
    pixels, labels = make_arrays(COUNTS)

    def train(lr):
        settings = {
            "lr": lr,
            "weight_decay": DECAY,
            "warmup": 0.2,
            "padding": 0,
            "augment.flip": False,
        }
        return tailwise.train(
            (pixels, labels), recipe=recipe, epochs=len(RATES), image_size=16, settings=settings,
            device="cpu", precision="fp32", report=False,
        )  # fmt: skip

    plain = PlainResNet()
    nn.utils.vector_to_parameters(
        torch.cat([weight.detach().flatten() for weight in train(0.0).network.parameters()]),
        plain.parameters(),
    )
    mean, deviation = torch.tensor([[0.4914, 0.4822, 0.4465], [0.2023, 0.1994, 0.2010]])
    inputs = ((torch.from_numpy(pixels) / 255 - mean) / deviation).movedim(3, 1).contiguous()
    optimizer = torch.optim.SGD(plain.parameters(), LR, momentum=0.9, weight_decay=DECAY)
    for epoch, rate in enumerate(RATES):
        optimizer.param_groups[0]["lr"] = LR * rate
        optimizer.zero_grad()
        compute_plain_loss(recipe, plain(inputs), torch.from_numpy(labels), epoch >= 8).backward()
        optimizer.step()
    expected = plain.eval()(inputs).detach().log_softmax(dim=1)
    np.testing.assert_allclose(np.log(train(LR).probabilities(pixels)), expected, atol=1e-8)
