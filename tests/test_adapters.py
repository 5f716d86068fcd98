import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import make_arrays
from timm.layers import DropPath
from timm.models.vision_transformer import Block
from torch import nn
from torch.testing import assert_close

import tailwise
from tailwise import ConfigError
from tailwise.config import NetworkSpec
from tailwise.config.recipe import AdapterConfig
from tailwise.models.adapters import AdaptedBlock, LowRankUpdate
from tailwise.models.factory import create_network

LORA_WEIGHT = "attn.qkv.parametrizations.weight"


def create_adapted_network(adapters, class_count=2, backbone="test_vit"):
    torch.manual_seed(0)
    spec = NetworkSpec(backbone=backbone, image_size=32, adapters=adapters)
    return create_network(spec, class_count, load_pretrained=False)


def count_adapter_parameters(network):
    adapters = nn.ModuleList(network.backbone.get_adapters())
    return sum(parameter.numel() for parameter in adapters.parameters())


@pytest.mark.parametrize(
    ("config", "class_count", "expected"),
    [
        # test_vit has 6 blocks of width 64. A bottleneck of rank r has a norm (128), two linear
        # layers (65 r and 64 r + 64) and a scale: 129 r + 193.
        (AdapterConfig(), 47, 6 * (129 + 193)),
        (AdapterConfig(), 100, 6 * (129 * 4 + 193)),
        (AdapterConfig(), 1000, 6 * (129 * 32 + 193)),
        (AdapterConfig(rank=3, target_modules=("blocks.[45]",)), 1000, 2 * (129 * 3 + 193)),
        # LoRA adds r times the layer's inputs and outputs.
        (AdapterConfig(kind="lora"), 2, 6 * 8 * (64 + 192)),
        (AdapterConfig(kind="lora", rank=2, target_modules=("attn.proj",)), 2, 6 * 2 * (64 + 64)),
    ],
)
def test_adapters_have_the_requested_size_and_start_as_the_identity(config, class_count, expected):
    network, images = create_adapted_network(config, class_count), torch.rand(2, 3, 32, 32)
    assert count_adapter_parameters(network) == expected
    assert_close(network.embed(images), create_adapted_network(None).embed(images))


def test_an_adapter_bypasses_layer_scale_and_follows_stochastic_depth():
    # The layer scales silence both branches, which leaves the adapter's bias of 3.
    block = AdaptedBlock(Block(8, 2, init_values=1e-30), rank=1)
    nn.init.constant_(block.adapter[3].bias, 3)
    block.block.drop_path2 = DropPath(0.5)
    tokens = torch.ones(64, 1, 8)
    assert block.eval()(tokens).unique().tolist() == [1 + 3]
    assert block.train()(tokens).unique().tolist() == [1, 1 + 3 / 0.5]


def test_lora_adds_the_product_of_its_factors():
    update = LowRankUpdate(nn.Linear(2, 2), rank=1)
    update.load_state_dict(
        {"0.weight": torch.tensor([[1.0, 2]]), "1.weight": torch.tensor([[10.0], [100]])}
    )
    assert update(torch.eye(2)).tolist() == [[11, 20], [100, 201]]


@pytest.mark.parametrize(
    ("kind", "frozen_name", "trained_name"),
    [
        ("adaptformer", "block.attn.qkv.weight", "adapter.3.weight"),
        ("lora", f"{LORA_WEIGHT}.original", f"{LORA_WEIGHT}.0.1.weight"),
    ],
)
def test_lift_trains_only_adapters(kind, frozen_name, trained_name, pretrained_options, tmp_path):
    images, labels = make_arrays([8, 4])
    model = tailwise.train(
        (images, labels), recipe="lift", epochs=1, settings={"adapters": {"kind": kind, "rank": 2}},
        out=tmp_path, report=False, **pretrained_options,
    )  # fmt: skip
    saved = safetensors.torch.load_file(tmp_path / "model.safetensors")
    pretrained = safetensors.torch.load_file(pretrained_options["weights"])
    prefix = "network.backbone.model.blocks.0."
    assert torch.equal(saved[prefix + frozen_name], pretrained["blocks.0.attn.qkv.weight"])
    assert saved[prefix + trained_name].shape[1] == 2
    assert saved[prefix + trained_name].any()
    assert np.array_equal(
        tailwise.load(tmp_path).probabilities(images), model.probabilities(images)
    )


@pytest.mark.parametrize(
    ("config", "backbone", "message"),
    [
        (AdapterConfig(), "test_resnet", "need a plain vision transformer"),
        (AdapterConfig(kind="lora"), "fast", "need a plain vision transformer"),
        (AdapterConfig(kind="lora", target_modules=("qkv", "qvk")), "test_vit", "'qvk', which"),
    ],
)
def test_adapters_without_a_target_are_refused(config, backbone, message):
    with pytest.raises(ConfigError, match=message):
        create_adapted_network(config, backbone=backbone)
