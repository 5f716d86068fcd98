"""The options of `tailwise distill`, and the student's recipe."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any

from tailwise.common.errors import ConfigError
from tailwise.common.options import Help
from tailwise.config.presets import BASE_PAIR, OWN_BACKBONES, VIT_SMALL, DataShape
from tailwise.config.recipe import ComponentConfig, NetworkSpec, Phase, Recipe, TrainingScope
from tailwise.config.train_config import TrainConfig

# Published under Apache 2.0. Its 4.2 million weights export to 17 MB.
_MOBILENET = "mobilenetv3_large_100.ra_in1k"
# The options of `train` that choose a method, which distillation does by itself.
TRAIN_ONLY_OPTIONS = (
    "preset",
    "recipe",
    "protocol",
    "remove_shift",
    "fine_tune",
    "time_limit",
    "init",
)
_MIN_EPOCHS = 4
_SAMPLING_POWER = 0.5
_DISTORTION = {"shift": 0.08, "zoom": 0.12, "turn": 0.1, "jitter": 0.2}


@dataclass(frozen=True, kw_only=True)
class DistillConfig(TrainConfig):
    """The keyword arguments of `tailwise.distill`: those of `train`, for the student."""

    unlabelled: Annotated[
        Any, Help("Further images, which the teacher labels: a directory or a manifest.", "PATH")
    ] = None

    def __post_init__(self) -> None:
        if name := next((name for name in TRAIN_ONLY_OPTIONS if getattr(self, name)), None):
            raise ConfigError(
                f"distill takes no {name}=. Change the student with backbone=, image_size=, "
                "epochs= or settings=."
            )
        super().__post_init__()


@dataclass(frozen=True, kw_only=True)
class _Student:
    """A network, and the settings that suit it. ``sample_budget`` covers all epochs."""

    network: NetworkSpec
    optimizer: ComponentConfig
    train: TrainingScope = "all"
    distortion_factor: float = 1.0
    sample_budget: int = 60_000
    max_epochs: int = 30
    batch_size: int = 32


def build_student_recipe(
    config: DistillConfig,
    shape: DataShape,
    teacher: NetworkSpec,
    teacher_augment: Mapping[str, Any],
) -> Recipe:
    """Two learning-rate cycles: one without the held-out images, and one on every image.

    Args:
        config: Its ``backbone`` and ``from_scratch`` replace the default student.
        shape: Of the training split, with the unlabelled images in its ``image_count``.
        teacher: Its cost decides the student's, and its letterboxing is followed.
        teacher_augment: The options of its last augmentation. The student takes its vertical
            flips and quarter turns, which trials have found to keep the classes.
    """
    default_backbone = VIT_SMALL if teacher.backbone == BASE_PAIR else _MOBILENET
    if (config.backbone or default_backbone) == VIT_SMALL and not config.from_scratch:
        student = _configure_transformer(teacher)
    else:
        student = _configure_small_network(config, shape, teacher)
    distortion = {name: student.distortion_factor * limit for name, limit in _DISTORTION.items()}
    views = {name: teacher_augment.get(name, False) for name in ("flip_vertical", "transpose")}
    final = Phase(
        sampler=ComponentConfig("power", {"power": _SAMPLING_POWER}),
        augment=ComponentConfig("distort", {**distortion, "flip": True, **views}),
        objective=ComponentConfig("distill", {"weight": 0.8, "temperature": 4.0}),
        loss=ComponentConfig("la", {"tau": _SAMPLING_POWER}),
        schedule=ComponentConfig("linear", {"start": 0.3}),
        train=student.train,
    )
    first = replace(
        final,
        until=0.75,
        hold_out=True,
        start=ComponentConfig("zero-head") if student.network.pretrained else None,
        schedule=ComponentConfig("linear", {"end": 0.03, "warmup": 0.05}),
    )
    epochs = round(student.sample_budget / shape.image_count)
    return Recipe(
        name="distill",
        summary="A small network, trained on a teacher's logits and on the labels.",
        epochs=min(student.max_epochs, max(_MIN_EPOCHS, epochs)),
        batch_size=student.batch_size * (1 if shape.image_count < 20_000 else 4),
        calibrate=True,
        network=replace(student.network, letterbox=teacher.letterbox),
        optimizer=student.optimizer,
        schedule=ComponentConfig("linear"),
        phases=(first, final),
    )


def _configure_transformer(teacher: NetworkSpec) -> _Student:
    """A sixteenth of the cost of `BASE_PAIR`. Eleven blocks export to under 25 MB in int8."""
    image_size = 16 * max(6, round(0.76 * teacher.image_size / 16))  # whole patches
    return _Student(
        network=NetworkSpec(backbone=VIT_SMALL, depth=11, image_size=image_size, pretrained=True),
        optimizer=ComponentConfig("adamw", {"lr": 3e-4, "head_lr": 1e-3, "layer_decay": 0.85}),
        train="last-blocks",
        distortion_factor=0.5,
        sample_budget=16_000,
        max_epochs=10,  # more would take over twice the teacher's time
        batch_size=16,
    )


def _configure_small_network(
    config: DistillConfig, shape: DataShape, teacher: NetworkSpec
) -> _Student:
    """MobileNet, or the user's backbone."""
    backbone = config.backbone or _MOBILENET
    is_pretrained = not config.from_scratch and backbone not in OWN_BACKBONES
    if backbone in OWN_BACKBONES:
        image_size = 32 if shape.median_side <= 48 else 64
    elif shape.median_side <= 64:
        image_size = 96
    else:  # a multiple of the stride, 32
        image_size = 32 * min(7, max(4, int(0.8 * teacher.image_size / 32)))
    adamw = ComponentConfig("adamw", {"lr": 1e-3 if is_pretrained else 3e-3, "weight_decay": 0.05})
    return _Student(
        network=NetworkSpec(backbone=backbone, image_size=image_size, pretrained=is_pretrained),
        optimizer=ComponentConfig("muon", {"lr": 0.06}) if backbone == "fast" else adamw,
    )
