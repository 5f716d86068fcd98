"""SAM, Muon, Mixup, the samplers and the augmentations."""

import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from tailwise.methods import SAM, BalancedSampler, Mixup, Muon, PowerSampler, ShuffleSampler
from tailwise.methods.transforms import CropFlip, Distort, ResizedCrop
from tailwise.training.optimizers import build_sgd


def make_backward(compute):
    def backward():
        loss = compute()
        loss.backward()
        return loss

    return backward


def test_sam_takes_the_gradient_after_an_ascent_step():
    # For |w|²/2 at (3, 4) the ascent direction is (0.6, 0.8), and the gradient is the point.
    layer = nn.Linear(2, 1, bias=False)
    layer.weight.data = torch.tensor([[3.0, 4.0]])
    SAM(radius=0.5)(layer, make_backward(lambda: layer.weight.square().sum() / 2))
    assert_close(layer.weight.grad, torch.tensor([[3.3, 4.4]]))
    assert layer.weight.tolist() == [[3, 4]]


@pytest.mark.parametrize("radius", [0.0, 0.5])
def test_sam_updates_batch_statistics_once(radius):
    network = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
    plain, inputs = copy.deepcopy(network), torch.randn(8, 3)
    plain(inputs).square().mean().backward()
    SAM(radius=radius)(network, make_backward(lambda: network(inputs).square().mean()))
    assert_close(network.state_dict(), plain.state_dict(), atol=0, rtol=0)
    assert torch.equal(network[0].weight.grad, plain[0].weight.grad) == (radius == 0)


@pytest.mark.parametrize("bad_pass", [0, 1])
@pytest.mark.parametrize("kind", ["sgd", "muon"])
def test_a_non_finite_pass_leaves_the_weights(kind, bad_pass):
    layer = nn.Conv2d(2, 2, 1, bias=False)
    optimizer = build_sgd(layer)[0] if kind == "sgd" else Muon(layer.parameters())
    scaler, before = torch.amp.GradScaler("cpu"), layer.weight.clone()

    def step(factors):
        SAM()(layer, make_backward(lambda: scaler.scale(layer.weight.sum() * factors.pop(0))))
        scaler.step(optimizer)
        scaler.update()

    step([torch.inf, 1.0] if bad_pass == 0 else [1.0, torch.inf])
    assert torch.equal(layer.weight, before)
    step([1.0, 1.0])
    assert layer.weight.isfinite().all()
    assert not torch.equal(layer.weight, before)


def test_muon_steps_equally_in_strong_and_weak_directions():
    weight = nn.Parameter(torch.eye(2).view(2, 2, 1, 1))
    weight.grad = torch.tensor([[10.0, 0], [0, 1]]).view(2, 2, 1, 1)
    Muon([weight], lr=0.1).step()
    steps = (1 - weight.view(2, 2).diagonal()) / 0.1
    assert ((steps > 0.6) & (steps < 1.3)).all()


@pytest.mark.parametrize("cutmix", [0.0, 1.0])
def test_mixed_labels_match_mixed_pixels(cutmix):
    torch.manual_seed(1)
    labels = torch.arange(8)
    mixed, targets = Mixup(cutmix=cutmix)(
        labels.float().view(8, 1, 1, 1).expand(8, 3, 16, 16), labels
    )
    assert 0 < targets[1][1] < 1
    assert_close(mixed.mean(dim=(1, 2, 3)), sum(share * target for target, share in targets))


CLASS_SIZES = st.lists(st.integers(1, 60), min_size=2, max_size=6)


def make_labels(sizes):
    return torch.repeat_interleave(torch.tensor(sizes))


@given(CLASS_SIZES)
def test_shuffling_draws_each_image_once(sizes):
    drawn = ShuffleSampler()(make_labels(sizes), sum(sizes))
    assert sorted(drawn.tolist()) == list(range(sum(sizes)))


@given(CLASS_SIZES)
def test_balanced_sampling_is_uniform_over_classes(sizes):
    labels = make_labels(sizes)
    drawn = BalancedSampler()(labels, 20_000, torch.Generator().manual_seed(0))
    assert (labels[drawn].bincount() / 20_000 - 1 / len(sizes)).abs().max() < 0.02


@given(CLASS_SIZES, st.floats(0, 1), st.integers(1, 500))
def test_power_sampling_is_within_one_draw_of_expectation(sizes, power, draws):
    labels = make_labels(sizes)
    draw_counts = PowerSampler(power=power)(labels, draws).bincount(minlength=len(labels))
    total = sum(n**power for n in sizes)
    expected = torch.tensor([draws * n**power / total / n for n in sizes])[labels]
    assert (draw_counts - expected).abs().max() < 1 + 1e-4


def test_crop_flip_gives_every_shifted_and_mirrored_window():
    torch.manual_seed(0)
    image = torch.rand(3, 4, 4)
    padded = nn.functional.pad(image, (1, 1, 1, 1))
    windows = [padded[:, y : y + 4, x : x + 4] for y in range(3) for x in range(3)]
    expected = {tuple(w.flatten().tolist()) for one in windows for w in (one, one.flip(2))}
    crops = CropFlip(padding=1)(image.expand(400, 3, 4, 4))
    assert {tuple(crop.flatten().tolist()) for crop in crops} == expected


def test_distortion_of_zero_changes_nothing():
    images = torch.rand(4, 3, 8, 8)
    assert_close(Distort(8, shift=0, zoom=0, turn=0, jitter=0, flip=False)(images), images)


def test_light_and_sharpness_vary_within_their_limits():
    torch.manual_seed(0)
    no_geometry = {"shift": 0, "zoom": 0, "turn": 0, "jitter": 0, "flip": False}
    tinted = Distort(4, tint=math.log(2), **no_geometry)(torch.full((500, 3, 4, 4), 0.25))
    assert [tinted.min(), tinted.max()] == pytest.approx([1 / 16, 1 / 2], abs=0.005)
    # A dot of 0.45 blurs to 0.05.
    dots = nn.functional.pad(torch.full((500, 3, 1, 1), 0.45), (2, 2, 2, 2))
    centres = Distort(5, sharpen=0.5, **no_geometry)(dots)[:, :, 2, 2]
    assert [centres.min(), centres.max()] == pytest.approx([0.25, 0.65], abs=0.005)


def test_resized_crops_stay_inside_the_image():
    # A reflection at the border would make a ramp turn back.
    ramp = torch.linspace(0, 1, 32).expand(200, 3, 32, 32)
    crops = ResizedCrop(8, flip=False)(ramp)
    assert crops.shape == (200, 3, 8, 8)
    assert (crops.diff(dim=3) > 0).all()
