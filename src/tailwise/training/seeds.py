"""Random number generation that depends on a key alone."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import numpy as np
import torch
from torch import Tensor


def derive_seed(*key: int) -> int:
    """Hash the non-negative integers ``key`` to a 32-bit seed."""
    return int(np.random.SeedSequence([len(key), *key]).generate_state(1)[0])


class RunGenerator:
    """The random state of one run, on the host and on ``device``, seeded from ``key``.

    Dropout and users' components take no generator argument, so the state is swapped into
    torch's default generators for the duration of `activate`.
    """

    def __init__(self, device: torch.device, *key: int) -> None:
        self._device = device
        self._device_module = None if device.type == "cpu" else torch.get_device_module(device)
        devices = [torch.device("cpu"), *([device] if self._device_module else [])]
        seed = derive_seed(*key)
        self._states = [torch.Generator(one).manual_seed(seed).get_state() for one in devices]

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Draw from this generator, continuing its sequence; then restore the caller's state."""
        previous_states = self._swap_states(self._states)
        try:
            yield
        finally:
            self._states = self._swap_states(previous_states)

    def _swap_states(self, states: list[Tensor]) -> list[Tensor]:
        previous_states = [torch.get_rng_state()]
        torch.set_rng_state(states[0])
        if self._device_module:
            previous_states.append(self._device_module.get_rng_state(self._device))
            self._device_module.set_rng_state(states[1], self._device)
        return previous_states


def seeded(device: torch.device, *key: int) -> AbstractContextManager[None]:
    """Seed the default generators of the host and of ``device`` from ``key``, temporarily."""
    return RunGenerator(device, *key).activate()
