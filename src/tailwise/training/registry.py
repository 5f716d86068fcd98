"""Builds the components that a recipe names."""

import inspect
import pkgutil
from collections.abc import Callable
from typing import Any, get_type_hints

import torch
from torch import Tensor

from tailwise import methods
from tailwise.common.errors import ConfigError, suggest_name
from tailwise.config import ComponentConfig, Phase, Recipe
from tailwise.config.recipe import PHASE_COMPONENTS
from tailwise.config.serialization import parse_config_value
from tailwise.methods import (
    batch_norm,
    closed_form_heads,
    distillation,
    git,
    glmc,
    m2m,
    objectives,
    two_stage,
)
from tailwise.methods import transforms as augment
from tailwise.methods.component import Component
from tailwise.methods.sam import PlainStep
from tailwise.training import optimizers, schedules

COMPONENT_REGISTRY: dict[str, dict[str, Callable[..., Any]]] = {
    "start": {
        "reset-head": two_stage.ResetHead,
        "class-means": two_stage.ClassMeanHead,
        "ridge": closed_form_heads.RidgeHead,
        "zero-head": distillation.ZeroHead,
    },
    "finish": {
        "tau-norm": two_stage.TauNorm,
        "nearest-mean": two_stage.NearestMean,
        "discriminant": closed_form_heads.DiscriminantBlend,
        "renew-statistics": batch_norm.RenewStatistics,
    },
    "sampler": {
        "shuffle": methods.ShuffleSampler,
        "balanced": methods.BalancedSampler,
        "power": methods.PowerSampler,
    },
    "augment": {
        "crop-flip": augment.CropFlip,
        "resized-crop": augment.ResizedCrop,
        "auto-augment": augment.AutoAugment,
        "distort": augment.Distort,
    },
    "mix": {"mixup": methods.Mixup, "remix": methods.Remix},
    "perturb": {"dra": methods.DRA, "wrm": methods.WRM, "m2m": m2m.M2m, "git": git.GIT},
    "objective": {
        "learned-scales": two_stage.LearnedScales,
        "influence-balanced": objectives.InfluenceBalanced,
        "feature-weakening": objectives.FeatureWeakening,
        "robust-centroids": objectives.RobustCentroids,
        "glmc": glmc.GLMC,
        "distill": distillation.Distill,
    },
    "loss": {
        "vs": methods.VSLoss,
        "la": methods.LogitAdjustedLoss,
        "ldam": methods.LDAMLoss,
        "focal": methods.FocalLoss,
        "lade": methods.LADELoss,
        "label-aware": methods.LabelAwareSmoothing,
    },
    "weights": {
        "power": methods.power_weights,
        "effective-number": methods.effective_number_weights,
    },
    "step": {"plain": PlainStep, "sam": methods.SAM},
    "schedule": {"steps": schedules.Steps, "cosine": schedules.Cosine, "linear": schedules.Linear},
    "optimizer": {
        "sgd": optimizers.build_sgd,
        "adamw": optimizers.build_adamw,
        "muon": optimizers.build_muon,
    },
}
# Arguments that the run supplies to any factory that names them.
_CONTEXT_PARAMETERS = {"counts", "size", "feature_count", "network", "dtype"}


def is_registered(slot: str, config: ComponentConfig) -> bool:
    """Whether ``config`` names a built-in component, and not a ``module:attribute``."""
    return config.name in COMPONENT_REGISTRY[slot]


def build_component(slot: str, config: ComponentConfig, **context: Any) -> Any:
    """Call the factory that ``config`` names for ``slot``.

    It receives ``config.options``, and those of ``context`` that its signature names.
    """
    factory, options = _resolve_factory(slot, config)
    parameters = inspect.signature(factory).parameters
    arguments = {name: value for name, value in context.items() if name in parameters}
    try:
        component = factory(**arguments, **options)
    except ValueError as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise ConfigError(f"The {slot} {config.name!r} cannot be built: {reason}.") from None
    if slot in ("start", "finish") and not isinstance(component, Component):
        raise ConfigError(
            f"The {slot} {config.name!r} acts only through hooks, so it must subclass "
            "tailwise.methods.Component."
        )
    return component


def build_phase_slots(
    recipe: Recipe, phase: Phase, counts: Tensor, feature_count: int
) -> dict[str, Any]:
    """Build ``phase``'s components, by slot. ``counts`` ``(C,)`` is of the phase's images."""
    context = {"counts": counts, "feature_count": feature_count, "size": recipe.network.image_size}
    configs = {slot: getattr(phase, slot) for slot in PHASE_COMPONENTS}
    configs["schedule"] = phase.schedule or recipe.schedule
    return {
        slot: config and build_component(slot, config, **context)
        for slot, config in configs.items()
    }


def check_components(recipe: Recipe, counts: Tensor) -> None:
    """Raise now the `ConfigError` that building a component for ``counts`` ``(C,)`` would."""
    with torch.random.fork_rng([]):
        _resolve_factory("optimizer", recipe.optimizer)
        if recipe.finish:
            build_component("finish", recipe.finish)
        for phase in recipe.phases:
            build_phase_slots(recipe, phase, counts, 1)


def _resolve_factory(
    slot: str, config: ComponentConfig
) -> tuple[Callable[..., Any], dict[str, Any]]:
    if ":" in config.name:
        try:
            factory = pkgutil.resolve_name(config.name)
        except (ImportError, AttributeError, ValueError) as error:
            raise ConfigError(
                f"The {slot} {config.name!r} cannot be imported ({error}). Put it on PYTHONPATH."
            ) from None
    elif config.name in COMPONENT_REGISTRY[slot]:
        factory = COMPONENT_REGISTRY[slot][config.name]
    else:
        raise ConfigError(
            f"There is no {slot} {config.name!r}. Use {', '.join(COMPONENT_REGISTRY[slot])}."
        )
    known = [
        name for name in inspect.signature(factory).parameters if name not in _CONTEXT_PARAMETERS
    ]
    if unknown := next((name for name in config.options if name not in known), None):
        raise ConfigError(
            f"The {slot} {config.name!r} has no setting {unknown!r}.{suggest_name(unknown, known)} "
            f"Its settings are: {', '.join(known) or 'none'}."
        )
    hints = get_type_hints(factory.__init__ if inspect.isclass(factory) else factory)
    return factory, {
        name: parse_config_value(hints.get(name), value, f"{slot}.{name}")
        for name, value in config.options.items()
    }
