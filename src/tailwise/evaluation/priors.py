"""The class prior where the model is used: named, given as a mapping, or read from a file."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from tailwise.common.errors import ConfigError, DataError, suggest_name
from tailwise.data.dataset import match_class_names, to_class_name
from tailwise.data.readers.class_shares import read_class_shares

type Prior = str | Path | Mapping[str, float] | None


def is_auto_prior(prior: Prior) -> bool:
    return isinstance(prior, str) and prior == "auto"


def resolve_prior(
    prior: str | Path | Mapping[str, float], classes: Sequence[str], counts: np.ndarray
) -> np.ndarray:
    """Class probabilities ``(C,)``.

    Args:
        prior: ``"uniform"``, ``"train"``, a CSV file, or a share for each class name.
        classes: The model's class names.
        counts: Training images in each class, ``(C,)``.
    """
    if not isinstance(prior, str | Path):
        if not hasattr(prior, "items"):  # a pandas Series is no Mapping
            raise ConfigError(
                f"prior must map class names to shares, got a {type(prior).__name__}."
            )
        named_shares = [(to_class_name(name), share) for name, share in prior.items()]
        shares = _order_shares(named_shares, classes, "The prior")
    elif prior == "uniform":
        shares = np.ones(len(classes))
    elif prior == "train":
        shares = counts
    elif Path(prior).is_file():
        shares = _order_shares(read_class_shares(Path(prior)), classes, str(prior))
    else:
        raise ConfigError(f"--prior must be uniform, train, auto or a CSV file, not {prior}.")
    return shares / shares.sum()


def _order_shares(
    named_shares: list[tuple[str, float]], classes: Sequence[str], source_name: str
) -> np.ndarray:
    labels = match_class_names([name for name, _ in named_shares], classes)
    shares = np.full(len(classes), np.nan)
    for (name, share), label in zip(named_shares, labels, strict=True):
        if label < 0:
            raise DataError(
                f"{source_name} names the class {name!r}, which is not in the model's classes."
                f"{suggest_name(name, classes)}"
            )
        if not np.isnan(shares[label]):
            raise DataError(f"{source_name} names the class {name!r} twice. Keep one.")
        if not 0 <= share < math.inf:
            raise DataError(
                f"{source_name} gives {name!r} the share {share}. Use a number from 0 up."
            )
        shares[label] = share
    if np.isnan(shares).any():
        raise DataError(
            f"{source_name} lacks the class {classes[int(np.isnan(shares).argmax())]!r}. "
            "Add it, with 0 if it never occurs."
        )
    if not shares.any():
        raise DataError(f"{source_name} gives every class the share 0. At least one must occur.")
    return shares
