"""Expected values are derived on paper for counts (100, 10, 1)."""

import pytest
import torch
from torch.testing import assert_close

from tailwise.methods import (
    FocalLoss,
    LDAMLoss,
    LogitAdjustedLoss,
    VSLoss,
    effective_number_weights,
    power_weights,
    weighted_mean,
)

COUNTS = [100, 10, 1]
LOGITS = torch.tensor([[2.0, 1.0, 0.0], [0.5, 1.5, -0.5]])
LABELS = torch.tensor([2, 1])
EQUAL = torch.ones(3)


def build_every_loss(counts):
    return [
        VSLoss(counts),
        VSLoss(counts, gamma=0.2, tau=1.0, smoothing=0.1),
        LogitAdjustedLoss(counts),
        LDAMLoss(counts),
        FocalLoss(gamma=0.5),
    ]


@pytest.mark.parametrize(
    ("loss", "weights", "expected"),
    [
        (VSLoss(COUNTS), EQUAL, 1.40761),
        (FocalLoss(), EQUAL, 1.16365),
        (VSLoss(COUNTS), power_weights(COUNTS), 2.22579),
        (VSLoss(COUNTS), effective_number_weights(COUNTS), 2.22571),
        (LogitAdjustedLoss(COUNTS), EQUAL, 4.09427),
        (VSLoss(COUNTS, gamma=0.2), EQUAL, 1.50049),
        (VSLoss(COUNTS, gamma=0.2, tau=1), EQUAL, 4.31862),
        (LogitAdjustedLoss(COUNTS), power_weights(COUNTS, nu=0.25), 4.80813),
    ],
)
def test_worked_batch_losses(loss, weights, expected):
    assert weighted_mean(loss(LOGITS, LABELS), LABELS, weights) == pytest.approx(expected, abs=2e-5)


def test_worked_ldam_loss():
    cosines = LOGITS / 4
    assert LDAMLoss(COUNTS)(30 * cosines, LABELS).mean() == pytest.approx(15.63360, abs=1e-4)


@pytest.mark.parametrize(
    ("weights", "expected"),
    [
        (power_weights(COUNTS), [0.02703, 0.27027, 2.70270]),
        (effective_number_weights(COUNTS), [0.02716, 0.27037, 2.70247]),
        (power_weights(COUNTS, nu=0.25), [0.50500, 0.89804, 1.59696]),
    ],
)
def test_worked_weights(weights, expected):
    assert weights.tolist() == pytest.approx(expected, abs=1e-5)


def test_smoothing_moves_the_label_towards_the_prior():
    # Flat logits predict the prior (0.8, 0.2): half of -ln 0.2 = 1.60944, half its entropy 0.50040.
    loss = LogitAdjustedLoss([8, 2], smoothing=0.5)(torch.zeros(1, 2), torch.tensor([1]))
    assert loss.item() == pytest.approx(1.05492, abs=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("loss", build_every_loss([50, 0, 5]))
def test_finite_at_extreme_logits_with_an_empty_class(loss, dtype):
    logits = torch.tensor([[100.0, -100, -100]] * 3, dtype=dtype, requires_grad=True)
    values = loss(logits, torch.arange(3))
    values.sum().backward()
    assert values.isfinite().all()
    assert logits.grad.isfinite().all()


@pytest.mark.parametrize("weights", [power_weights, effective_number_weights])
def test_weights_are_finite_with_an_empty_class(weights):
    assert weights([50, 0, 5]).isfinite().all()


@pytest.mark.parametrize("loss", build_every_loss(COUNTS))
def test_a_sample_has_the_same_loss_alone_as_in_a_batch(loss):
    alone = torch.cat([loss(LOGITS[i : i + 1], LABELS[i : i + 1]) for i in range(2)])
    assert alone.shape == (2,)
    assert_close(loss(LOGITS, LABELS), alone)
