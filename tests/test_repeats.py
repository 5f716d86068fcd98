"""A batch without its copies, against the same batch run whole."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import make_arrays, train_tiny_model
from torch import nn
from torch.testing import assert_close

from tailwise.methods import DRA, Component
from tailwise.methods.deduplication import DeduplicatedNetwork
from tailwise.methods.repeated_norm import RepeatedNorm
from tailwise.models.resnet import ResNet32

SLOT_SIZE = 24


def build_mixed_layers():
    """Odd sides, and batch norms that are frozen, flat, or lack weights or running statistics."""
    return nn.Sequential(
        *(nn.Conv2d(3, 5, 3), nn.BatchNorm2d(5, momentum=None), nn.ReLU(inplace=True)),
        *(nn.Conv2d(5, 4, 3), nn.BatchNorm2d(4).eval(), nn.Tanh()),
        *(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4, affine=False, track_running_stats=False)),
        *(nn.Flatten(), nn.Linear(36, 3), nn.BatchNorm1d(3)),
    )


def build_narrow_resnet():
    return ResNet32(width=4).to(memory_format=torch.channels_last)


def run_backward(network, run, inputs):
    logits = run(inputs)
    # Copies get different labels, so each must send its own gradient back.
    F.cross_entropy(logits, torch.arange(len(inputs)) % 7 % 3).backward()
    return logits, [weight.grad for weight in network.parameters()], network.state_dict()


@pytest.mark.parametrize("build", [build_mixed_layers, build_narrow_resnet])
@pytest.mark.parametrize(("stopped", "run"), [(0, 120), (7, 120), (11, 88), (16, 56), (24, 24)])
def test_gives_the_whole_batchs_logits_gradients_and_statistics(build, stopped, run):
    torch.manual_seed(stopped)
    whole = build().double()
    for weight in whole.parameters():
        weight.data += torch.randn_like(weight) / 10
    deduplicated, sizes = copy.deepcopy(whole), []
    deduplicated.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    slots = torch.randn(5, SLOT_SIZE, 3, 7, 7, dtype=torch.float64)
    slots[1:4] = slots[0]  # alike in only some slots
    still = torch.randperm(SLOT_SIZE)[:stopped]
    slots[4, still] = slots[0, still]
    inputs = slots.flatten(0, 1)

    actual = run_backward(deduplicated, DeduplicatedNetwork(deduplicated, SLOT_SIZE), inputs)

    assert_close(actual, run_backward(whole, whole, inputs))
    assert sizes == [run]


def test_worked_statistics():
    layer = nn.BatchNorm1d(1, momentum=1.0, eps=1e-12)
    with RepeatedNorm([(1, 4), (1, 1)]):  # 0, 0, 0, 0, 5: mean 1, variance 4
        assert layer(torch.tensor([[0.0], [5.0]]))[:, 0].tolist() == pytest.approx([-0.5, 2])
    assert [layer.running_mean.item(), layer.running_var.item()] == pytest.approx([1, 5])


def test_bfloat16_keeps_the_gradient_through_the_statistics():
    """It is below the rounding of each value, but it alone makes their sum zero."""
    torch.manual_seed(0)
    maps = torch.randn(64, 16, 16, 16).bfloat16().requires_grad_()
    upstream = torch.randn_like(maps)
    layer = nn.BatchNorm2d(16)
    layer.weight.data.fill_(1.3)
    with RepeatedNorm([(32, 5), (32, 1)]):
        layer(maps).backward(upstream)
    left, given = (one.float().sum(dim=(0, 2, 3)).norm() for one in (maps.grad, upstream))
    assert left < given / 100


def test_dra_trains_the_same_model_on_fewer_images(monkeypatch):
    deduplicated = []
    original = RepeatedNorm.__init__
    monkeypatch.setattr(
        RepeatedNorm,
        "__init__",
        lambda self, runs: (deduplicated.append(runs), original(self, runs))[1],
    )

    def train_weights():
        settings = {"batch_size": 22, "lr": 0.01, "perturb.tolerance": 1e3}
        options = {"recipe": "la-dra", "epochs": 5, "precision": "fp32", "settings": settings}
        return train_tiny_model(make_arrays([30, 10, 4]), **options).network.state_dict()

    actual = train_weights()
    monkeypatch.setattr(DRA, "wrap_network", Component.wrap_network)
    assert_close(actual, train_weights(), atol=1e-4, rtol=1e-4)
    assert deduplicated == [[(16, 5), (30, 1)]] * 2
