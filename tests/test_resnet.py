import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tailwise.models.resnet import ResNet32


@pytest.mark.parametrize("layer", [3, 8], ids=["same width", "strided"])
def test_folded_batch_norm_matches_the_separate_layers(layer):
    torch.manual_seed(0)
    block = ResNet32().layers[layer].double().eval()
    for norm in block.modules():
        if isinstance(norm, nn.BatchNorm2d):
            for values in (norm.weight, norm.bias, norm.running_mean):
                nn.init.normal_(values)
            norm.running_var.uniform_(0.001, 2)
    inputs = torch.randn(2, 16, 6, 6, dtype=torch.float64, requires_grad=True)
    expected = block.body(inputs)
    shortcut = torch.zeros_like(expected)
    if expected.shape == inputs.shape:
        shortcut += inputs
    else:
        shortcut[:, 8:24] = inputs[:, :, ::2, ::2]

    def compute_output_and_gradients(result):
        return result, *torch.autograd.grad(result.square().sum(), [inputs, *block.parameters()])

    assert_close(
        compute_output_and_gradients(block(inputs)),
        compute_output_and_gradients((expected + shortcut).relu()),
    )


def test_resnet32_has_the_published_shape():
    # 3x3 kernels: the stem, then 10, 1 + 9 and 1 + 9 convolutions; 2 values per normed channel.
    kernels = 3 * 16 + 10 * 16**2 + 16 * 32 + 9 * 32**2 + 32 * 64 + 9 * 64**2
    backbone, shapes = ResNet32(), []
    assert sum(p.numel() for p in backbone.parameters()) == 9 * kernels + 2 * (16 + 10 * 112)
    middle = backbone.get_middle_layer()
    middle.register_forward_hook(lambda module, inputs, output: shapes.append(output.shape))
    backbone.layers[13].register_forward_hook(lambda _, inputs, output: shapes.append(output.shape))
    assert backbone.compute_feature_count(32) == 64
    assert shapes == [(1, 32, 16, 16), (1, 64, 8, 8)]
