"""Compares recipes over seeds."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import stdtrit  # scipy.stats takes several times as long to import

from tailwise.common.errors import ConfigError
from tailwise.common.progress import SILENT, Progress
from tailwise.report.experiments import NumericCell, Sheet, render_sheet
from tailwise.report.plots import plot_intervals
from tailwise.workflows.experiments.common_images import score_on_common_images
from tailwise.workflows.experiments.runs import (
    TABLE_FILES,
    Method,
    RunRequest,
    Runs,
    RunSummary,
    get_method_name,
)


@dataclass(frozen=True)
class Estimate:
    """A mean over seeds, with half its 95% interval from Student's t; None for one seed."""

    mean: float
    margin: float | None

    @classmethod
    def from_values(cls, values: Sequence[float]) -> Estimate:
        """
        >>> str(Estimate.from_values([0.1, 0.2, 0.3]).to_cell())  # 4.303 * 0.1 / sqrt(3)
        '20.0 ± 24.8'
        """
        count, margin = len(values), None
        if count > 1:
            margin = float(stdtrit(count - 1, 0.975) * np.std(values, ddof=1) / count**0.5)
        return cls(float(np.mean(values)), margin)

    def to_cell(self) -> NumericCell:
        """In percent."""
        return NumericCell(100 * self.mean, self.margin and 100 * self.margin)


def estimate_metric(runs: Sequence[RunSummary], metric: str) -> Estimate | None:
    values = [run["metrics"][metric] for run in runs]
    return None if None in values else Estimate.from_values(values)


def describe_seeds(seeds: int) -> str:
    return f"the mean over {seeds} seeds with its 95% interval" if seeds > 1 else "one seed"


def compare(
    data: Any,
    recipes: Sequence[Method],
    *,
    out: str | Path,
    seeds: int = 3,
    baseline: str | None = None,
    concurrency: int | None = None,
    progress: Progress = SILENT,
    **options: Any,
) -> dict[str, Any]:
    """Train each recipe or preset with seeds from 0, and write the table into ``out``.

    Runs that ``out`` holds from an earlier call are not trained again.

    Args:
        data: Any DATA that `tailwise.train` takes, with a test or validation split.
        recipes: Presets, recipe names, TOML files or `Recipe` objects.
        out: The experiment's directory.
        seeds: The number of seeds.
        baseline: The recipe that differences are paired against; by default the first.
        concurrency: The maximum number of runs that train at once, as memory allows; by default
            16 on a GPU and 1 elsewhere. It does not change the results.
        progress: Receives notes and progress.
        **options: Arguments of `tailwise.train`.

    Returns:
        The object that ``tailwise compare --json`` prints.
    """
    runs = Runs(data, Path(out), "compare", options, progress, concurrency)
    runs.check(list(recipes), seeds, TABLE_FILES)
    names = [get_method_name(recipe) for recipe in recipes]
    baseline = get_method_name(baseline) if baseline else names[0]
    if baseline not in names:
        raise ConfigError(f"--baseline {baseline} is not among the recipes: {', '.join(names)}.")
    results = runs.train_all(
        [RunRequest(recipe, seed) for seed in range(seeds) for recipe in recipes]
    )
    duplicates_note = score_on_common_images(runs, results)
    by_name = {name: [run for run in results if run["recipe"] == name] for name in names}
    summary = [_summarize_recipe(name, group, by_name[baseline]) for name, group in by_name.items()]
    concurrency_note = (
        " Runs trained concurrently, so each has its part of the elapsed time; pass "
        "--concurrency 1 to compare their costs."
    ) * (runs.concurrency > 1 and len(results) > 1)
    columns = ("balanced_accuracy", "difference", "many", "medium", "few", "ece")
    sheet = Sheet(
        title="Comparison",
        method=(
            f"In %, on the {results[0]['split']} split: {describe_seeds(seeds)}. Differences are "
            f"paired by seed against {baseline}. Seconds are of training, shared phases included."
            f"{concurrency_note}{duplicates_note}"
        ),
        header=[
            "recipe",
            "balanced accuracy",
            "difference",
            "many",
            "medium",
            "few",
            "ECE",
            "seconds",
        ],
        rows=[
            [
                row["recipe"],
                *(row[key] and row[key].to_cell() for key in columns),
                NumericCell(row["seconds"], digits=0),
            ]
            for row in summary
        ],
        plots={
            caption: plot_intervals(
                names, [(row[key].mean, row[key].margin or 0) for row in summary], caption
            )
            for key, caption in (
                ("balanced_accuracy", "Balanced accuracy"),
                ("difference", "Paired difference"),
            )
        },
    )
    runs.write_outputs(render_sheet(sheet))
    return {
        "folder": str(out),
        "runs": [
            {key: run[key] for key in ("recipe", "seed", "draw_seed", "metrics")} for run in results
        ],
        "summary": [
            {k: asdict(v) if isinstance(v, Estimate) else v for k, v in row.items()}
            for row in summary
        ],
        "table": sheet.to_dict(),
    }


def _summarize_recipe(
    name: str, runs: list[RunSummary], baseline: list[RunSummary]
) -> dict[str, Any]:
    scores, baseline_scores = (
        np.array([run["metrics"]["balanced_accuracy"] for run in group])
        for group in (runs, baseline)
    )
    return {
        "recipe": name,
        "seeds": len(runs),
        **{
            metric: estimate_metric(runs, metric)
            for metric in ("balanced_accuracy", "many", "medium", "few", "ece")
        },
        "difference": Estimate.from_values((scores - baseline_scores).tolist()),
        "seconds": float(np.mean([sum(run["epoch_seconds"]) for run in runs])),
    }
