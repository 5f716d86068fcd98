"""The presets: recipes derived from the size and shape of the data."""

import math
from dataclasses import dataclass, replace

from tailwise.common.errors import ConfigError
from tailwise.config.recipe import ComponentConfig, NetworkSpec, Phase, Recipe

PRESETS = ("fast", "standard", "best")
OWN_BACKBONES = ("fast", "resnet32", "resnet32-wide")

# All are published under Apache 2.0. A supervised and a self-supervised model make different
# mistakes, so the two together beat one model of their joint cost.
VIT_SMALL = "vit_small_patch16_224.augreg_in21k"
_VIT_BASE = "vit_base_patch16_224.augreg_in21k"
DINO_SMALL = "vit_small_patch14_dinov2.lvd142m"
DINO_BASE = "vit_base_patch14_dinov2.lvd142m"
_SMALL_PAIR = f"{VIT_SMALL}+{DINO_SMALL}"
BASE_PAIR = f"{_VIT_BASE}+{DINO_BASE}"


@dataclass(frozen=True, kw_only=True)
class DataShape:
    """What a preset reads from the training split."""

    image_count: int
    class_count: int
    median_side: int  # in pixels


@dataclass(frozen=True)
class BackboneTier:
    backbone: str
    image_size: int
    gmacs: float  # billions of multiply-accumulates per image


BACKBONE_TIERS = (
    BackboneTier(VIT_SMALL, 128, 1.4),
    BackboneTier(_SMALL_PAIR, 154, 4.5),
    BackboneTier(BASE_PAIR, 140, 14.3),
    BackboneTier(BASE_PAIR, 168, 21.2),
    BackboneTier(BASE_PAIR, 224, 40.0),
)
CHEAPEST_TIER = BackboneTier(VIT_SMALL, 64, 0.37)
_TIME_LIMIT_TIERS = (CHEAPEST_TIER, BackboneTier(VIT_SMALL, 96, 0.8))


@dataclass(frozen=True, kw_only=True)
class _PretrainedPreset:
    max_thumbnail_tier: int  # for images up to 64 px, which gain little from upsampling
    max_photo_tier: int
    gmacs_budget: float  # for all images; a lower tier is selected if they exceed it
    custom_backbone_size: int  # the image size with --backbone
    search_weight_decay: bool = True


_PRETRAINED_PRESETS = {
    "fast": _PretrainedPreset(
        max_thumbnail_tier=0, max_photo_tier=1, gmacs_budget=5e4, custom_backbone_size=128,
        search_weight_decay=False,
    ),
    "standard": _PretrainedPreset(
        max_thumbnail_tier=1, max_photo_tier=3, gmacs_budget=2.5e5, custom_backbone_size=168
    ),
    "best": _PretrainedPreset(
        max_thumbnail_tier=2, max_photo_tier=4, gmacs_budget=2e6, custom_backbone_size=224
    ),
}  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class _ScratchPreset:
    sample_budget: int  # training samples over all epochs
    epoch_range: tuple[int, int]
    widths: tuple[int, ...]
    lr: float
    distort_options: dict[str, float]
    mix: ComponentConfig | None = None
    photo_size: int = 64
    residual: bool = False  # a deeper network
    nudge: bool = False  # shifted views at test time
    max_members: int = 1


LIGHT_DISTORTION = {"shift": 0.0625, "zoom": 0.05, "turn": 0.05, "jitter": 0.1}
# There is no hue rotation, since hue often determines the class.
_STRONG_DISTORTION = {
    "shift": 0.11, "zoom": 0.13, "turn": 0.1, "jitter": 0.3, "sharpen": 0.7, "tint": 0.25,
}  # fmt: skip
# CutMix helped in tuning, and Mixup's blending did not.
_CUTMIX = ComponentConfig("mixup", {"alpha": 1.0, "cutmix": 1.0, "chance": 0.5})
# An ensemble beats one network only if each member has enough epochs to converge.
_EPOCHS_PER_MEMBER = 60
_SCRATCH_PRESETS = {
    "fast": _ScratchPreset(
        sample_budget=200_000, epoch_range=(3, 40), widths=(64, 128, 128), lr=0.1,
        distort_options=LIGHT_DISTORTION,
    ),
    "standard": _ScratchPreset(
        sample_budget=900_000, epoch_range=(8, 120), widths=(64, 128, 192), lr=0.06,
        distort_options=_STRONG_DISTORTION, mix=_CUTMIX, residual=True, nudge=True,
    ),
    "best": _ScratchPreset(
        sample_budget=3_600_000, epoch_range=(20, 480), widths=(64, 128, 192), lr=0.06,
        distort_options=_STRONG_DISTORTION, mix=_CUTMIX, residual=True, nudge=True,
        photo_size=96, max_members=4,
    ),
}  # fmt: skip


def check_preset(preset: str) -> None:
    """Raise `ConfigError` unless ``preset`` is in `PRESETS`."""
    if preset not in PRESETS:
        raise ConfigError(f"--preset must be fast, standard or best, not {preset!r}.")


def list_preset_backbones(preset: str) -> list[str]:
    """The distinct pretrained backbones that ``preset`` can select on any data."""
    config = _PRETRAINED_PRESETS[preset]
    tiers = BACKBONE_TIERS[: 1 + max(config.max_thumbnail_tier, config.max_photo_tier)]
    return list(dict.fromkeys(tier.backbone for tier in tiers))


def select_affordable_tier(
    preset: str | None, shape: DataShape, max_gmacs: float
) -> BackboneTier | None:
    """The best tier of at most ``max_gmacs`` for one image, and no better than ``preset``'s."""
    limit = _select_tier(preset, shape) if preset else _list_tiers("best", shape)[-1]
    tiers = (*_TIME_LIMIT_TIERS, *BACKBONE_TIERS)
    return next((t for t in reversed(tiers) if t.gmacs <= min(max_gmacs, limit.gmacs)), None)


def _list_tiers(preset: str, shape: DataShape) -> tuple[BackboneTier, ...]:
    config = _PRETRAINED_PRESETS[preset]
    max_tier = config.max_thumbnail_tier if shape.median_side <= 64 else config.max_photo_tier
    return BACKBONE_TIERS[: 1 + max_tier]


def _select_tier(preset: str, shape: DataShape) -> BackboneTier:
    max_gmacs = _PRETRAINED_PRESETS[preset].gmacs_budget / shape.image_count
    tiers = reversed(_list_tiers(preset, shape))
    return next((tier for tier in tiers if tier.gmacs <= max_gmacs), BACKBONE_TIERS[0])


def build_pretrained_recipe(
    preset: str, shape: DataShape, backbone: str | None = None, tier: BackboneTier | None = None
) -> Recipe:
    """A logit-adjusted linear head on frozen features, calibrated by cross-fitting.

    ``backbone`` or ``tier`` replaces the tier that ``preset`` selects for data of this ``shape``.
    """
    config, tier = _PRETRAINED_PRESETS[preset], tier or _select_tier(preset, shape)
    if backbone:
        tier = replace(tier, backbone=backbone, image_size=config.custom_backbone_size)
    batch_size = 256
    # A fixed prior on the parameters contributes less to the mean loss of a larger data set.
    weight_decay = _round_significant(min(0.1, max(1e-4, 100 / shape.image_count)))
    is_searched = config.search_weight_decay and shape.image_count <= 50_000
    return Recipe(
        name=preset,
        summary="A logit-adjusted head on a frozen pretrained backbone.",
        epochs=min(60, max(4, math.ceil(300 * batch_size / shape.image_count))),
        batch_size=batch_size,
        calibrate=True,
        weight_decays=tuple(weight_decay * factor for factor in (0.25, 1, 4) if is_searched),
        network=NetworkSpec(backbone=tier.backbone, image_size=tier.image_size, pretrained=True),
        optimizer=ComponentConfig(
            "sgd",
            {
                "lr": _round_significant(0.07 * max(1, shape.class_count / 100) ** 0.5),
                "momentum": 0.9,
                "weight_decay": weight_decay,
                "decay_biases": False,
            },
        ),
        schedule=ComponentConfig("linear"),
        finish=ComponentConfig("discriminant"),
        phases=(replace(build_rebalanced_phase(power=0.5), train="head"),),
    )


def build_scratch_recipe(
    preset: str,
    shape: DataShape,
    backbone: str | None = None,
    image_size: int | None = None,
    epochs: int | None = None,
) -> Recipe:
    """Training from random weights, with two learning-rate cycles and unrestricted augmentation.

    The first cycle holds out the calibration images and anneals the learning rate, so that it
    predicts them as a converged model would. The second trains on every image. ``backbone``,
    ``image_size`` and ``epochs`` replace what ``preset`` derives from ``shape``.
    """
    config, side = _SCRATCH_PRESETS[preset], shape.median_side
    backbone = backbone or "fast"
    image_size = image_size or (16 if side <= 16 else 32 if side <= 48 else config.photo_size)
    distort = ComponentConfig("distort", {**config.distort_options, "flip": True})
    base = replace(
        build_rebalanced_phase(power=0.75, smoothing=0.1), augment=distort, mix=config.mix
    )
    held_out = replace(base, until=0.8, hold_out=True)
    if backbone == "fast" and image_size >= 32:
        # Progressive resizing: smaller images teach the coarse structure in about half the time.
        small = replace(held_out, until=0.4, augment=distort.with_options(scale=0.75))
        first_cycle = [
            with_linear_schedule(small, end=0.5, warmup=0.08),
            with_linear_schedule(held_out, start=0.5, end=0.03),
        ]
    else:
        first_cycle = [with_linear_schedule(held_out, end=0.03, warmup=0.04)]
    min_epochs, max_epochs = config.epoch_range
    budget_epochs = round(config.sample_budget / shape.image_count)
    epochs = epochs or min(max_epochs, max(min_epochs, budget_epochs))
    max_members = config.max_members if backbone == "fast" else 1
    members = min(max_members, max(1, epochs // _EPOCHS_PER_MEMBER))
    renew = ComponentConfig("renew-statistics", {"images": 4096 * members} if members > 1 else {})
    return Recipe(
        name=f"{preset}-scratch",
        summary="Logit adjustment with partly balanced sampling, from random weights.",
        epochs=epochs,
        batch_size=members * min(256, max(32, 2 ** round(math.log2(shape.image_count / 40)))),
        calibrate=True,
        network=NetworkSpec(
            backbone=backbone,
            image_size=image_size,
            widths=config.widths,
            residual=config.residual,
            members=members,
            mirror=True,
            nudge=config.nudge,
        ),
        optimizer=(
            ComponentConfig("muon", {"lr": config.lr, "momentum": 0.85})
            if backbone == "fast"
            else ComponentConfig("adamw", {"lr": 3e-3, "weight_decay": 0.05})
        ),
        schedule=ComponentConfig("linear"),
        # With light distortion and no mixing, the running batch-norm statistics are accurate.
        finish=renew if config.mix else None,
        phases=(*first_cycle, with_linear_schedule(base, start=0.25)),
    )


def build_rebalanced_phase(power: float, smoothing: float = 0.0) -> Phase:
    """Classes are sampled in proportion to ``count ** power``, and the loss adjusts for that."""
    return Phase(
        sampler=ComponentConfig("power", {"power": power}),
        loss=ComponentConfig("la", {"tau": power, "smoothing": smoothing}),
    )


def with_linear_schedule(phase: Phase, **options: float) -> Phase:
    return replace(phase, schedule=ComponentConfig("linear", options))


def _round_significant(value: float) -> float:
    return float(f"{value:.2g}")
