"""Keeps a run within its deadline when its steps take longer than planned."""

import statistics
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

_WINDOW_SIZE, _MIN_TIMED_COUNT = 32, 5


@dataclass
class Pacer:
    """Skips steps at even intervals, so that the learning-rate schedule still reaches its end.

    Attributes:
        deadline: The value of ``clock`` at which the last step should end.
        clock: Returns seconds.
    """

    deadline: float
    clock: Callable[[], float] = time.perf_counter
    _unit_seconds: deque[float] = field(default_factory=lambda: deque(maxlen=_WINDOW_SIZE))
    _running: tuple[float, float] | None = None  # the start time and the cost of the last step
    _credit: float = 0.0

    def should_skip(self, step_cost: float, remaining_cost: float) -> bool:
        """Call before each step. Costs are in any unit, and the second includes the first."""
        now = self.clock()
        if self._running:
            self._unit_seconds.append((now - self._running[0]) / self._running[1])
        fraction = 1.0
        if len(self._unit_seconds) >= _MIN_TIMED_COUNT:
            # The median ignores warm-up, checkpoints and the prediction of held-out images.
            required = remaining_cost * statistics.median(self._unit_seconds)
            fraction = min(1.0, max(0.0, self.deadline - now) / max(required, 1e-9))
        self._credit += fraction
        is_taken = self._credit >= 1
        self._credit -= is_taken
        self._running = (now, step_cost) if is_taken else None
        return not is_taken
