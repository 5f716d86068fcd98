"""The presets' fine-tuning recipe, and the model of its cost."""

import math
from dataclasses import dataclass, replace

from tailwise.config.presets import (
    DINO_BASE,
    DINO_SMALL,
    LIGHT_DISTORTION,
    DataShape,
    build_rebalanced_phase,
    with_linear_schedule,
)
from tailwise.config.recipe import ComponentConfig, NetworkSpec, Recipe
from tailwise.config.workload import Workload

PATCH_SIZE, BLOCK_COUNT = 14, 12
MIN_SAMPLE_COUNT = 256
NAME_SUFFIX = "-fine-tuned"  # follows the preset in the recipe's name
_WIDTHS = {DINO_SMALL: 384, DINO_BASE: 768}
_MIN_SIZE, _MIN_UNLIMITED_SIZE, _MAX_SIZE = 56, 84, 448
_MIN_DEPTH, _TRUNCATED_DEPTH = 4, 8
# In float32 on a CPU.
_GMACS_BUDGETS = {"fast": 27_000, "standard": 110_000, "best": 440_000}
_GPU_FACTOR = 30
_HOLD_OUT_FRACTION = 0.75  # of the steps


@dataclass(frozen=True, kw_only=True)
class FineTuningConfig:
    """What the trials decide about a fine-tuned network.

    Attributes:
        backbone: A timm model.
        depth: See `NetworkSpec`, as for the next four.
        flip_vertical: Whether the augmentation flips images upside down.
        transpose: Whether it swaps their axes, which with both flips gives all quarter turns.
        sample_count: The number of images in all training steps together.
    """

    backbone: str = DINO_SMALL
    depth: int | None = None
    image_size: int
    letterbox: int | None = None
    max_pool: bool = False
    mirror: bool = False
    flip_vertical: bool = False
    transpose: bool = False
    sample_count: int


def compute_gmacs(image_size: int, depth: int | None = None, backbone: str = DINO_SMALL) -> float:
    """Billions of multiply-accumulates in one forward pass of `DINO_SMALL` or `DINO_BASE`.

    >>> round(compute_gmacs(224), 1), round(compute_gmacs(84, depth=8), 2)
    (6.1, 0.54)
    """
    width, token_count = _WIDTHS[backbone], (image_size // PATCH_SIZE) ** 2 + 1
    per_token = (depth or BLOCK_COUNT) * (12 * width + 2 * token_count) + 3 * PATCH_SIZE**2
    return token_count * per_token * width / 1e9


def build_fine_tuning_recipe(preset: str, shape: DataShape, config: FineTuningConfig) -> Recipe:
    """Training of a whole pretrained network, under a head that is initialised from features.

    The first learning-rate cycle holds out the calibration images, and the second has every image.
    """
    options = {"flip": True, "flip_vertical": config.flip_vertical, "transpose": config.transpose}
    phase = replace(
        build_rebalanced_phase(power=0.5),
        augment=ComponentConfig("distort", {**LIGHT_DISTORTION, **options}),
    )
    workload = Workload(shape.image_count, shape.class_count, 0)
    network = NetworkSpec(
        backbone=config.backbone, depth=config.depth, image_size=config.image_size,
        letterbox=config.letterbox, max_pool=config.max_pool, mirror=config.mirror,
        pretrained=True, head="cosine", head_scale=25.0,
    )  # fmt: skip
    start, finish = ComponentConfig("class-means", {"images": workload.head_start_count}), None
    if workload.head_refit_count:
        network = replace(network, head="linear")
        start = ComponentConfig("ridge", {"images": workload.head_start_count, "penalty": 0.3})
        finish = ComponentConfig("discriminant", {"images": workload.head_refit_count})
    held_out = replace(phase, until=_HOLD_OUT_FRACTION, hold_out=True, start=start)
    # Short runs gain more from further steps than from larger batches.
    batch_size = min(64, max(8, 2 ** round(math.log2(config.sample_count / 800))))
    lr = round(6e-5 * math.sqrt(batch_size / 16), 6)
    recipe = Recipe(
        name=preset + NAME_SUFFIX,
        summary="A pretrained network, fine-tuned with logit adjustment.",
        epochs=1,
        batch_size=batch_size,
        calibrate=True,
        max_gradient_norm=1.0,
        network=network,
        finish=finish,
        optimizer=ComponentConfig(
            "adamw",
            {"lr": lr, "head_lr": 2e-4 if finish else 1e-3, "layer_decay": 0.85, "beta2": 0.95},
        ),
        schedule=ComponentConfig("linear"),
        phases=(
            with_linear_schedule(held_out, end=0.1, warmup=0.1),
            with_linear_schedule(phase, start=0.25),
        ),
    )
    return recipe.with_sample_count(config.sample_count, shape.image_count)


def compute_min_gmacs(workload: Workload) -> float:
    """The cost of the cheapest result of `size_fine_tuning`."""
    pass_count = workload.count_inferences(is_pretrained=True) + 3 * MIN_SAMPLE_COUNT
    return pass_count * compute_gmacs(_MIN_SIZE, _MIN_DEPTH)


def get_gmacs_budget(preset: str, device_type: str, precision: str) -> float:
    """Billions of multiply-accumulates that ``preset`` spends on trials and fine-tuning."""
    if device_type == "cuda":
        return _GPU_FACTOR * _GMACS_BUDGETS[preset]
    # A CPU with bfloat16 is allowed half of the time, and trains less than twice as fast.
    return _GMACS_BUDGETS[preset] * (1.0 if precision == "float32" else 0.7)


def select_preset(gmacs: float) -> str:
    """The preset whose budget on a CPU is closest to ``gmacs``, by ratio."""
    return min(_GMACS_BUDGETS, key=lambda name: abs(math.log(max(1, gmacs) / _GMACS_BUDGETS[name])))


def size_fine_tuning(
    workload: Workload,
    median_side: int,
    budget: float,
    *,
    backbone: str = DINO_SMALL,
    image_size: int | None = None,
    max_image_size: int | None = None,
    needs_all_blocks: bool = False,
    needs_whole_epoch: bool = True,
) -> FineTuningConfig:
    """The largest network that ``budget`` can train for long enough.

    Args:
        workload: The sizes of the splits.
        median_side: Of the images, in pixels.
        budget: Billions of multiply-accumulates for training and for all predictions.
        backbone: `DINO_SMALL` or `DINO_BASE`.
        image_size: The user's, if any.
        max_image_size: By default twice the images' median side.
        needs_all_blocks: Whether the last third of the blocks matters.
        needs_whole_epoch: Whether to exceed ``budget`` so that every image can be seen. If not,
            the network shrinks further, to the first third of the blocks at last.
    """
    image_count, inference_count = (
        workload.image_count,
        workload.count_inferences(is_pretrained=True),
    )
    # A larger budget goes in equal parts to a larger network and to more steps.
    effort = min(4.0, math.sqrt(max(1.0, budget) / _GMACS_BUDGETS["fast"]))
    required_count = effort * max(1.5 * image_count, 2500)
    max_count = max(1.0, effort) * max(15 * image_count, 600)
    max_size = max_image_size or min(_MAX_SIZE, max(_MIN_SIZE, 2 * median_side))
    largest = max_size // PATCH_SIZE * PATCH_SIZE
    smallest = min(largest, _MIN_UNLIMITED_SIZE) if needs_whole_epoch else _MIN_SIZE
    sizes = [image_size] if image_size else range(largest, smallest - 1, -PATCH_SIZE)
    depth = BLOCK_COUNT if needs_all_blocks else _TRUNCATED_DEPTH
    options = [(sizes[0], BLOCK_COUNT), *((size, depth) for size in sizes)]
    if not needs_whole_epoch:
        options.append((sizes[-1], _MIN_DEPTH))
    for size, depth in options:
        pass_count = budget / compute_gmacs(size, depth, backbone)
        mirror = inference_count < 0.05 * pass_count
        sample_count = (pass_count - inference_count * (1 + mirror)) / 3
        if sample_count >= min(required_count, max_count):
            break
    min_count = image_count / _HOLD_OUT_FRACTION if needs_whole_epoch else MIN_SAMPLE_COUNT
    return FineTuningConfig(
        backbone=backbone, depth=depth, image_size=size, mirror=mirror,
        sample_count=round(max(min_count, min(sample_count, max_count))),
    )  # fmt: skip
