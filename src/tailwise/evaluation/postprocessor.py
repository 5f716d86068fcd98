"""From raw logits to probabilities, labels and sets, under a calibration and a class prior."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tailwise.evaluation.calibration import Calibration, compute_log_prior
from tailwise.evaluation.conformal import HeldOutScores, compute_conformity
from tailwise.evaluation.operating_point import (
    RecallRule,
    check_rule_support,
    compute_decision_offsets,
    measure_rule,
)
from tailwise.evaluation.quantiles import WeightedSample
from tailwise.evaluation.softmax import softmax

# A class with a prior of 0 gets this finite offset, which JSON can represent.
_MIN_LOG_RATIO = -1e4


@dataclass(frozen=True, kw_only=True)
class Postprocessor:
    """Its arrays are ``(C,)``, and its methods take raw logits ``(N, C)``."""

    counts: np.ndarray  # of the training images
    calibration: Calibration
    default_prior: np.ndarray  # the class prior that the calibrated logits assume
    prior: np.ndarray  # the class prior to predict for
    coverage: float | None = None
    thresholds: np.ndarray | None = None  # of conformity, for that coverage
    unknown_rate: float | None = None
    unknown_threshold: float | None = None  # of novelty, for that rate
    recall_rules: tuple[RecallRule, ...] = ()
    held_out: HeldOutScores | None = None  # with logits, if there are rules

    def __post_init__(self) -> None:
        for rule in self.recall_rules:
            check_rule_support(rule, *self._get_held_out()[1:])

    @cached_property
    def log_prior(self) -> np.ndarray:
        """The logarithm of the training prior."""
        return compute_log_prior(self.counts)

    @property
    def logit_offset(self) -> np.ndarray:
        """Probabilities are ``softmax(logits / temperature + logit_offset)``."""
        return self.adjust_logits(np.zeros(len(self.counts), np.float32))

    def compute_default_probabilities(self, logits: np.ndarray) -> np.ndarray:
        """Calibrated probabilities ``(N, C)`` under ``default_prior``."""
        return softmax(self.calibration.apply(logits, self.log_prior), axis=1)

    def adjust_logits(self, logits: np.ndarray) -> np.ndarray:
        """The logits ``(N, C)`` whose softmax is the probabilities under ``prior``."""
        with np.errstate(divide="ignore"):
            shift = np.log(self.prior / self.default_prior).clip(min=_MIN_LOG_RATIO)
        return self.calibration.apply(logits, self.log_prior) + shift.astype(np.float32)

    @cached_property
    def decision_offsets(self) -> np.ndarray:
        """The label is ``argmax(log(probabilities) + decision_offsets)``."""
        if not self.recall_rules:
            return np.zeros(len(self.counts), np.float32)
        logits, labels, sample = self._get_held_out()
        adjusted = self.adjust_logits(logits)
        return compute_decision_offsets(self.recall_rules, adjusted, labels, sample)

    def compute_decision_scores(self, logits: np.ndarray) -> np.ndarray:
        """``(N, C)`` scores, of which each row's largest is the label."""
        return self.adjust_logits(logits) + self.decision_offsets

    def describe_operating_points(self) -> list[dict[str, Any]]:
        """Each rule's held-out recall and false alarm rate, with and without the rules."""
        if not self.recall_rules:
            return []
        logits, labels, sample = self._get_held_out()
        predicted = self.compute_decision_scores(logits).argmax(axis=1)
        most_probable = self.adjust_logits(logits).argmax(axis=1)
        return [
            {
                "classes": list(rule.classes),
                "requested": rule.rate,
                "held_out": measure_rule(rule, labels, predicted, sample),
                "held_out_without": measure_rule(rule, labels, most_probable, sample),
            }
            for rule in self.recall_rules
        ]

    def compute_sets(self, logits: np.ndarray) -> np.ndarray:
        """Boolean membership ``(N, C)``. The predicted label is in every non-empty set.

        Coverage within a class does not depend on the class prior, so the thresholds apply to
        the default probabilities under any prior.
        """
        if self.thresholds is None:
            return np.zeros(logits.shape, bool)
        sets = compute_conformity(self.compute_default_probabilities(logits)) >= self.thresholds
        is_non_empty = sets.any(axis=1)
        sets &= self.prior > 0
        for scores in (self.adjust_logits(logits), self.compute_decision_scores(logits)):
            sets[np.arange(len(sets)), scores.argmax(axis=1)] = is_non_empty
        return sets

    def _get_held_out(self) -> tuple[np.ndarray, np.ndarray, WeightedSample]:
        """The raw logits ``(N, C)``, the labels ``(N,)`` and the weights."""
        held_out = self.held_out
        assert held_out and held_out.logits is not None and held_out.group_ids is not None
        sample = WeightedSample.from_labels(held_out.labels, held_out.group_ids, self.counts)
        return held_out.logits.astype(np.float32), held_out.labels, sample
