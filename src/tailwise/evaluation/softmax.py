"""Softmax in NumPy. Importing `scipy.special` for it would take a third of `predict`'s start."""

import numpy as np


def log_softmax(logits: np.ndarray, axis: int) -> np.ndarray:
    shifted = logits - logits.max(axis=axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=axis, keepdims=True))


def softmax(logits: np.ndarray, axis: int) -> np.ndarray:
    """Probabilities along ``axis``.

    >>> softmax(np.array([1000.0, 1000.0]), axis=0).tolist()
    [0.5, 0.5]
    """
    weights = np.exp(logits - logits.max(axis=axis, keepdims=True))
    return weights / weights.sum(axis=axis, keepdims=True)
