"""An in-memory cache of results, keyed by the content of arrays."""

import copy
from collections.abc import Callable

import numpy as np

from tailwise.common.cache import compute_digest


class ContentMemo[T]:
    """Holds the ``capacity`` most recently used results, for all runs of a process."""

    def __init__(self, capacity: int = 8) -> None:
        self._capacity = capacity
        self._results: dict[str, T] = {}

    def get_or_compute(self, compute: Callable[[], T], *inputs: np.ndarray | str | None) -> T:
        """Return a copy of the result of ``compute``, which ``inputs`` must determine."""
        arrays = [np.asarray(() if value is None else value) for value in inputs]
        key = compute_digest(
            repr([(array.shape, array.dtype) for array in arrays]),
            *(array.tobytes() for array in arrays),
        )
        result = self._results.pop(key, None)
        self._results[key] = result = compute() if result is None else result
        for stale_key in list(self._results)[: -self._capacity]:
            self._results.pop(stale_key, None)
        return copy.deepcopy(result)
