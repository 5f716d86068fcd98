"""Every option of a training run, declared once for Python and the command line."""

import operator
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from tailwise.common.durations import parse_time_limit
from tailwise.common.errors import ConfigError
from tailwise.common.options import Help
from tailwise.config.catalogue import find_recipe
from tailwise.config.presets import OWN_BACKBONES, check_preset
from tailwise.config.recipe import Recipe
from tailwise.data.readers.options import ReadOptions

DEVICE_HELP = "auto, cpu, cuda, cuda:N or mps."
PRECISION_HELP = "auto, fp32, bf16 or fp16."
PROTOCOL_HELP = "Under a published recipe: cifar, cifar-dra, short, tiny-imagenet or imagenet."
_DECIDED_BY_INIT = (
    "preset", "recipe", "from_scratch", "fine_tune", "backbone", "weights", "image_size",
    "calibrate", "time_limit",
)  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class DataOptions(ReadOptions):
    """The options that decide which images each split holds."""

    val: Annotated[Any, Help("A separate validation set.", "DATA")] = None
    imbalance: Annotated[
        str | None, Help("Draw the standard imbalanced training subset.", "lt:R|step:R")
    ] = None


@dataclass(frozen=True, kw_only=True)
class RecipeOptions:
    """The options that decide the recipe."""

    preset: Annotated[str | None, Help("fast, standard (the default) or best.")] = None
    recipe: Annotated[str | Path | Recipe | None, Help("A published method, or FILE.toml.")] = None
    protocol: Annotated[str | None, Help(PROTOCOL_HELP)] = None
    from_scratch: Annotated[bool, Help("Use no pretrained weights.")] = False
    fine_tune: Annotated[
        bool | None, Help("Whether a preset trains its backbone. By default, trials decide.")
    ] = None
    backbone: Annotated[str | None, Help("resnet32, fast, or any timm model.")] = None
    weights: Annotated[
        str | Path | None,
        Help("A file of the backbone's weights, or a directory from `tailwise download`.", "PATH"),
    ] = None
    image_size: Annotated[int | None, Help("The side of the input, in pixels.")] = None
    epochs: Annotated[int | None, Help("Phases and schedules scale with it.")] = None
    calibrate: Annotated[
        bool | None, Help("On for presets and off for published recipes, by default.")
    ] = None
    settings: Annotated[
        Mapping[str, Any], Help("Change a setting of the recipe.", "KEY=VALUE", "--set")
    ] = field(default_factory=dict)

    def __post_init__(self) -> None:
        object.__setattr__(self, "settings", self.settings or {})
        if self.preset and self.recipe:
            raise ConfigError("--preset and --recipe both choose the method. Pass only one.")
        if self.protocol and not self.recipe:
            raise ConfigError("--protocol is for published recipes. Add --recipe, or omit it.")
        if self.weights and self.from_scratch:
            raise ConfigError("--weights and --from-scratch contradict each other. Pass only one.")
        if self.fine_tune and not self.is_pretrained_preset:
            raise ConfigError(
                "--fine-tune needs a preset with pretrained weights. Omit it, or else --recipe, "
                "--from-scratch and a built-in --backbone."
            )
        if not self.recipe:
            check_preset(self.preset or "standard")
        elif not isinstance(self.recipe, Recipe):
            # A misspelt name must fail before the data is read.
            find_recipe(self.recipe, self.protocol or "cifar")

    @property
    def is_pretrained_preset(self) -> bool:
        return not (self.recipe or self.from_scratch or self.backbone in OWN_BACKBONES)

    @property
    def is_adaptive(self) -> bool:
        """Whether trials choose the method. Options that suit only one method prevent that."""
        is_specified = self.backbone or self.epochs or self.settings or self.fine_tune is not None
        return self.is_pretrained_preset and not is_specified

    @property
    def is_published_recipe(self) -> bool:
        """False for a preset, also as a file from `tune`: only presets calibrate by default."""
        if isinstance(self.recipe, Recipe) or not self.recipe:
            return isinstance(self.recipe, Recipe) and not self.recipe.calibrate
        return not find_recipe(self.recipe, self.protocol or "cifar").calibrate


@dataclass(frozen=True, kw_only=True)
class TrainConfig(DataOptions, RecipeOptions):
    """The keyword arguments of `tailwise.train`. Fields with a `Help` are also flags."""

    seed: Annotated[int, Help("Of the weights, the batches and the held-out images.")] = 0
    init: Annotated[str | Path | None, Help("Go on from this model directory.", "MODEL")] = None
    time_limit: Annotated[
        str | float | None, Help("Spend about this long, and no longer: 90s, 20m, 2h.", "DURATION")
    ] = None
    out: Annotated[
        str | Path | None, Help("The model directory; by default a new one in runs/.", "DIR")
    ] = None
    resume: Annotated[bool, Help("Continue an interrupted run.")] = False
    overwrite: Annotated[bool, Help("Replace what --out holds.")] = False
    report: Annotated[bool, Help("Write report.html.")] = True
    device: Annotated[str, Help(DEVICE_HELP)] = "auto"
    precision: Annotated[str, Help(PRECISION_HELP)] = "auto"
    compile: Annotated[bool, Help("torch.compile the training step, for long GPU runs.")] = False
    log_with: Annotated[Sequence[str], Help("tensorboard, wandb, mlflow, ...", "TRACKER")] = ()
    # Replace each draw from the `imbalance` subset by any image of its class in the full split.
    remove_shift: bool = False
    # Runs with the same directory here train their common first phases once.
    share_phases: str | Path | None = None
    # The value of `time.perf_counter` from which `time_limit` counts.
    start_time: float = field(default_factory=time.perf_counter, compare=False)

    def __post_init__(self) -> None:
        DataOptions.__post_init__(self)
        RecipeOptions.__post_init__(self)
        object.__setattr__(self, "seed", operator.index(self.seed))  # JSON has no NumPy integers
        if isinstance(self.log_with, str):
            object.__setattr__(self, "log_with", (self.log_with,))
        if self.seed < 0:
            raise ConfigError(f"--seed cannot be negative, got {self.seed}.")
        if self.resume and self.out is None:
            raise ConfigError("resume=True needs the run's directory. Pass it as `out`.")
        conflicts = [name for name in _DECIDED_BY_INIT if getattr(self, name) not in (None, False)]
        if self.init and conflicts:
            flag = f"--{conflicts[0].replace('_', '-')}"
            raise ConfigError(f"--init keeps the model's method, so omit {flag}.")
        if self.time_limit is not None:
            parse_time_limit(self.time_limit)

    @property
    def time_limit_seconds(self) -> float | None:
        return None if self.time_limit is None else parse_time_limit(self.time_limit)

    @property
    def deadline(self) -> float | None:
        """The value of `time.perf_counter` at which the run must have ended."""
        return self.time_limit_seconds and self.start_time + self.time_limit_seconds
