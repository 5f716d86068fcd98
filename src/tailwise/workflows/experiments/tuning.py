"""Searches a recipe's settings on held-out data. The test split is never read."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from itertools import pairwise, product
from pathlib import Path
from typing import Any

import numpy as np

from tailwise.common.cache import compute_digest
from tailwise.common.errors import ConfigError, TrainingError
from tailwise.common.progress import SILENT, Progress
from tailwise.config import Recipe
from tailwise.config.overrides import with_settings
from tailwise.config.recipe import PHASE_COMPONENTS
from tailwise.config.serialization import to_toml
from tailwise.config.train_config import TrainConfig
from tailwise.data.dataset import ImageSet
from tailwise.data.decoded_images import decode_dataset
from tailwise.data.duplicates import find_duplicate_groups
from tailwise.data.resize import ResizeConfig
from tailwise.data.splits import assign_folds, compute_group_ids
from tailwise.workflows.data_loading import apply_imbalance
from tailwise.workflows.experiments.runs import (
    RECIPE_OPTION_NAMES,
    Method,
    RunRequest,
    Runs,
    build_train_options,
    get_method_name,
)
from tailwise.workflows.planning import resolve_plan
from tailwise.workflows.recipe_selection import select_recipe

_RECIPE_FILE = "recipe.toml"
# The first trials are random. Each later batch learns from all the batches before it.
_RANDOM_TRIAL_COUNT = 10
_TRIAL_BATCH_SIZE = 4
# Few values each, so that trials often agree on their early phases and share them.
_CANDIDATES = {
    "loss.tau": [0.5, 0.75, 1.0, 1.25, 1.5],
    "loss.gamma": [0.0, 0.05, 0.1, 0.15, 0.2, 0.3],
    "weights.nu": [0.05, 0.1, 0.15, 0.25, 0.5, 0.75, 1.0, 1.25],
    "step.radius": [0.02, 0.05, 0.1, 0.2, 0.4],
    "perturb.movement": [0.001, 0.002, 0.005, 0.01, 0.02],
    "perturb.beta": [0.25, 0.5, 0.75, 1.0],
    "finish.tau": [step / 10 for step in range(21)],
}


def tune(
    data: Any,
    recipe: Method,
    *,
    out: str | Path,
    trials: int = 20,
    search: Mapping[str, list[Any]] | None = None,
    seed: int = 0,
    concurrency: int | None = None,
    progress: Progress = SILENT,
    **options: Any,
) -> dict[str, Any]:
    """Write the best recipe to ``out``/recipe.toml. The first trial is the recipe as it is.

    A second call trains only the trials that ``out`` does not hold.

    Args:
        data: Any DATA that `tailwise.train` takes.
        recipe: A preset, a recipe's name, a TOML file or a `Recipe`.
        out: The experiment's directory.
        trials: The maximum number of runs. If it suffices, every combination is tried.
        search: Maps ``--set`` keys to the values to try; by default the recipe's usual settings.
        seed: Of every run, and of the search.
        concurrency: See `compare`.
        progress: Receives notes and progress.
        **options: Arguments of `tailwise.train`.

    Returns:
        The object that ``tailwise tune --json`` prints.
    """
    if not find_spec("optuna"):
        raise ConfigError('Tuning needs the extra `tune`: pip install ".[tune]" in a checkout.')
    if trials < 1:
        raise ConfigError(f"--trials must be at least 1, not {trials}.")
    runs = Runs(data, Path(out), "tune", options, progress, concurrency)
    splits = {name: images for name, images in runs.dataset.splits.items() if name != "test"}
    if splits.keys() == {"train"}:
        splits = _split_validation(splits["train"], 10 if runs.config.imbalance else 5, progress)
    runs.dataset = replace(runs.dataset, splits=splits)
    runs.check([recipe], 1, [_RECIPE_FILE])
    dataset = apply_imbalance(runs.dataset, runs.config.imbalance)
    config = TrainConfig(**build_train_options(recipe, options))
    plan, _ = resolve_plan(config, dataset, runs.device_context, progress)
    base = select_recipe(config, dataset.splits["train"], plan=plan)
    # The flags are in the recipe now, and must not override what a trial sets.
    runs.options = {k: v for k, v in runs.options.items() if k not in RECIPE_OPTION_NAMES}
    space = _check_space(base, search or _build_default_space(base))
    evaluator = _TrialEvaluator(runs, base, seed)
    if math.prod(map(len, space.values())) < trials:
        grid = [dict(zip(space, values, strict=True)) for values in product(*space.values())]
        evaluator.evaluate([{}, *grid])
    else:
        _search_with_tpe(space, evaluator, trials, seed)
    results = list(evaluator.results.values())
    if all(result["balanced_accuracy"] is None for result in results):
        raise TrainingError(
            f"The loss became NaN or infinite in all {len(results)} trials. Lower the learning "
            "rate with --set lr=... or in --search."
        )
    best = max(results, key=lambda result: result["balanced_accuracy"] or 0)
    tuned = replace(with_settings(base, best["settings"]), name=f"{get_method_name(recipe)}-tuned")
    runs.write_outputs({_RECIPE_FILE: to_toml(tuned).encode()})
    return {"recipe": str(runs.directory / _RECIPE_FILE), **best, "trials": results}


@dataclass
class _TrialEvaluator:
    """Trains ``base`` under trial settings, each distinct recipe once."""

    runs: Runs
    base: Recipe
    seed: int
    # The settings and the balanced accuracy (None if it diverged), by the recipe's digest.
    results: dict[str, dict[str, Any]] = field(default_factory=dict)

    def evaluate(self, trials: list[dict[str, Any]]) -> list[float]:
        """Return each trial's balanced accuracy, or 0 if it diverged."""
        digests, requests = [], []
        for settings in trials:
            recipe = with_settings(self.base, settings)
            digests.append(digest := compute_digest(to_toml(recipe))[:12])
            if digest not in self.results:
                self.results[digest] = {"settings": settings, "balanced_accuracy": None}
                requests.append(RunRequest(recipe, self.seed, digest))
        summaries = self.runs.train_all(requests, allow_divergence=True)
        for request, summary in zip(requests, summaries, strict=True):
            if summary:
                score = summary["metrics"]["balanced_accuracy"]
                self.results[request.variant]["balanced_accuracy"] = score
        return [self.results[digest]["balanced_accuracy"] or 0.0 for digest in digests]


def _search_with_tpe(
    space: Mapping[str, list[Any]], evaluator: _TrialEvaluator, trial_count: int, seed: int
) -> None:
    """Evaluate the unchanged recipe and ``trial_count - 1`` suggestions.

    The batches do not depend on the concurrency, so every device tries the same settings.
    """
    import optuna

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    sampler = optuna.samplers.TPESampler(
        seed=seed, n_startup_trials=_RANDOM_TRIAL_COUNT, constant_liar=True
    )
    study = optuna.create_study(direction="maximize", sampler=sampler)
    starts = [0, *range(_RANDOM_TRIAL_COUNT, trial_count - 1, _TRIAL_BATCH_SIZE)]
    for start, stop in pairwise([*starts, trial_count - 1]):
        trials = [study.ask() for _ in range(start, stop)]
        suggestions = [
            {
                key: values[trial.suggest_int(key, 0, len(values) - 1)]
                for key, values in space.items()
            }
            for trial in trials
        ]
        unchanged: list[dict[str, Any]] = [] if start else [{}]
        scores = evaluator.evaluate(unchanged + suggestions)[len(unchanged) :]
        for trial, score in zip(trials, scores, strict=True):
            study.tell(trial, score)


def _split_validation(images: ImageSet, fold_count: int, progress: Progress) -> dict[str, ImageSet]:
    """Split before any imbalance is drawn, so that balanced data gives a balanced score."""
    pixels, _ = decode_dataset(images, ResizeConfig(32), keep=False, progress=progress)
    images = pixels.images
    duplicate_ids = find_duplicate_groups(pixels.signatures, None, images.labels)
    group_ids = compute_group_ids(duplicate_ids, images.groups)
    is_validation = assign_folds(images.labels, group_ids, fold_count, 0, pixels.digests) == 0
    splits = {
        "train": images.take(np.flatnonzero(~is_validation)),
        "val": images.take(np.flatnonzero(is_validation)),
    }
    return {name: split for name, split in splits.items() if len(split)}


def _build_default_space(recipe: Recipe) -> dict[str, list[Any]]:
    components = [("finish", "", recipe.finish)]
    for number, phase in enumerate(recipe.phases, start=1):
        components += [
            (slot, f"phases.{number}.", getattr(phase, slot)) for slot in PHASE_COMPONENTS
        ]
    space = {}
    for slot, prefix, component in components:
        for option in component.options if component and component.name != "focal" else ():
            if values := _CANDIDATES.get(key := f"{slot}.{option}"):
                space[prefix + key if slot == "step" else key] = values  # a radius for each phase
    return space


def _check_space(recipe: Recipe, space: Mapping[str, Any]) -> Mapping[str, list[Any]]:
    if not space:
        raise ConfigError(
            f"{recipe.name} has no usual settings to search. Pass --search 'lr=[0.05, 0.1]'."
        )
    for key, values in space.items():
        if not isinstance(values, list) or not values:
            raise ConfigError(f"--search takes a list of values, like '{key}=[0.05, 0.1]'.")
        for value in values:
            with_settings(recipe, {key: value})
    return space
