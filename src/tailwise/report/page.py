"""Builds the context of the report's template and renders it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import PureWindowsPath
from typing import Any

import numpy as np

from tailwise.data.audit import summarize_problems
from tailwise.data.dataset import Problem
from tailwise.evaluation.diagnostics import (
    CONFIDENT_PROBABILITY,
    MAX_SUSPECTED_LABELS,
    Diagnostics,
    find_mistakes,
    find_suspected_labels,
)
from tailwise.evaluation.scoring import Evaluation, ScoredImages
from tailwise.report import classes, differences, plots, recall_chart
from tailwise.report.confusions import Confusions
from tailwise.report.findings import build_verdict
from tailwise.report.html import render_template
from tailwise.report.thresholds import build_threshold_context
from tailwise.report.thumbnails import build_gallery, encode_trajectories
from tailwise.storage.model_format import ModelMetadata

_MAX_TABLE_ROWS = 10_000
_CURVE_LABELS = {"loss": "Training loss", "val_balanced_accuracy": "Balanced accuracy (validation)"}
_MEASURE_LABELS = {
    "feature_deviation": "Feature deviation",
    "bound_terms": "Term of the bound",
    "movement": "Mean distance moved",
    "loss_rise": "Mean rise in loss",
}


@dataclass(frozen=True, kw_only=True)
class ReportContent:
    """What a report shows. An evaluation's report needs only the first three fields."""

    metadata: ModelMetadata
    evaluation: Evaluation | None  # None where no image could be scored
    problems: list[Problem]
    held_out: Evaluation | None = None  # of the training images, out of fold
    training_group_counts: np.ndarray | None = None  # (C,): independent groups in each class
    diagnostics: Diagnostics = field(default_factory=Diagnostics)
    history: list[dict[str, Any]] = field(default_factory=list)
    candidates: Sequence[dict[str, Any]] = ()  # as in ``metrics.json``


def render_report(content: ReportContent) -> bytes:
    """``report.html``: one self-contained UTF-8 page."""
    metadata, diagnostics, evaluation = content.metadata, content.diagnostics, content.evaluation
    counts = np.array(metadata.counts)
    return render_template(
        "page.html",
        model=metadata,
        recipe_name=_strip_directories(str(metadata.recipe.get("name", "unknown"))),
        backbone_name=_strip_directories(metadata.network.backbone),
        evaluation=evaluation,
        is_training_fit=evaluation is not None and evaluation.split == "train",
        confident_probability=CONFIDENT_PROBABILITY,
        problems=summarize_problems(content.problems),
        suspects=diagnostics.held_out and _build_suspects_context(diagnostics.held_out),
        candidates=content.candidates,
        curves={
            label: plots.plot_training_curve(content.history, key, label)
            for key, label in _CURVE_LABELS.items()
            if any(key in row for row in content.history)
        },
        measures={
            key: plots.plot_by_count(counts, values, label)
            for key, label in _MEASURE_LABELS.items()
            if (values := getattr(diagnostics, key)) is not None and np.isfinite(values).any()
        },
        trajectories=(
            None
            if diagnostics.paths is None
            else encode_trajectories(np.asarray(diagnostics.paths))
        ),
        **(_build_scores_context(content, evaluation, counts) if evaluation else {}),
    )


def _strip_directories(name: str) -> str:
    """Reduce an absolute path in a recipe's or backbone's ``name`` to its last component."""
    return PureWindowsPath(name).name if re.search(r"(^|:)[/\\]", name) else name


def _build_scores_context(
    content: ReportContent, evaluation: Evaluation, counts: np.ndarray
) -> dict[str, Any]:
    scored, confusions = evaluation.scored, Confusions(evaluation.scored)
    findings = classes.build_class_findings(evaluation, counts, content.training_group_counts)
    unmeasured = [finding for finding in findings if not finding.support]
    mistakes = find_mistakes(scored)
    confident_mistakes = find_mistakes(scored, CONFIDENT_PROBABILITY)
    comparison = evaluation.against
    return {
        "verdict": build_verdict(evaluation, counts, content.held_out),
        "class_rows": [*classes.sort_worst_first(findings), *unmeasured][:_MAX_TABLE_ROWS],
        "has_training_groups": content.training_group_counts is not None,
        "thresholds": classes,
        "chart": recall_chart.build_recall_chart(findings),
        "layout": recall_chart,
        "advice": classes.build_collection_advice(findings),
        "pairs_by_count": confusions.list_by_count(),
        "pairs_by_rate": confusions.list_by_rate(),
        "matrix": confusions.build_matrix(counts),
        "mistake_count": len(mistakes),
        "confident_mistake_count": len(confident_mistakes),
        "mistakes": build_gallery(
            scored, confident_mistakes if len(confident_mistakes) else mistakes
        ),
        "reliability_plot": plots.plot_reliability(
            scored.confidence, scored.predicted == scored.images.labels
        ),
        "precision_recall": build_threshold_context(scored, counts),
        "comparison": comparison
        and {
            "sentences": differences.describe_comparison(comparison),
            "header": differences.DIFFERENCE_HEADER,
            "rows": differences.list_difference_rows(comparison, _MAX_TABLE_ROWS),
        },
        "tau_plot": plots.plot_tau_sweep(evaluation.tau_sweep),
    }


def _build_suspects_context(held_out: ScoredImages) -> dict[str, Any]:
    indices = find_suspected_labels(held_out)
    return {
        "count": len(indices),
        "checked_count": len(held_out.images),
        "max_listed_count": MAX_SUSPECTED_LABELS,
        "gallery": build_gallery(held_out, indices),
    }
