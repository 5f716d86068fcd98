"""Resolves the user's options and training data to one recipe."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tailwise.common.progress import SILENT, Progress
from tailwise.config import Recipe, find_recipe
from tailwise.config.exemptions import apply_exemptions, describe_restrictions, get_operation_limits
from tailwise.config.fine_tuning import build_fine_tuning_recipe
from tailwise.config.overrides import with_settings
from tailwise.config.plan import Plan
from tailwise.config.presets import (
    OWN_BACKBONES,
    DataShape,
    build_pretrained_recipe,
    build_scratch_recipe,
)
from tailwise.config.serialization import parse_config_value, to_table
from tailwise.config.train_config import RecipeOptions
from tailwise.data.dataset import ImageSet
from tailwise.data.decoded_images import DecodedImages, decode_dataset
from tailwise.data.native_sizes import compute_median_side
from tailwise.data.resize import ResizeConfig
from tailwise.models.factory import select_image_size
from tailwise.workflows.augmentation.check import find_exempt_classes


def describe_shape(images: ImageSet) -> DataShape:
    side = compute_median_side(images)
    return DataShape(image_count=len(images), class_count=len(images.classes), median_side=side)


def build_recipe(options: RecipeOptions, shape: DataShape, plan: Plan) -> Recipe:
    """`select_recipe` without the check of the augmentation, which needs the images."""
    return _apply_overrides(_build_base_recipe(options, shape, plan), options, shape, plan)


def select_recipe(
    options: RecipeOptions,
    images: ImageSet,
    progress: Progress = SILENT,
    load_images: Callable[[ResizeConfig], DecodedImages] | None = None,
    plan: Plan | None = None,
    base: Recipe | None = None,
) -> Recipe:
    """Resolve a named recipe or a preset, then apply the user's overrides.

    Args:
        options: The recipe or preset name, and the overrides.
        images: The training split, from which a preset derives its settings.
        progress: Receives a note if a preset's augmentation is restricted.
        load_images: Returns ``images`` decoded, so that a caller can share them with training.
            It is called at most once, with the recipe's ``resize_config``.
        plan: The `Planner`'s. Without it, a pretrained preset has a frozen backbone.
        base: Takes the place of the preset's recipe.
    """
    shape, plan = describe_shape(images), plan or Plan()
    preset = base or _build_base_recipe(options, shape, plan)
    unrestricted = _apply_overrides(preset, options, shape, plan)
    augment = preset.phases[-1].augment
    if options.recipe or not augment or augment.name != "distort":
        return unrestricted
    resize_config = unrestricted.network.resize_config
    decoded = (
        load_images(resize_config)
        if load_images
        else decode_dataset(images, resize_config, progress=progress)[0]
    )
    exemptions = find_exempt_classes(decoded, get_operation_limits(preset))
    if not exemptions:
        return unrestricted
    # The overrides come last, so that an explicit setting wins.
    recipe = _apply_overrides(apply_exemptions(preset, exemptions), options, shape, plan)
    if note := describe_restrictions(unrestricted, recipe, images.classes):
        progress.note(note)
    return recipe


def _build_base_recipe(options: RecipeOptions, shape: DataShape, plan: Plan) -> Recipe:
    if isinstance(options.recipe, Recipe):
        return options.recipe
    epochs = _get_requested_epochs(options)
    if options.recipe:
        protocol = options.protocol or "cifar"
        return find_recipe(options.recipe, protocol, class_count=shape.class_count, epochs=epochs)
    name = plan.preset or options.preset or "standard"
    if plan.fine_tuning:
        recipe = build_fine_tuning_recipe(name, shape, plan.fine_tuning)
        return replace(recipe, epoch_size=None) if epochs else recipe
    if options.is_pretrained_preset and not plan.from_scratch:
        return build_pretrained_recipe(name, shape, options.backbone, plan.tier)
    return build_scratch_recipe(name, shape, options.backbone, options.image_size, epochs)


def _get_requested_epochs(options: RecipeOptions) -> int | None:
    epochs = to_table(options.settings.get("epochs", options.epochs))
    return parse_config_value(int | None, epochs, "recipe.epochs")


def _apply_overrides(
    recipe: Recipe, options: RecipeOptions, shape: DataShape, plan: Plan
) -> Recipe:
    network = recipe.network
    if options.backbone:
        is_built_in = options.backbone in OWN_BACKBONES
        network = replace(network, backbone=options.backbone, pretrained=not is_built_in)
        if not is_built_in and not options.image_size:
            image_size = select_image_size(options.backbone, network.image_size)
            network = replace(network, image_size=image_size)
    if options.from_scratch:
        network = replace(network, pretrained=False)
    weights = str(options.weights) if options.weights and not plan.from_scratch else None
    flags = {
        "network.weights": weights,
        "image_size": options.image_size,
        "epochs": options.epochs,
        "calibrate": options.calibrate,
    }
    overrides = {key: value for key, value in flags.items() if value is not None}
    recipe = with_settings(replace(recipe, network=network), {**overrides, **options.settings})
    if plan.max_sample_count and plan.max_sample_count < recipe.count_samples(shape.image_count):
        return recipe.with_sample_count(plan.max_sample_count, shape.image_count)
    return recipe


def describe_recipe(recipe: Recipe, counts: np.ndarray) -> str:
    """The note that announces a run on a training split with ``counts`` ``(C,)``."""
    network = recipe.network
    origin = "pretrained" if network.pretrained or network.weights else "from scratch"
    origin += f", {network.depth} blocks" if network.depth else ""
    origin += ", letterboxed" if network.letterbox else ""
    epochs = round(recipe.count_samples(counts.sum()) / counts.sum(), 1)
    return (
        f"{counts.sum():,} training images in {len(counts):,} classes, "
        f"from {counts.max():,} down to {counts.min():,} a class.\n"
        f"Recipe {recipe.name}: {recipe.summary}\n"
        f"Backbone {network.backbone} ({origin}) at {network.image_size} px, {epochs:g} epochs."
    )
