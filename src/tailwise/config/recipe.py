"""A recipe is a network and a list of phases; a phase names the components that train it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from itertools import pairwise
from typing import Any, Literal

from tailwise.common.errors import ConfigError
from tailwise.data.resize import MAX_LETTERBOX, ResizeConfig

PHASE_COMPONENTS = (
    "start",
    "sampler",
    "augment",
    "mix",
    "perturb",
    "objective",
    "loss",
    "weights",
    "step",
    "schedule",
)
# Not a `type` statement, whose values the recipe parser would leave unchecked.
TrainingScope = Literal["all", "head", "backbone", "last-blocks", "adapters", "none"]


@dataclass(frozen=True)
class ComponentConfig:
    """A registered component's name, or ``module:attribute``, with its keyword options."""

    name: str
    options: Mapping[str, Any] = field(default_factory=dict)

    def with_options(self, **options: Any) -> ComponentConfig:
        return ComponentConfig(self.name, {**self.options, **options})


@dataclass(frozen=True, kw_only=True)
class AdapterConfig:
    """Small trainable modules inside a frozen backbone. ``adapters = true`` gives the defaults."""

    kind: Literal["adaptformer", "lora"] = "adaptformer"
    rank: int | None = None  # the bottleneck width; None selects the kind's default
    target_modules: tuple[str, ...] = ()  # module names to adapt; empty selects the kind's default

    def __post_init__(self) -> None:
        if self.kind not in ("adaptformer", "lora"):
            raise ConfigError(f"adapters.kind must be adaptformer or lora, got {self.kind!r}.")
        if self.rank is not None and (type(self.rank) is not int or self.rank < 1):
            raise ConfigError(f"adapters.rank must be a positive integer, got {self.rank!r}.")
        names = self.target_modules
        if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
            raise ConfigError(f"adapters.target_modules must be a list of names, got {names!r}.")
        object.__setattr__(self, "target_modules", tuple(names))


# The recipe parser leaves the value of a type alias to `_parse_adapters`.
type OptionalAdapters = AdapterConfig | None


def _parse_adapters(value: object) -> AdapterConfig | None:
    if isinstance(value, AdapterConfig):
        return value
    if value is True:
        return AdapterConfig()
    if value is False or value in (None, "none"):
        return None
    known = [field.name for field in fields(AdapterConfig)]
    if not isinstance(value, Mapping) or value.keys() - known:
        raise ConfigError(
            f"adapters must be true, false or a table of {', '.join(known)}, got {value!r}."
        )
    return AdapterConfig(**value)


@dataclass(frozen=True, kw_only=True)
class NetworkSpec:
    backbone: str
    image_size: int
    crop: float | None = None  # the fraction of the short side that is kept; None resizes all
    letterbox: int | None = None  # see `ResizeConfig`
    pretrained: bool = False
    depth: int | None = None  # how many of a vision transformer's blocks are kept; None keeps all
    max_pool: bool = False  # append each channel's maximum over a transformer's patches
    weights: str | None = None
    head: Literal["linear", "cosine"] = "linear"
    head_scale: float = 30.0  # of the cosine head
    adapters: OptionalAdapters = None
    widths: tuple[int, ...] = (64, 128, 256)  # of the fast network
    residual: bool = False  # a third convolution and a shortcut in each of its groups
    members: int = 1  # an ensemble of this many fast networks, which split each batch
    mirror: bool = False  # average over the image and its mirror image at test time
    nudge: bool = False  # and over its shifts by a 32nd of the side, both ways along the diagonal

    def __post_init__(self) -> None:
        object.__setattr__(self, "adapters", _parse_adapters(self.adapters))
        if not 8 <= self.image_size <= 2048:
            raise ConfigError(f"image_size must be from 8 to 2048, got {self.image_size}.")
        if self.crop is not None and not 0 < self.crop <= 1:
            raise ConfigError(f"crop must be in (0, 1], got {self.crop}.")
        if self.letterbox is not None and (self.crop or not 1 <= self.letterbox <= MAX_LETTERBOX):
            raise ConfigError(
                f"letterbox must be from 1 to {MAX_LETTERBOX} and excludes crop, "
                f"got {self.letterbox}."
            )
        if min(self.widths, default=0) < 1:
            raise ConfigError(f"widths must be positive, got {list(self.widths)}.")
        if not 1 <= self.members <= 64:
            raise ConfigError(f"members must be from 1 to 64, got {self.members}.")
        if self.members > 1 and self.backbone != "fast":
            raise ConfigError(f"Only the fast network can have members, and not {self.backbone}.")

    @property
    def view_count(self) -> int:
        """The number of test-time augmentations of each image."""
        return (2 if self.mirror else 1) * (3 if self.nudge else 1)

    @property
    def resize_config(self) -> ResizeConfig:
        return ResizeConfig(self.image_size, self.crop, self.letterbox)


@dataclass(frozen=True, kw_only=True)
class Phase:
    # A fraction of the epochs, so that a shorter run keeps every phase. Above 1, a further stage.
    until: float = 1.0
    start: ComponentConfig | None = None
    sampler: ComponentConfig = ComponentConfig("shuffle")
    augment: ComponentConfig | None = None
    mix: ComponentConfig | None = None
    perturb: ComponentConfig | None = None
    objective: ComponentConfig | None = None  # in place of the loss of the network's logits
    loss: ComponentConfig = ComponentConfig("vs")
    weights: ComponentConfig | None = None
    divide_by: Literal["weights", "images"] = "weights"
    step: ComponentConfig = ComponentConfig("plain")
    schedule: ComponentConfig | None = None  # over this phase alone, in place of the recipe's
    train: TrainingScope = "all"
    statistics: bool = False  # whether frozen batch norms still update their statistics
    hold_out: bool = False  # exclude the calibration images; they are predicted afterwards

    def __post_init__(self) -> None:
        if not 0 < self.until <= 10:
            raise ConfigError(f"until must be in (0, 10], got {self.until}.")
        if self.until > 1 and self.schedule is None:
            raise ConfigError("A phase with `until` above 1 needs a `schedule` of its own.")
        if self.train == "none" and self.objective is None:
            raise ConfigError('A phase with train = "none" needs an `objective` that learns.')
        if self.mix and self.perturb:
            raise ConfigError("A phase can have `mix` or `perturb`, but not both.")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    name: str
    summary: str = ""
    epochs: int
    epoch_size: int | None = None  # the samples of one epoch, if fewer than there are images
    batch_size: int
    assumes: Literal["uniform", "train"] = "uniform"  # the class prior that predictions assume
    posthoc_tau: float = 0.0  # predict from logits - posthoc_tau * log(prior)
    calibrate: bool = False
    micro_batches: int = 1  # each batch's gradient is accumulated over this many passes
    max_gradient_norm: float | None = None  # the gradient is clipped to this L2 norm
    # With a frozen backbone, cross-validation picks one of these for the optimiser.
    weight_decays: tuple[float, ...] = ()
    network: NetworkSpec
    optimizer: ComponentConfig
    schedule: ComponentConfig
    finish: ComponentConfig | None = None  # changes the trained network
    phases: tuple[Phase, ...]

    def __post_init__(self) -> None:
        if self.epochs < 1:
            raise ConfigError(f"epochs must be at least 1, got {self.epochs}.")
        if self.batch_size < 2:
            raise ConfigError(f"batch_size must be at least 2, got {self.batch_size}.")
        if self.epoch_size is not None and self.epoch_size < 4:
            raise ConfigError(f"epoch_size must be at least 4, got {self.epoch_size}.")
        if self.micro_batches < 1:
            raise ConfigError(f"micro_batches must be at least 1, got {self.micro_batches}.")
        if self.max_gradient_norm is not None and self.max_gradient_norm <= 0:
            raise ConfigError(f"max_gradient_norm must be positive, got {self.max_gradient_norm}.")
        ends = [phase.until for phase in self.phases]
        if 1 not in ends or any(a >= b for a, b in pairwise(ends)):
            raise ConfigError(f"The phases' `until` must increase and include 1, got {ends}.")
        if any(b.hold_out and not a.hold_out for a, b in pairwise(self.phases)):
            raise ConfigError("Phases with `hold_out` must precede those that train on all images.")
        if self.network.head != "cosine" and any(p.loss.name == "ldam" for p in self.phases):
            raise ConfigError('The LDAM loss needs cosines. Set head = "cosine" in the network.')
        scaled = any(p.objective and p.objective.name == "learned-scales" for p in self.phases)
        finished = self.finish and self.finish.name in ("tau-norm", "nearest-mean")
        if self.network.head != "linear" and (scaled or finished):
            raise ConfigError(f"{self.name} rescales the head's weights, and needs a linear head.")

    def count_samples(self, image_count: int) -> int:
        """The images in all steps of the main phases, on ``image_count`` training images."""
        return self.epochs * min(image_count, self.epoch_size or image_count)

    def with_sample_count(self, sample_count: int, image_count: int) -> Recipe:
        """A copy with about ``sample_count`` samples, in epochs of up to ``image_count``."""
        epochs = math.ceil(sample_count / image_count)
        return replace(self, epochs=epochs, epoch_size=max(4, sample_count // epochs))

    @property
    def fixed_features(self) -> bool:
        """Whether only a linear head learns, on features that can be computed once."""
        return self.network.head == "linear" and all(
            phase.train == "head" and not (phase.augment or phase.objective or phase.statistics)
            for phase in self.phases
        )
