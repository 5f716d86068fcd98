"""Per-class exemptions from augmentation, as a recipe stores them.

The ``distort`` component has the option ``exempt_classes``, a table from operations to class
indices. The ``mixup`` component has an option of the same name, a list of class indices.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tailwise.config.recipe import Phase, Recipe

# Class indices for each operation of `distort`, and for "cutmix".
type Exemptions = Mapping[str, Sequence[int]]

_OPTION = "exempt_classes"
_JITTER_OPERATIONS = ("saturation", "contrast", "brightness")
_MAX_NAMED_CLASSES = 4


def get_operation_limits(preset: Recipe) -> dict[str, float]:
    """The largest magnitude of each continuous operation in ``preset``."""
    distort = preset.phases[-1].augment
    assert distort
    return {
        operation: limit
        for option, limit in distort.options.items()
        if not isinstance(limit, bool)
        for operation in _list_operations(option)
    }


def apply_exemptions(preset: Recipe, exemptions: Exemptions) -> Recipe:
    """Store ``exemptions`` in a ``preset`` that trains on images.

    Test-time views and progressive resizing cannot depend on the label, so one exempt class
    disables them.
    """
    by_operation = {name: list(indices) for name, indices in exemptions.items() if name != "cutmix"}
    is_scale_sensitive = "zoom" in exemptions or "sharpen" in exemptions

    def restrict_phase(phase: Phase) -> Phase:
        augment, mix = phase.augment, phase.mix
        if augment and by_operation:
            augment = augment.with_options(**{_OPTION: by_operation})
        if augment and is_scale_sensitive and "scale" in augment.options:
            augment = augment.with_options(scale=1.0)
        if mix and "cutmix" in exemptions:
            mix = mix.with_options(**{_OPTION: list(exemptions["cutmix"])})
        return replace(phase, augment=augment, mix=mix)

    network = replace(
        preset.network,
        mirror=preset.network.mirror and "flip" not in exemptions,
        nudge=preset.network.nudge and "shift" not in exemptions,
    )
    return replace(preset, network=network, phases=tuple(map(restrict_phase, preset.phases)))


def clear_exemptions(component: dict[str, Any], option: str) -> None:
    """Make the user's value of ``option`` hold for every class, in a ``component``'s table."""
    if isinstance(exemptions := component.get(_OPTION), dict):
        cleared = _list_operations(option)
        component[_OPTION] = {name: exemptions[name] for name in exemptions if name not in cleared}
    elif option == "cutmix":
        component.pop(_OPTION, None)


def describe_restrictions(unrestricted: Recipe, recipe: Recipe, classes: Sequence[str]) -> str:
    """A note on the augmentation of ``unrestricted`` that ``recipe`` lacks, or an empty string."""
    operations_by_classes: dict[tuple[int, ...], dict[str, None]] = {}
    is_scale_changed = False
    for before, phase in zip(unrestricted.phases, recipe.phases, strict=True):
        exemptions: dict[str, Sequence[int]] = {}
        if before.augment and phase.augment and phase.augment != before.augment:
            exemptions |= phase.augment.options.get(_OPTION, {})
            scales = {augment.options.get("scale") for augment in (before.augment, phase.augment)}
            is_scale_changed |= len(scales) > 1
        if phase.mix and phase.mix != before.mix:
            exemptions["cutmix"] = phase.mix.options[_OPTION]
        for operation, indices in exemptions.items():
            operations_by_classes.setdefault(tuple(indices), {})[operation] = None
    lines = [
        f"  {', '.join(operations)} for {_format_classes(indices, classes)}"
        for indices, operations in operations_by_classes.items()
    ]
    lines += [
        f"  the test-time view {view}"
        for view in ("mirror", "nudge")
        if getattr(unrestricted.network, view) != getattr(recipe.network, view)
    ]
    if is_scale_changed:
        lines.append("  the reduced image size of the first phase")
    heading = "Turned off, because it would make one class look like another:"
    return "\n".join([heading, *lines]) if lines else ""


def _list_operations(option: str) -> tuple[str, ...]:
    return _JITTER_OPERATIONS if option == "jitter" else (option,)


def _format_classes(indices: Sequence[int], classes: Sequence[str]) -> str:
    names = ", ".join(repr(classes[index]) for index in indices[:_MAX_NAMED_CLASSES])
    unnamed_count = len(indices) - _MAX_NAMED_CLASSES
    return f"{names} and {unnamed_count} more" if unnamed_count > 0 else names
