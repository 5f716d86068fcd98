"""The two-stage, feature-level and generative methods, against values worked out on paper."""

import math
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from helpers import make_arrays, train_tiny_model
from torch import nn
from torch.testing import assert_close

from tailwise.config import NetworkSpec, find_recipe
from tailwise.methods import LabelAwareSmoothing, LADELoss, Remix, closed_form_heads
from tailwise.methods.closed_form_heads import DiscriminantBlend
from tailwise.methods.component import Batch, HookContext
from tailwise.methods.git import GIT
from tailwise.methods.glmc import GLMC
from tailwise.methods.m2m import M2m
from tailwise.methods.objectives import FeatureWeakening, InfluenceBalanced, RobustCentroids
from tailwise.methods.transforms import AutoAugment
from tailwise.methods.two_stage import NearestMean, TauNorm
from tailwise.models.factory import create_network
from tailwise.models.network import Network
from tailwise.training.registry import build_component

DATA = make_arrays([12, 5, 2])


def make_linear_network(weight, backbone=None):
    head = nn.Linear(*torch.tensor(weight).shape[::-1])
    head.weight.data, head.bias.data = torch.tensor(weight), torch.zeros(len(weight))
    return Network(backbone or nn.Identity(), head, torch.zeros(1), torch.ones(1))


def make_batch(inputs, labels):
    def compute_loss(logits, factors=1.0):
        return (factors * F.cross_entropy(logits, labels, reduction="none")).mean()

    return Batch(inputs, labels, compute_loss, lambda: inputs, 1.0)


def make_context(network, inputs, labels, **changes):
    defaults = {
        "is_phase_start": True,
        "epochs_done": 0,
        "epoch_count": 1,
        **dict.fromkeys(("loss", "train_teacher", "sampler")),
    }
    return HookContext(
        network=network, labels=labels, class_count=int(labels.max()) + 1,
        select_rows=lambda labels, count: torch.arange(len(labels))[:count],
        load_batch=lambda rows, _: (inputs[rows], labels[rows]), **{**defaults, **changes},
    )  # fmt: skip


# The second case has more features than images, and the third a subsample for the deviation.
@pytest.mark.parametrize(("padding", "copy_count"), [(0, 1), (5, 1), (0, 300)])
def test_a_discriminant_ignores_the_variation_within_classes(padding, copy_count):
    torch.manual_seed(0)
    # The means are (5, 0) ± (1, 0), and each class varies along (1, 1), so the discriminant is
    # x - y - 5, which is ±1. The head's 3x has a deviation of 3√2, and so scales it by that.
    inputs = F.pad(torch.tensor([[7.0, 1], [5, 1], [5, -1], [3, -1]] * copy_count), (0, padding))
    network = make_linear_network([[sign * 3.0] + [0] * (1 + padding) for sign in (1, -1)])
    context = make_context(network, inputs, torch.tensor([0, 1, 0, 1] * copy_count))
    DiscriminantBlend(fraction=0.5, shrinkage=1e-3).on_before_evaluation(context)
    half = 1.5 * math.sqrt(2)
    expected = torch.tensor([1.0, -1])[:, None] * torch.tensor([1.5 + half, -half, -5 * half])
    actual = torch.column_stack([network.head.weight[:, :2], network.head.bias])
    assert_close(actual, expected, rtol=0.03, atol=0)


def test_a_discriminant_of_large_data_has_the_means_of_all_images(monkeypatch):
    # The first four images are the sample, with means of ±1. All six have means of 3 and -1.
    monkeypatch.setattr(closed_form_heads, "_COVARIANCE_IMAGE_COUNT", 4)
    inputs = torch.tensor([0.0, 2, 0, -2, 7, -1])[:, None]
    network = make_linear_network([[1.0], [-1.0]])
    context = make_context(network, inputs, torch.tensor([0, 0, 1, 1, 0, 1]))
    DiscriminantBlend(fraction=1).on_before_evaluation(context)
    assert_close(network.head(torch.tensor([[1.0], [2.0]])), torch.tensor([[0.0, 0], [1, -1]]))


@pytest.mark.parametrize("inputs", [torch.eye(2), torch.ones(2, 2)])
def test_a_discriminant_is_finite_without_variation(inputs):
    network = make_linear_network([[1.0, 0], [0, 1]])
    DiscriminantBlend().on_before_evaluation(make_context(network, inputs, torch.arange(2)))
    assert network.head.weight.isfinite().all()
    assert (network.head.weight.diagonal() > 0).all()


def test_lade_on_flat_logits():
    # With a uniform prior D is 0 for logits of 0. For logits of 1, A = D = 1, leaving λ·D².
    loss, labels = LADELoss([5, 5], strength=0.5, damping=0.2), torch.tensor([0, 1])
    assert loss(torch.zeros(2, 2), labels).tolist() == pytest.approx([math.log(2)] * 2)
    assert loss(torch.ones(2, 2), labels).tolist() == pytest.approx([math.log(2) + 0.1] * 2)


def test_label_aware_smoothing():
    # A third of the way up, the sine of 30 degrees is a half.
    assert LabelAwareSmoothing(
        [40, 20, 10], head=0.4, tail=0.1
    ).smoothing.tolist() == pytest.approx([0.4, 0.25, 0.1])
    loss = LabelAwareSmoothing([9, 1], head=0.5)(
        torch.tensor([[0.8, 0.2]]).log(), torch.tensor([0])
    )
    assert loss.item() == pytest.approx(-0.75 * math.log(0.8) - 0.25 * math.log(0.2))


def test_remix_favours_the_far_rarer_class():
    own, other = torch.tensor([0, 2, 0]), torch.tensor([2, 0, 1])
    assert Remix([30, 20, 10]).compute_label_weight(0.25, own, other).tolist() == [0, 0.25, 0.25]
    assert Remix([30, 20, 10]).compute_label_weight(0.75, own, other).tolist() == [0.75, 1, 0.75]


def test_influence_balanced_loss():
    # Flat logits miss by 1, and the features' norm is 4.
    batch = make_batch(torch.tensor([[1.0, -3]]), torch.tensor([0]))
    assert InfluenceBalanced()(
        make_linear_network([[0.0, 0], [0, 0]]), batch
    ).item() == pytest.approx(1000 * math.log(2) / 4.001)


def test_feature_weakening_mixes_only_large_classes():
    # The geometric mean is 20 and the deviation 48, so the arguments are 80/96 and -16/96.
    assert FeatureWeakening([100, 4]).limits.tolist() == pytest.approx([0.34853, 0.22921], abs=1e-5)
    spec = NetworkSpec(backbone="resnet32", image_size=8)
    # Untrained running statistics give logits so large that the loss rounds to 0.
    network = create_network(spec, 2, load_pretrained=False).train()
    sharp, images = FeatureWeakening([100, 4], softness=0.001), torch.randn(6, 3, 8, 8)
    for label in (0, 1):
        batch = make_batch(images, torch.full((6,), label))
        assert torch.equal(sharp(network, batch), batch.compute_loss(network(images))) == (
            label == 1
        )


def test_robust_centroid_loss():
    # Each image is at its centroid and 3 from the other, so its margin of 1 leaves a lead of 2.
    method, features, labels = (
        RobustCentroids([1, 1], 1),
        torch.tensor([[0.0], [3.0]]),
        torch.arange(2),
    )
    method.on_epoch_start(make_context(make_linear_network([[0.0], [0.0]]), features, labels))
    assert method.compute_robust_loss(features, labels).item() == pytest.approx(
        math.log(1 + math.exp(-2))
    )


def test_glmc_moves_from_the_plain_head_to_the_weighted_one():
    # Both heads are flat, so each mixture costs log 2, times the rare class's weight of 1.5.
    network, method = (
        make_linear_network([[0.0], [0.0]], nn.Flatten()),
        GLMC([3, 1], 1, consistency=0, nu=1),
    )
    for weight in method.plain_head.parameters():
        nn.init.zeros_(weight)
    batch = make_batch(torch.rand(4, 1, 1, 1), torch.ones(4).long())
    for done, factor in ((0, 1), (5, 0.75 + 0.25 * 1.5)):
        method.on_epoch_start(SimpleNamespace(epochs_done=done, epoch_count=10))
        assert method(network, batch).item() == pytest.approx(2 * factor * math.log(2))


def test_tau_norm_and_nearest_mean():
    network, labels = make_linear_network([[0.0, 4], [9, 0]]), torch.tensor([0, 0, 0, 1])
    features = torch.tensor([[5.0, 1], [5, 1], [5, 1], [1, 1]])
    TauNorm(tau=0.5).on_train_end(make_context(network, features, labels))
    assert network.head.weight.tolist() == [[0, 2], [3, 0]]
    NearestMean().on_train_end(make_context(network, features, labels))  # the centre is (4, 1)
    assert network(torch.tensor([[6.0, 9]])).tolist() == [[2, -2]]


def test_second_stages_change_only_what_they_train():
    plain, crt, lws = (
        train_tiny_model(DATA, recipe=name, epochs=20).network for name in ("ce", "crt", "lws")
    )
    for network in (crt, lws):
        assert_close(network.backbone.state_dict(), plain.backbone.state_dict(), atol=0, rtol=0)
    assert F.cosine_similarity(crt.head.weight, plain.head.weight).max() < 0.9
    scales = lws.head.bias / plain.head.bias
    assert (scales != 1).all()
    assert_close(lws.head.weight, scales[:, None] * plain.head.weight)
    assert [bool(phase.perturb) for phase in find_recipe("crt-dra").phases] == [False, True]


def test_m2m_turns_common_images_into_what_the_teacher_calls_rare():
    torch.manual_seed(0)
    teacher = make_linear_network([[20.0, -20], [-20, 20]], nn.Flatten())
    images = torch.tensor([[0.9, 0.1]] * 4 + [[0.5, 0.5]] * 4).view(8, 1, 1, 2)
    labels, method = torch.tensor([0] * 4 + [1] * 4), M2m([10_000, 1])
    method.on_epoch_start(SimpleNamespace(train_teacher=lambda: teacher))
    generated, _ = method(
        make_linear_network([[0.0, 0], [0, 0]], nn.Flatten()), None, images, labels
    )
    assert torch.equal(generated[:4], images[:4])
    assert (teacher(generated[4:]).softmax(dim=1)[:, 1] >= 0.9).all()


def test_git_learns_to_rebuild_and_replaces_only_rare_images():
    torch.manual_seed(0)
    network, images = make_linear_network([[0.0]] * 3), torch.rand(8, 3, 16, 16) / 4
    labels, method = (
        torch.tensor([0, 2] * 4),
        GIT([100, 30, 10], 16, cutoff=50, width=4, steps_per_epoch=10),
    )
    assert method.probabilities.tolist() == [0, 0.5, 1]

    def compute_error():
        translator, real = method.translator, 2 * images - 1
        return F.l1_loss(translator.decode(translator.content(real), translator.style(real)), real)

    before = compute_error()
    method.on_epoch_start(make_context(network, images, labels))
    assert compute_error() < before
    generated, _ = method(network, None, images, labels)
    assert (generated != images).flatten(1).any(dim=1).tolist() == [False, True] * 2 + [False] * 4


def test_git_changes_only_the_late_phase():
    settings = {"perturb.width": 4, "perturb.steps_per_epoch": 1, "perturb.cutoff": 12}
    plain, restyled = (
        [row.split(",")[3] for row in model.records["history.csv"].decode().split()[1:]]
        for model in (
            train_tiny_model(DATA, recipe="ce-drs", epochs=5),
            train_tiny_model(DATA, recipe="ce-drs-git", epochs=5, settings=settings),
        )
    )
    assert restyled[:4] == plain[:4]  # the losses before the switch
    assert restyled[4] != plain[4]


def test_the_long_recipe_overshoots_and_cuts_out():
    schedule = build_component("schedule", find_recipe("vs-tla-adrw-long").schedule)
    assert [schedule(done, 400) for done in (0, 9, 10, 320)] == pytest.approx([0.2, 2, 1, 0.01])
    torch.manual_seed(0)
    blank = AutoAugment(cutout=0.5)(torch.rand(32, 3, 32, 32)).amax(dim=1) == 0
    # A quarter of the square, if its centre is in a corner.
    assert blank.sum(dim=(1, 2)).min() >= 64
