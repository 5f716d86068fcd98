"""Replayed steps against eager ones: with CUDA graphs, or else with a mock for them."""

from contextlib import nullcontext

import pytest
import torch
from helpers import make_arrays, train_tiny_model
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tailwise.methods import DRA, Component, VSLoss, dra
from tailwise.training import cuda_graphs
from tailwise.training.device import DeviceContext


class Tape(TorchDispatchMode):
    """Like a graph, it repeats operations on the same memory and runs no Python of the step."""

    def __init__(self):
        super().__init__()
        self.operations, self.ran_while_recording = [], True

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if operation.namespace == "aten":
            # Autograd may change a tensor's metadata later, but not where its values lie.
            outputs = [out.detach() for out in tree_leaves(result) if torch.is_tensor(out)]
            self.operations.append((operation, args, kwargs or {}, outputs))
        return result

    @torch.no_grad()
    def replay(self):
        if self.ran_while_recording:
            self.ran_while_recording = False
            return
        for operation, args, kwargs, outputs in self.operations:
            fresh = filter(torch.is_tensor, tree_leaves(operation(*args, **kwargs)))
            for captured, new in zip(outputs, fresh, strict=True):
                if captured.data_ptr() != new.data_ptr():
                    captured.copy_(new)


@pytest.fixture
def replays(monkeypatch):
    if torch.cuda.is_available():
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
        monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    else:
        monkeypatch.setattr(torch.cuda, "CUDAGraph", Tape)
        monkeypatch.setattr(torch.cuda, "graph", lambda tape, *_: tape)
        monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
        monkeypatch.setattr(cuda_graphs, "_get_capture_stream", lambda _: None)
        monkeypatch.setattr(cuda_graphs, "_use_capture_stream", nullcontext)
        monkeypatch.setattr(dra, "_count_required_rows", len)  # as on a GPU
        monkeypatch.setattr(DRA, "wrap_network", Component.wrap_network)
    replays, original = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: (replays.append(1), original(g)))
    return replays


@pytest.mark.parametrize(
    "method",
    [
        *({"recipe": name} for name in ("vs-tla-adrw", "ldam-drs-dra-sam", "lade-mixup", "remix")),
        {"recipe": "crt"},
        {"recipe": "ce", "settings": {"micro_batches": 2, "max_gradient_norm": 0.5}},
        {"preset": "standard"},
    ],
    ids=str,
)
def test_replayed_steps_learn_what_eager_ones_do(method, replays, monkeypatch):
    options = {**method, "settings": {"batch_size": 8, "lr": 0.01, **method.get("settings", {})}}
    models = []
    for is_captured in (True, False):
        monkeypatch.setattr(DeviceContext, "supports_cuda_graphs", is_captured)
        model = train_tiny_model(make_arrays([30, 10, 4]), **options, epochs=5, precision="fp32")
        models.append(model.network.state_dict())
    assert len(replays) > 10
    assert_close(*models, atol=1e-4, rtol=1e-4)


class CountingLoss(VSLoss):
    """It reads a value on the host, although its base class is capturable."""

    def forward(self, logits, labels):
        return super().forward(logits, labels) / int(labels.unique().numel())


@pytest.mark.parametrize(
    "options",
    [
        {"recipe": "glmc"},
        {"recipe": "ce", "settings": {"loss": "test_replay:CountingLoss"}},
        {"recipe": "ce", "backbone": "test_resnet", "from_scratch": True},
    ],
    ids=["objective", "subclass", "backbone"],
)
def test_a_step_that_is_not_declared_capturable_runs_eagerly(options, replays, monkeypatch):
    monkeypatch.setattr(DeviceContext, "supports_cuda_graphs", True)
    data = make_arrays([10, 4])
    train_tiny_model(data, epochs=4, precision="fp32", **options)
    assert not replays
    train_tiny_model(data, epochs=4, precision="fp32", recipe="ce")
    assert len(replays) == 2  # four steps, less two of warm-up
