"""Runs that share one directory, so that an experiment resumes and grows at no extra cost."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tailwise.common.errors import ConfigError, DataError, TrainingError
from tailwise.common.outputs import OutputFile
from tailwise.common.progress import Progress
from tailwise.config import Recipe
from tailwise.config.presets import PRESETS
from tailwise.config.train_config import RecipeOptions, TrainConfig
from tailwise.training.device import create_device_context
from tailwise.training.registry import check_components
from tailwise.training.scheduler import MAX_RESIDENT_JOBS, configure_cuda_queues, run_concurrently
from tailwise.workflows.data_loading import list_splits
from tailwise.workflows.recipe_selection import select_recipe
from tailwise.workflows.run_directory import RunChangedError
from tailwise.workflows.train import train

type Method = str | Path | Recipe
# A run's ``metrics.json``, with its ``recipe`` name, class ``counts`` and ``model`` directory.
type RunSummary = dict[str, Any]

TABLE_FILES = ("table.md", "table.tex", "table.csv", "table.html")
RECIPE_OPTION_NAMES = frozenset(option.name for option in fields(RecipeOptions))
PER_RUN_OPTION_NAMES = (
    "preset",
    "recipe",
    "seed",
    "resume",
    "report",
    "share_phases",
    "time_limit",
    "init",
)
_GPU_CONCURRENCY = 16


def get_method_name(method: Method) -> str:
    if isinstance(method, Recipe):
        return method.name
    return Path(method).stem if str(method).lower().endswith(".toml") else str(method).lower()


def build_train_options(method: Method, options: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `train` for a recipe, or for a preset, which takes no protocol."""
    if method in PRESETS:
        return {**options, "preset": method, "protocol": None}
    return {**options, "recipe": method}


@dataclass(frozen=True)
class RunRequest:
    """One run of an experiment.

    Attributes:
        method: A preset, a recipe's name or file, or a recipe.
        seed: The run's seed.
        variant: Distinguishes runs of one method and seed in their directories' names.
        options: Arguments of `tailwise.train` that override the experiment's.
    """

    method: Method
    seed: int
    variant: str = ""
    options: Mapping[str, Any] = field(default_factory=dict)


class _NotesOnly(Progress):
    """Concurrent runs share the scheduler's progress bar."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress

    def note(self, message: str) -> None:
        self._progress.note(message)


class Runs:
    """The runs of one experiment.

    Args:
        data: Any DATA that `tailwise.train` takes. It is listed and decoded once.
        directory: Holds the runs and the experiment's output files.
        kind: The name of the experiment's command.
        options: Arguments of `tailwise.train` that all runs share.
        progress: Receives notes and progress.
        concurrency: The maximum number of runs that train at once. None selects 16 on a GPU,
            and 1 on other devices.
    """

    def __init__(
        self,
        data: Any,
        directory: Path,
        kind: str,
        options: dict[str, Any],
        progress: Progress,
        concurrency: int | None,
    ) -> None:
        self.directory, self.kind, self.progress = directory, kind, progress
        if reserved := [name for name in PER_RUN_OPTION_NAMES if name in options]:
            raise ConfigError(f"{kind} sets `{reserved[0]}` for each of its runs. Omit it.")
        self.options = {**options, "overwrite": False}  # it applies to the output files only
        self.config = TrainConfig(**{k: v for k, v in options.items() if k != "protocol"})
        configure_cuda_queues()
        self.device_context = create_device_context(self.config.device)
        self.distributed = self.device_context.distributed
        self.concurrency = self._select_concurrency(concurrency)
        dataset = list_splits(data, self.config, progress)
        splits = {name: images.with_decode_cache() for name, images in dataset.splits.items()}
        self.dataset = replace(dataset, splits=splits)

    def check(self, methods: list[Method], seeds: int, output_names: Iterable[str]) -> list[Recipe]:
        """Return the recipes, after raising what would otherwise fail hours into training."""
        if seeds < 1:
            raise ConfigError(f"--seeds must be at least 1, not {seeds}.")
        names = [get_method_name(method) for method in methods]
        if not names or len(set(names)) < len(names):
            raise ConfigError(
                f"Name one or more recipes, each once, not {', '.join(names) or 'none'}."
            )
        splits = self.dataset.splits
        if splits.keys() <= {"train"} or "train" not in splits:
            raise DataError(
                "This needs training images and others to score. Add a test split or --val."
            )
        for name in output_names:
            self.distributed.run_on_main_process(partial(self._get_output(name).check, methods))
        recipes = []
        for method in methods:
            config = TrainConfig(**build_train_options(method, self.options))
            recipe = select_recipe(config, splits["train"])
            check_components(recipe, torch.from_numpy(splits["train"].counts))
            recipes.append(recipe)
        return recipes

    def train_all(
        self, requests: Sequence[RunRequest], *, allow_divergence: bool = False
    ) -> list[RunSummary]:
        """Train or load each run, concurrently if possible, and return the summaries in order.

        With ``allow_divergence``, a run whose loss is not finite has an empty summary.
        """

        def train_run(request: RunRequest, progress: Progress) -> RunSummary:
            try:
                return self._train_run(request, progress)
            except RunChangedError as error:
                raise ConfigError(
                    f"{self.directory} holds runs with other data or settings: {error.args[1]}. "
                    "Undo that, or choose another --out."
                ) from None
            except TrainingError:
                if allow_divergence:
                    return {}
                raise

        if self.concurrency == 1 or len(requests) == 1:
            return [train_run(request, self.progress) for request in requests]
        jobs = [partial(train_run, request, _NotesOnly(self.progress)) for request in requests]
        return run_concurrently(jobs, self.device_context, self.concurrency, self.progress)

    def write_outputs(self, contents: Mapping[str, bytes]) -> None:
        """Write the experiment's files, by name."""
        for name, content in contents.items():
            self.distributed.run_on_main_process(partial(self._get_output(name).write, content))

    def _select_concurrency(self, requested: int | None) -> int:
        if requested is not None and not 1 <= requested <= MAX_RESIDENT_JOBS:
            raise ConfigError(
                f"--concurrency must be from 1 to {MAX_RESIDENT_JOBS}, not {requested}."
            )
        # Trackers keep one current run per process.
        if self.distributed.size > 1 or self.config.log_with:
            if requested not in (None, 1):
                raise ConfigError(
                    f"--concurrency {requested} needs a single process and no --log-with "
                    "(log_with= in Python). Omit it."
                )
            return 1
        return requested or (_GPU_CONCURRENCY if self.device_context.device.type == "cuda" else 1)

    def _train_run(self, request: RunRequest, progress: Progress) -> RunSummary:
        name, variant, seed = get_method_name(request.method), request.variant, request.seed
        progress.note(" ".join(filter(None, (name, variant, f"seed {seed}"))) + ":")
        run_name = re.sub(r"[^\w.+-]+", "-", "-".join(filter(None, (name, variant, str(seed)))))
        directory = self.directory / "runs" / run_name
        model = train(
            self.dataset,
            **build_train_options(request.method, {**self.options, **request.options}),
            seed=seed,
            out=directory,
            share_phases=self.directory / "shared",
            resume=True,
            report=False,
            progress=progress,
        )
        if model.training["split"] not in ("test", "val"):
            raise DataError(
                "Every image to score duplicates a training image or shares its group. "
                "Add new images to the test split, or pass them as --val."
            )
        counts = dict(zip(model.classes, model.metadata.counts, strict=True))
        return {**model.training, "recipe": name, "counts": counts, "model": directory}

    def _get_output(self, name: str) -> OutputFile:
        kind = f"result of `{self.kind}`"
        return OutputFile(self.directory / name, kind, self.config.overwrite, in_own_directory=True)
