import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tailwise.methods import DRA, WRM, VSLoss, dra

COUNTS = [100, 10, 1]
CIFAR_10_LT = [5000, 2997, 1796, 1077, 645, 387, 232, 139, 83, 50]


def make_network_and_batch():
    torch.manual_seed(0)
    network = nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten(), nn.Linear(36, 3)
    )
    return network, torch.randn(40, 3, 5, 5), torch.arange(40) % 3


def run_algorithm_1(network, loss, image, label, penalty, tolerance, squared):
    """Return one image's points 5 to 9, and the index of its last step."""
    point, kept = image.clone(), []
    for j in range(10):
        u = point.clone().requires_grad_()
        cost = (u - image).square().sum() / 2 if squared else (u - image).norm()
        (gradient,) = torch.autograd.grad(
            penalty * cost - loss(network(u[None]), label[None])[0], u
        )
        if j >= 5:
            kept.append(point)
        point = point - min(0.1, 1 / penalty) * gradient
        if gradient.norm() <= tolerance:
            break
    return torch.stack(kept + [point] * (5 - len(kept))), j


@pytest.mark.parametrize("masked", [False, True], ids=["as on a CPU", "as on a GPU"])
@pytest.mark.parametrize(("tolerance", "squared"), [(0.0, True), (0.05, True), (0.0, False)])
def test_equals_algorithm_1(tolerance, squared, masked, monkeypatch):
    if masked:
        monkeypatch.setattr(dra, "_count_required_rows", len)
    network, images, labels = make_network_and_batch()
    loss, strength = VSLoss(COUNTS, gamma=0.1, tau=1), 20 if squared else 0.2
    method = DRA(COUNTS, strength=strength, tolerance=tolerance, squared=squared)

    points, repeated = method(network, loss, images, labels)

    penalties = [strength * (n / 111) ** 0.5 for n in COUNTS]
    expected, stops = zip(
        *(
            run_algorithm_1(network.eval(), loss, x, y, penalties[y], tolerance, squared)
            for x, y in zip(images, labels, strict=True)
        ),
        strict=True,
    )
    assert_close(points, torch.stack(expected, dim=1).flatten(0, 1), atol=1e-5, rtol=1e-4)
    assert repeated.tolist() == labels.tolist() * 5
    assert not tolerance or min(stops) < 5 < max(stops)


def test_worked_sequence():
    arguments = nn.Identity(), lambda u, _: u[:, 0], torch.zeros(1, 1), torch.zeros(1).long()
    points, _ = DRA([1], strength=2, tolerance=0)(*arguments)
    assert points[[0, 4], 0].tolist() == pytest.approx([0.33616, 0.43289], abs=1e-5)
    points, _ = WRM([1], strength=2, tolerance=0)(*arguments)
    assert points[:, 0].tolist() == pytest.approx([0.44631], abs=1e-5)


def test_worked_penalties():
    penalties = DRA(CIFAR_10_LT, strength=1).penalties
    assert penalties[[0, 9]].tolist() == pytest.approx([0.63485, 0.06348], abs=1e-5)
    assert WRM([9, 5, 3, 1], strength=6).penalties.tolist() == [3] * 4


def test_leaves_the_network_as_it_was():
    network, images, labels = make_network_and_batch()
    before = copy.deepcopy(network.state_dict())
    DRA(COUNTS, strength=1e9)(network, VSLoss(COUNTS), images, labels)
    assert_close(network.state_dict(), before, atol=0, rtol=0)
    assert all(module.training for module in network.modules())
    assert all(weight.grad is None for weight in network.parameters())


def ascend_linear_loss(method, images, labels, scale=1.0):
    """Return the last offsets, for a loss whose gradient is ``scale`` * (0.6, 0.8)."""
    gradient = scale * torch.tensor([0.6, 0.8])
    points, _ = method(nn.Identity(), lambda logits, _: logits @ gradient, images, labels)
    return points[-len(images) :] - images


@pytest.mark.parametrize("scale", [1e-30, 1e-3, 1, 1e6])
@pytest.mark.parametrize("step_size", [0.1, 0.5, 3])
def test_each_class_moves_by_its_radius_at_any_loss_scale(scale, step_size):
    # The norms are 5, 5, 5 and 10. The radii are 0.2 of that, times 1/4, 1/2, 1 and 1.
    images = torch.tensor([[3.0, -4], [0, 5], [5, 0], [10, 0]])
    method = DRA([16, 4, 1], movement=0.2, beta=0.5, step_size=step_size, tolerance=0)

    offsets = ascend_linear_loss(method, images, torch.tensor([0, 1, 2, 2]), scale)

    assert_close(offsets, torch.tensor([[0.15, 0.2], [0.3, 0.4], [0.6, 0.8], [1.2, 1.6]]))


def test_wrm_moves_every_class_by_the_same_radius():
    offsets = ascend_linear_loss(WRM([16, 1], movement=0.2), 5 * torch.eye(2), torch.arange(2))
    assert_close(offsets, torch.tensor([[0.6, 0.8], [0.6, 0.8]]))


@pytest.mark.parametrize(
    ("options", "image", "scale"),
    [({"movement": 0}, 1, 1), ({"step_size": 0}, 1, 1), ({}, 0, 1), ({}, 1, 0)],
    ids=["movement", "step_size", "image", "gradient"],
)
def test_a_zero_leaves_the_image_unchanged(options, image, scale):
    images, labels = torch.full((1, 2), float(image)), torch.zeros(1).long()
    assert ascend_linear_loss(DRA([1], **options), images, labels, scale).tolist() == [[0, 0]]


def test_a_fitted_image_moves_towards_the_boundary_in_half_precision():
    # The margin of 40 makes the gradient e**-40, far below float16's smallest number.
    network = nn.Linear(2, 2, bias=False)
    network.weight.data = torch.tensor([[1.0, 0], [-1, 0]])
    arguments = network, VSLoss([1, 1]), torch.tensor([[20.0, 0]]), torch.zeros(1).long()
    with torch.autocast("cpu", torch.float16):
        network.register_forward_hook(lambda module, inputs, logits: logits.float())
        assert DRA([1, 1], movement=0.1)(*arguments)[0][-1].tolist() == pytest.approx([18, 0])
        assert DRA([1, 1], strength=10)(*arguments)[0][-1].tolist() == [20, 0]


def test_no_point_leaves_its_radius_and_every_loss_rises():
    network, images, labels = make_network_and_batch()
    loss = VSLoss(COUNTS, tau=1)

    points = DRA(COUNTS, movement=0.1, beta=1)(network.eval(), loss, images, labels)[0]

    points = points.unflatten(0, (5, 40))
    radii = torch.tensor([0.001, 0.01, 0.1])[labels] * images.flatten(1).norm(dim=1)
    assert ((points - images).flatten(2).norm(dim=2) <= radii * 1.001).all()
    assert (loss(network(points[-1]), labels) > loss(network(images), labels)).all()


@pytest.mark.parametrize("name", ["strength", "movement", "beta", "step_size", "tolerance"])
@pytest.mark.parametrize("value", [-1.0, float("nan"), float("inf")])
def test_an_invalid_option_is_named(name, value):
    with pytest.raises(ValueError, match=f"{name} .* got {value}"):
        DRA(COUNTS, **{name: value})
