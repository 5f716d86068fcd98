"""The trainer's interface: steps, hooks, optimiser options and checkpoints."""

import math

import pytest
import safetensors.torch
import torch
from helpers import make_arrays, train_tiny_model
from torch import nn
from torch.testing import assert_close

import tailwise
from tailwise.config import ComponentConfig, NetworkSpec, Phase, Recipe
from tailwise.methods import Component
from tailwise.models.backbone import IdentityBackbone
from tailwise.models.factory import create_network
from tailwise.models.network import Network
from tailwise.training import device
from tailwise.training.checkpoint import Checkpoint
from tailwise.training.inputs import Inputs
from tailwise.training.optimizers import build_adamw
from tailwise.training.trainer import Trainer

EVENTS = []


def make_trainer(features, labels, *, phases=None, backbone=None, checkpoint=None, **settings):
    """A zero-initialised head for two classes, under SGD with a rate of 1 and no momentum."""
    features = torch.as_tensor(features)
    head = nn.Linear(features.shape[1], 2)
    for parameter in head.parameters():
        nn.init.zeros_(parameter)
    defaults = {
        "epochs": 1,
        "batch_size": len(labels),
        "network": NetworkSpec(backbone="fast", image_size=8),
        "optimizer": ComponentConfig("sgd", {"lr": 1.0, "momentum": 0.0}),
        "schedule": ComponentConfig("steps"),
    }
    return Trainer(
        network=Network(backbone or IdentityBackbone(), head, torch.zeros(1), torch.ones(1)),
        inputs=Inputs(features, torch.tensor(labels), device.create_device_context("cpu", "fp32")),
        recipe=Recipe(name="test", phases=phases or (Phase(),), **{**defaults, **settings}),
        class_count=2,
        checkpoint=checkpoint,
    )


@pytest.mark.parametrize(("max_norm", "scale"), [(None, 1), (10.0, 1), (0.5**0.5 / 2, 0.5)])
def test_one_step_with_and_without_clipping(max_norm, scale):
    # Flat logits miss by a half, so the weights' gradient is (-0.5, 0.5), of norm sqrt(0.5).
    trainer = make_trainer([[1.0], [-1.0]], [0, 1], max_gradient_norm=max_norm)
    assert trainer.train_step().item() == pytest.approx(math.log(2))
    expected = torch.tensor([[0.5], [-0.5]]) * scale
    assert_close(trainer.network.head.weight.detach(), expected)
    assert not trainer.has_next_step
    with pytest.raises(tailwise.TrainingError, match="all of its 1 steps"):
        trainer.train_step()


@pytest.mark.parametrize(
    "components",
    [
        {"weights": ComponentConfig("power"), "step": ComponentConfig("sam")},
        {"mix": ComponentConfig("remix", {"ratio": 2.0})},
        {"perturb": ComponentConfig("wrm")},
    ],
    ids=lambda components: "-".join(components),
)
def test_micro_batches_accumulate_the_gradient_of_the_whole_batch(components):
    features, labels, weights, sizes = torch.randn(11, 3), [0] * 8 + [1] * 3, [], set()
    for count in (1, 3):
        phases = (Phase(until=0.25), Phase(**components))
        trainer = make_trainer(features, labels, phases=phases, epochs=4, micro_batches=count)
        with trainer.network.register_forward_pre_hook(lambda _, args: sizes.add(len(args[0]))):
            trainer.fit()
        weights.append(trainer.network.state_dict())
    assert {11, 3, 4} <= sizes
    assert_close(*weights)


def test_a_run_neither_reads_nor_changes_the_global_generator():
    features, labels = torch.randn(8, 3), [0, 1] * 4
    options = {"phases": (Phase(mix=ComponentConfig("mixup")),), "epochs": 3, "batch_size": 4}
    expected, stepped = (make_trainer(features, labels, **options) for _ in range(2))
    expected.fit()
    while stepped.has_next_step:
        torch.rand(5)
        state = torch.get_rng_state()
        stepped.train_step()
        assert torch.equal(torch.get_rng_state(), state)
    assert_close(stepped.network.state_dict(), expected.network.state_dict(), atol=0, rtol=0)


class HookRecorder(Component):
    def __init__(self, label: str):
        self.label = label

    def on_epoch_start(self, context):
        EVENTS.append((self.label, context.epochs_done, context.is_phase_start))

    def on_before_evaluation(self, context):
        EVENTS.append((self.label, "evaluation"))

    def on_train_end(self, context):
        EVENTS.append((self.label, "end"))


def test_hooks_are_called_in_order():
    EVENTS.clear()
    early, late, finish = (
        ComponentConfig("test_trainer:HookRecorder", {"label": label}) for label in "abc"
    )
    phases = (Phase(until=0.75, start=early), Phase(start=late))
    make_trainer(
        torch.randn(4, 1), [0, 1] * 2, phases=phases, finish=finish, epochs=2, batch_size=2
    ).fit()
    assert EVENTS == [
        ("a", 0, True), ("a", 1, False), ("b", 1.5, True),
        ("b", "evaluation"), ("c", "evaluation"), ("b", "end"), ("c", "end"),
    ]  # fmt: skip


def test_a_hook_only_slot_refuses_a_plain_object():
    with pytest.raises(tailwise.ConfigError, match="must subclass"):
        make_trainer([[1.0], [-1.0]], [0, 1], finish=ComponentConfig("torch.nn:Identity"))


class Brighten:
    def __call__(self, pixels):
        EVENTS.append(pixels.shape)
        return pixels.sqrt()


def test_a_plain_augmentation_receives_only_pixels():
    EVENTS.clear()
    train_tiny_model(
        make_arrays([4, 2]), recipe="ce", settings={"augment": "test_trainer:Brighten"}
    )
    assert EVENTS == [(6, 3, 16, 16)] * 2


class LinearBackbone(IdentityBackbone):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.eye(3))

    def forward(self, features):
        return features @ self.weight


def test_parameters_are_checkpointed_from_the_first_phase_that_trains_them(tmp_path):
    features, labels, checkpoint = torch.randn(4, 3), [0, 1] * 2, Checkpoint(tmp_path / "state")
    phases = (Phase(until=0.5, train="head"), Phase())
    options = {"phases": phases, "epochs": 4, "optimizer": ComponentConfig("adamw")}
    expected = make_trainer(features, labels, backbone=LinearBackbone(), **options)
    expected.fit()
    has_backbone = []
    for _ in range(4):  # a new trainer for each step
        trainer = make_trainer(
            features, labels, backbone=LinearBackbone(), checkpoint=checkpoint, **options
        )
        trainer.resume()
        trainer.train_step()
        names = safetensors.torch.load_file(checkpoint.path)
        has_backbone.append(any("backbone" in name for name in names))
    assert has_backbone == [False, False, True, True]
    assert_close(trainer.network.state_dict(), expected.network.state_dict(), atol=0, rtol=0)


def test_frozen_parameters_are_not_optimised():
    phases = (Phase(train="head"),)
    trainer = make_trainer(torch.randn(2, 3), [0, 1], phases=phases, backbone=LinearBackbone())
    (optimizer,) = trainer.state.optimizers
    # The head has 2 x 3 weights and 2 biases.
    assert sum(p.numel() for group in optimizer.param_groups for p in group["params"]) == 8


def get_adamw_groups(backbone, **options):
    network = create_network(
        NetworkSpec(backbone=backbone, image_size=32), 2, load_pretrained=False
    )
    (optimizer,) = build_adamw(network, **options)
    groups = {parameter: group for group in optimizer.param_groups for parameter in group["params"]}
    return {name: groups[parameter] for name, parameter in network.named_parameters()}


def test_a_vit_gets_layer_wise_rates_and_no_decay_on_its_embeddings():
    groups = get_adamw_groups("test_vit", lr=1.0, weight_decay=0.1, layer_decay=0.5)
    # The embeddings, six blocks and the head.
    expected = {
        "head.weight": (1, 0.1),
        "head.bias": (1, 0),
        "backbone.model.blocks.5.attn.qkv.weight": (1 / 2, 0.1),
        "backbone.model.blocks.0.mlp.fc1.weight": (1 / 64, 0.1),
        "backbone.model.patch_embed.proj.weight": (1 / 128, 0.1),
        "backbone.model.pos_embed": (1 / 128, 0),
        "backbone.model.cls_token": (1 / 128, 0),
    }
    assert {
        name: (groups[name]["lr"], groups[name]["weight_decay"]) for name in expected
    } == expected


def test_each_convolution_of_resnet32_is_a_layer():
    rates = {group["lr"] for group in get_adamw_groups("resnet32", lr=1, layer_decay=0.5).values()}
    assert rates == {0.5**depth for depth in range(32)}


def test_the_thread_count_is_limited_during_training_only(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(device, "get_usable_core_count", lambda: 1)
    original_count, counts = torch.get_num_threads(), set()
    torch.set_num_threads(2)
    try:
        trainer = make_trainer([[1.0], [-1.0]], [0, 1])
        trainer.network.register_forward_hook(lambda *_: counts.add(torch.get_num_threads()))
        trainer.fit()
        assert (counts, torch.get_num_threads()) == ({1}, 2)
    finally:
        torch.set_num_threads(original_count)


def test_cudnn_is_deterministic_within_a_run_only(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", False)
    context = device.DeviceContext(torch.device("cuda"), torch.float32)
    with context.activate():
        with context.activate():
            pass
        assert torch.backends.cudnn.deterministic
    assert not torch.backends.cudnn.deterministic
