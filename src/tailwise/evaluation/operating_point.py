"""Labels that reach a requested recall for a class, or for a set of classes.

A rule adds one offset to the log probabilities of its classes, before the most probable class is
taken. The offset is a quantile of the held-out margins between those classes and the others.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tailwise.common.errors import ConfigError, suggest_name
from tailwise.data.dataset import match_class_names, to_class_name
from tailwise.evaluation.intervals import compute_rate_intervals
from tailwise.evaluation.quantiles import WeightedSample

type MinRecall = str | Sequence[str] | Mapping[Any, float] | None

_FLAG = "--min-recall (min_recall= in Python)"
_MAX_ROUNDS = 100
_TOLERANCE = 1e-3  # of a logit


@dataclass(frozen=True)
class RecallRule:
    """An image of any of ``classes`` gets one of them as its label, at the given ``rate``."""

    classes: tuple[str, ...]
    class_indices: tuple[int, ...]
    rate: float

    def __str__(self) -> str:
        return f"{','.join(self.classes)}={self.rate:g}"

    def contains(self, labels: np.ndarray) -> np.ndarray:
        return np.isin(labels, self.class_indices)


def parse_recall_rules(min_recall: MinRecall, classes: Sequence[str]) -> tuple[RecallRule, ...]:
    """The rules in ``"crack,dent=0.95"``, in a list of those, or in a mapping to rates.

    A key of the mapping is a class name or a tuple of them. ``classes`` are the model's.
    """
    requests: list[tuple[Any, Any]]
    if isinstance(min_recall, Mapping):
        requests = list(min_recall.items())
    else:
        texts = min_recall if isinstance(min_recall, list | tuple | None) else [min_recall]
        requests = [str(text).rpartition("=")[::2] for text in texts or ()]
    rules = tuple(_parse_rule(names, rate, classes) for names, rate in requests)
    named = [name for rule in rules for name in rule.classes]
    if repeated := [name for name in named if named.count(name) > 1]:
        raise ConfigError(f"{_FLAG} names the class {repeated[0]!r} twice. Keep one.")
    return rules


def check_rule_support(rule: RecallRule, labels: np.ndarray, sample: WeightedSample) -> None:
    """Raise `ConfigError` unless the held-out ``labels`` ``(N,)`` can place the threshold."""
    for name, index in zip(rule.classes, rule.class_indices, strict=True):
        if index not in labels:
            raise ConfigError(
                f"--min-recall {rule} cannot be supported: no image of {name!r} was held out in "
                "training. Collect more images of that class, and train again."
            )
    is_target = rule.contains(labels)
    if is_target.all():
        raise ConfigError(
            f"--min-recall {rule} leaves no class with held-out images to tell these from. Name "
            "only the classes to detect."
        )
    size = sample.take(is_target).effective_size + 1e-6
    if rule.rate > (max_rate := size / (size + 1)):
        raise ConfigError(
            f"--min-recall {rule} needs {math.ceil(rule.rate / (1 - rule.rate) - 1e-6):,} "
            f"independent held-out images, and the model's {is_target.sum():,} count as "
            f"{math.floor(size):,}. Ask for at most {math.floor(max_rate * 1000) / 1000:g}, or "
            "train with more images."
        )


def compute_decision_offsets(
    rules: Sequence[RecallRule], logits: np.ndarray, labels: np.ndarray, sample: WeightedSample
) -> np.ndarray:
    """Offsets ``(C,)``, for held-out calibrated ``logits`` ``(N, C)`` and ``labels`` ``(N,)``."""
    offsets = np.zeros(logits.shape[1], np.float32)
    for round_index in range(_MAX_ROUNDS):
        is_stable = round_index > 0
        for rule in rules:
            change = _compute_offset(rule, logits + offsets, labels, sample)
            # One rule can take images from another, which later rounds restore.
            if round_index == 0 or change > _TOLERANCE:
                offsets[list(rule.class_indices)] += change
                is_stable = False
        if is_stable:
            return offsets
    raise ConfigError(
        f"--min-recall {' and '.join(map(str, rules))} cannot hold together, as the model confuses "
        "these classes. Lower a rate, or name the classes as one set: CLASS,CLASS=RATE."
    )


def measure_rule(
    rule: RecallRule, labels: np.ndarray, predicted: np.ndarray, sample: WeightedSample
) -> dict[str, Any]:
    """The recall and the false alarm rate, with 95% intervals. A rate without images is None."""
    is_target, is_alarm = rule.contains(labels), rule.contains(predicted)
    result: dict[str, Any] = {}
    for name, mask in (("recall", is_target), ("false_alarm_rate", ~is_target)):
        result |= {name: None, f"{name}_interval": None}
        if mask.any():
            part = sample.take(mask)
            rate = np.average(is_alarm[mask], weights=part.weights)
            bounds = compute_rate_intervals(np.array(rate), np.array(part.effective_size))
            result |= {name: float(rate), f"{name}_interval": [float(bound) for bound in bounds]}
    return result


def _compute_offset(
    rule: RecallRule, logits: np.ndarray, labels: np.ndarray, sample: WeightedSample
) -> float:
    is_member, is_target = rule.contains(np.arange(logits.shape[1])), rule.contains(labels)
    margins = logits[:, is_member].max(axis=1) - logits[:, ~is_member].max(axis=1)
    threshold = sample.take(is_target).compute_threshold(margins[is_target], rule.rate)
    # Recall is given up only where that avoids false alarms.
    return -min(threshold, max(0.0, float(margins[~is_target].max()) + _TOLERANCE))


def _parse_rule(key: Any, rate_value: Any, classes: Sequence[str]) -> RecallRule:
    if isinstance(key, str):
        names = [key] if key in classes else [name.strip() for name in key.split(",")]
    else:
        names = list(map(to_class_name, key if isinstance(key, Iterable) else [key]))
    if not names or not all(names):
        raise ConfigError(f"{_FLAG} must be CLASS[,CLASS...]=RATE, like {classes[0]}=0.95.")
    try:
        rate = float(rate_value)
    except TypeError, ValueError:
        rate = math.nan
    if not 0 < rate < 1:
        raise ConfigError(f"{_FLAG} needs a rate between 0 and 1, like 0.95, not {rate_value}.")
    indices = match_class_names(names, classes).tolist()
    if -1 in indices:
        name = names[indices.index(-1)]
        listing = ", ".join([*classes[:10], "..."] if len(classes) > 10 else classes)
        raise ConfigError(
            f"{_FLAG} names the class {name!r}, which is not in the model's classes."
            f"{suggest_name(name, classes) or f' They are: {listing}.'}"
        )
    return RecallRule(tuple(classes[index] for index in indices), tuple(indices), rate)
