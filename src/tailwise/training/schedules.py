"""Schedules: the learning-rate multiplier after ``done`` of ``epochs`` epochs."""

import math
from dataclasses import dataclass

_EPSILON = 1e-9


@dataclass(frozen=True, kw_only=True)
class Steps:
    """The papers' schedule: a warm-up by whole epochs, then drops at fractions of the run.

    >>> [Steps(warmup=0.025, drops=(0.8,), factor=0.5)(done, 200) for done in (0.9, 1, 159.9, 160)]
    [0.2, 0.4, 1.0, 0.5]
    """

    warmup: float = 0.0
    peak: float = 1.0  # where the warm-up ends, before the rate falls back to the full one
    drops: tuple[float, ...] = ()
    factor: float = 0.1

    def __call__(self, done: float, epochs: float) -> float:
        epoch, warmup_epochs = math.floor(done) + 1, self.warmup * epochs
        # A short run has too few epochs to warm up by, so there the rate rises with every step.
        position = epoch if warmup_epochs >= 2 else done + warmup_epochs / 20
        warmup_factor = (
            self.peak * position / warmup_epochs
            if 0 < position <= warmup_epochs + _EPSILON
            else 1.0
        )
        return warmup_factor * self.factor ** sum(
            done + _EPSILON >= at * epochs for at in self.drops
        )


@dataclass(frozen=True)
class Cosine:
    """Half a cosine wave down to zero, set once an epoch.

    Over less than five epochs it is set at every step, or the rate would never get low.

    >>> Cosine()(5.9, 10), Cosine()(0.5, 1)
    (0.5, 0.5)
    """

    def __call__(self, done: float, epochs: float) -> float:
        position = math.floor(done) if epochs >= 5 else done
        return (1 + math.cos(math.pi * position / epochs)) / 2


@dataclass(frozen=True, kw_only=True)
class Linear:
    """A straight line from ``start`` to ``end``, with a warm-up over the fraction ``warmup``."""

    start: float = 1.0
    end: float = 0.0
    warmup: float = 0.0

    def __call__(self, done: float, epochs: float) -> float:
        fraction = done / epochs
        warmup_factor = min(1.0, 0.1 + fraction / self.warmup) if self.warmup else 1.0
        return warmup_factor * (self.start + (self.end - self.start) * fraction)
