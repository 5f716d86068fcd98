"""The files of a model directory that describe its run: metrics, history and report."""

import csv
import io
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tailwise.common.files import encode_csv, encode_json
from tailwise.data.dataset import Problem
from tailwise.data.redaction import PathRedactor
from tailwise.evaluation.diagnostics import Diagnostics, list_suspected_labels
from tailwise.evaluation.metrics import Metrics
from tailwise.evaluation.scoring import Evaluation, ScoredImages
from tailwise.report.findings import build_verdict
from tailwise.storage.metadata import ModelMetadata
from tailwise.storage.model_format import HELD_OUT_FILE, HISTORY_FILE, METRICS_FILE, REPORT_FILE
from tailwise.workflows.reporting import redact_evaluation

_PROBABILITY_DECIMALS = 7


@dataclass(frozen=True, kw_only=True)
class RunResult:
    metadata: ModelMetadata
    evaluation: Evaluation | None  # the headline; None where every image was trained on
    metrics_as_given: Metrics | None  # of the test split, where the headline differs from that
    held_out: Evaluation | None
    test_fingerprint: str | None
    group_column: str | None
    training_group_counts: np.ndarray  # (C,)
    problems: list[Problem]
    diagnostics: Diagnostics
    history: list[dict[str, Any]]
    # What training chose among: name, held_out_balanced_accuracy, seconds and selected.
    candidates: Sequence[dict[str, Any]] = ()


def build_records(
    result: RunResult,
    redactor: PathRedactor,
    *,
    report: bool,
    previous_summary: dict[str, Any] | None = None,
    previous_records: Mapping[str, bytes] | None = None,
) -> dict[str, bytes]:
    """The files' contents by name, with every path relative to DATA.

    When a finished run is scored again, ``previous_summary`` and ``previous_records`` supply what
    only training knows.
    """
    held_out = result.held_out and redact_evaluation(result.held_out, redactor)
    result = replace(
        result,
        evaluation=result.evaluation and redact_evaluation(result.evaluation, redactor),
        held_out=held_out,
        problems=redactor.redact_problems(result.problems),
        diagnostics=replace(result.diagnostics, held_out=held_out.scored if held_out else None),
        candidates=result.candidates or (previous_summary or {}).get("candidates", ()),
    )
    summary = _summarize_run(result)
    for key in ("held_out_balanced_accuracy", "suspected_labels", "perturbation"):
        if previous_summary and key in previous_summary:
            summary[key] = previous_summary[key]
    header = list(dict.fromkeys(key for row in result.history for key in row))
    records = {
        METRICS_FILE: encode_json(summary),
        HISTORY_FILE: encode_csv(header, (list(map(row.get, header)) for row in result.history)),
    }
    if held_out:
        records[HELD_OUT_FILE] = _encode_held_out(held_out.scored)
    elif previous_records and HELD_OUT_FILE in previous_records:
        records[HELD_OUT_FILE] = previous_records[HELD_OUT_FILE]
    return {**records, REPORT_FILE: _render_training_report(result)} if report else records


def decode_history(content: bytes) -> list[dict[str, Any]]:
    """The rows of ``history.csv``, without their empty cells."""
    rows = csv.DictReader(io.StringIO(content.decode()))
    return [{key: json.loads(cell) for key, cell in row.items() if cell} for row in rows]


def _encode_held_out(scored: ScoredImages) -> bytes:
    """In the order of the data. ``label_index`` indexes the probabilities, as cleanlab requires."""
    images, probabilities = scored.images, scored.probabilities
    assert probabilities is not None
    header = ["path", "label", "label_index", *(f"probability_{name}" for name in images.classes)]
    rows = (
        [
            images.name(index),
            images.classes[images.labels[index]],
            images.labels[index],
            *probabilities[index].astype(float).round(_PROBABILITY_DECIMALS).tolist(),
        ]
        for index in np.argsort(images.rows).tolist()
    )
    return encode_csv(header, rows)


def _summarize_run(result: RunResult) -> dict[str, Any]:
    metadata, evaluation, held_out = result.metadata, result.evaluation, result.held_out
    diagnostics, epoch_seconds = result.diagnostics, Counter[int]()
    for row in result.history:
        epoch_seconds[row["epoch"]] += row["seconds"]
    summary = {
        "recipe": metadata.recipe["name"],
        **{key: metadata.run[key] for key in ("seed", "imbalance", "draw_seed")},
        "epoch_seconds": list(epoch_seconds.values()),
        "group_column": result.group_column,
        "split": evaluation and evaluation.split,
        "test_fingerprint": result.test_fingerprint,
        "metrics": evaluation and evaluation.to_dict(),
        # For comparing settings without selecting on the test split.
        "held_out_balanced_accuracy": held_out and held_out.balanced_accuracy,
        "candidates": list(result.candidates),
        "problems": [problem.to_dict() for problem in result.problems],
        "suspected_labels": list_suspected_labels(held_out.scored) if held_out else [],
    }
    if result.metrics_as_given:
        summary["metrics_as_given"] = result.metrics_as_given.to_dict()
    if evaluation:
        summary["verdict"] = build_verdict(evaluation, np.array(metadata.counts), held_out)
        summary["tau_sweep"] = evaluation.tau_sweep
    if diagnostics.feature_deviation is not None:
        deviations = zip(metadata.classes, diagnostics.feature_deviation.tolist(), strict=True)
        summary["feature_deviation"] = {
            name: deviation for name, deviation in deviations if np.isfinite(deviation)
        }
    if diagnostics.movement is not None and diagnostics.loss_rise is not None:
        summary["perturbation"] = {
            name: {"distance": float(distance), "loss_rise": float(loss_rise)}
            for name, distance, loss_rise in zip(
                metadata.classes, diagnostics.movement, diagnostics.loss_rise, strict=True
            )
            if not np.isnan(distance)
        }
    return summary


def _render_training_report(result: RunResult) -> bytes:
    from tailwise.report.page import ReportContent, render_report  # Matplotlib imports slowly

    return render_report(
        ReportContent(
            metadata=result.metadata,
            evaluation=result.evaluation,
            problems=result.problems,
            held_out=result.held_out,
            training_group_counts=result.training_group_counts,
            diagnostics=result.diagnostics,
            history=result.history,
            candidates=result.candidates,
        )
    )
