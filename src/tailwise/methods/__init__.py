"""Long-tail methods as plain PyTorch, for our training loop or anyone else's."""

from tailwise.methods.component import Component, HookContext
from tailwise.methods.dra import DRA, WRM
from tailwise.methods.losses import (
    FocalLoss,
    LabelAwareSmoothing,
    LADELoss,
    LDAMLoss,
    LogitAdjustedLoss,
    VSLoss,
)
from tailwise.methods.mixing import Mixup, Remix
from tailwise.methods.muon import Muon
from tailwise.methods.sam import SAM
from tailwise.methods.samplers import BalancedSampler, PowerSampler, ShuffleSampler
from tailwise.methods.weights import effective_number_weights, power_weights, weighted_mean

__all__ = [
    "DRA",
    "SAM",
    "WRM",
    "BalancedSampler",
    "Component",
    "FocalLoss",
    "HookContext",
    "LADELoss",
    "LDAMLoss",
    "LabelAwareSmoothing",
    "LogitAdjustedLoss",
    "Mixup",
    "Muon",
    "PowerSampler",
    "Remix",
    "ShuffleSampler",
    "VSLoss",
    "effective_number_weights",
    "power_weights",
    "weighted_mean",
]
