"""The DRA paper's shift study: how much is lost because a rare class's few images misrepresent it.

An oracle draws labels as the long tail does, but images from the whole balanced set. It sees
extra data, so it is an upper bound, not a method.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tailwise.common.errors import ConfigError
from tailwise.common.progress import SILENT, Progress
from tailwise.report.experiments import NumericCell, Sheet, render_sheet
from tailwise.report.plots import plot_lines
from tailwise.workflows.experiments.common_images import score_on_common_images
from tailwise.workflows.experiments.comparison import describe_seeds, estimate_metric
from tailwise.workflows.experiments.runs import (
    TABLE_FILES,
    Method,
    RunRequest,
    Runs,
    RunSummary,
    get_method_name,
)

DEFAULT_RECIPES = (
    "ce", "pc-softmax", "ce-drw", "ce-rw", "crt", "lws",
    "ce-drw+crt", "ce-drw+lws", "ce-rw+crt", "ce-rw+lws",
)  # fmt: skip
_VARIANTS: dict[str, dict[str, Any]] = {"long-tailed": {}, "shift removed": {"remove_shift": True}}


def study(
    data: Any,
    *,
    out: str | Path,
    imbalance: str | None = "lt:100",
    recipes: Sequence[Method] = DEFAULT_RECIPES,
    seeds: int = 1,
    concurrency: int | None = None,
    progress: Progress = SILENT,
    **options: Any,
) -> dict[str, Any]:
    """Each recipe with and without the shift, and the first also on all the balanced ``data``.

    ``X+Y`` names the features of X under the head of Y. The plots are of the first recipe.
    ``imbalance`` is the long tail to draw; the other arguments are those of `compare`.
    """
    if not imbalance:
        raise ConfigError("The study draws its own long tail. Pass --imbalance, like lt:100.")
    runs = Runs(
        data, Path(out), "study", {**options, "imbalance": imbalance}, progress, concurrency
    )
    for recipe in runs.check(list(recipes), seeds, TABLE_FILES):
        if recipe.calibrate or recipe.fixed_features:
            raise ConfigError(
                f"The study needs published recipes without calibration, and {recipe.name} is none."
            )
    rows = [(recipe, *variant) for recipe in recipes for variant in _VARIANTS.items()]
    rows.append((recipes[0], "balanced", {"imbalance": None}))
    requests = [
        RunRequest(recipe, seed, variant, overrides)
        for recipe, variant, overrides in rows
        for seed in range(seeds)
    ]
    results: dict[tuple[str, str], list[RunSummary]] = defaultdict(list)
    for request, run in zip(requests, runs.train_all(requests), strict=True):
        results[get_method_name(request.method), request.variant].append(run)
    duplicates_note = score_on_common_images(
        runs, [run for group in results.values() for run in group]
    )
    first = get_method_name(recipes[0])
    plotted = {variant: group for (name, variant), group in results.items() if name == first}
    counts = plotted["long-tailed"][0]["counts"]
    class_scores = plotted["long-tailed"][0]["metrics"]["per_class"]
    measured = [name for name, scores in class_scores.items() if scores["support"]]
    ranked = sorted(measured, key=lambda name: -counts[name])

    def average_by_rank(
        get_value: Callable[[RunSummary, str], float],
    ) -> dict[str, dict[float, float]]:
        return {
            variant: {
                rank: np.mean([get_value(run, name) for run in group])
                for rank, name in enumerate(ranked, 1)
            }
            for variant, group in plotted.items()
        }

    sweeps = {variant: _average_sweeps(plotted[variant]) for variant in _VARIANTS}
    rank_label = "Class, from the largest to the smallest"
    sheet = Sheet(
        title="Shift study",
        method=(
            f"Accuracy and ECE in %, with the long tail {imbalance}: {describe_seeds(seeds)}. "
            "The best τ is a measurement on the scored split, and no model uses it. "
            f"The plots are of {first}.{duplicates_note}"
        ),
        header=["recipe", "data", "balanced accuracy", "ECE", "feature deviation", "best τ"],
        rows=[_build_row(name, variant, group) for (name, variant), group in results.items()],
        plots={
            "The τ sweep": plot_lines(sweeps, "τ", "Balanced accuracy"),
            "Recall": plot_lines(
                average_by_rank(lambda run, name: run["metrics"]["per_class"][name]["recall"]),
                rank_label,
                "Recall",
            ),
            "Feature deviation": plot_lines(
                average_by_rank(lambda run, name: run["feature_deviation"][name]),
                rank_label,
                "Feature deviation",
            ),
        },
    )
    runs.write_outputs(render_sheet(sheet))
    keys = ("recipe", "seed", "metrics", "tau_sweep", "feature_deviation")
    run_records = [
        {"data": variant, **{k: run[k] for k in keys}}
        for (_, variant), group in results.items()
        for run in group
    ]
    return {"folder": str(out), "runs": run_records, "table": sheet.to_dict()}


def _average_sweeps(runs: list[RunSummary]) -> dict[float, float]:
    return {
        float(tau): np.mean([run["tau_sweep"][tau] for run in runs]) for tau in runs[0]["tau_sweep"]
    }


def _build_row(name: str, variant: str, runs: list[RunSummary]) -> list[str | NumericCell | None]:
    sweep = _average_sweeps(runs)
    deviation = np.mean([list(run["feature_deviation"].values()) for run in runs])
    best_tau = max(sweep, key=lambda tau: (sweep[tau], -abs(tau)))
    scores = [estimate_metric(runs, metric) for metric in ("balanced_accuracy", "ece")]
    return [
        name,
        variant,
        *(score.to_cell() if score else None for score in scores),
        NumericCell(float(deviation), digits=3),
        NumericCell(best_tau, digits=2),
    ]
