"""`--set KEY=VALUE`: overrides of a recipe, by the keys of its TOML form."""

import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import Any

from tailwise.common.errors import ConfigError, suggest_name
from tailwise.config.exemptions import clear_exemptions
from tailwise.config.recipe import PHASE_COMPONENTS, NetworkSpec, Phase, Recipe
from tailwise.config.serialization import parse_config_value, to_table

type _Table = dict[str, Any]

_RECIPE_KEYS, _NETWORK_KEYS, _PHASE_KEYS = (
    {field.name for field in fields(config_class)} for config_class in (Recipe, NetworkSpec, Phase)
)
_COMPONENT_SLOTS = ("optimizer", "finish", *PHASE_COMPONENTS)


def parse_settings(assignments: Iterable[str]) -> dict[str, Any]:
    """Parse ``KEY=VALUE`` strings. Values are TOML, and strings need no quotes.

    >>> parse_settings(["lr=0.05", "head=cosine", "widths=[8, 16]"])
    {'lr': 0.05, 'head': 'cosine', 'widths': [8, 16]}
    """
    settings = {}
    for assignment in assignments:
        key, separator, text = (token.strip() for token in assignment.partition("="))
        if not separator:
            raise ConfigError(f"--set takes KEY=VALUE, like lr=0.05, not {assignment!r}.")
        try:
            settings[key] = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            settings[key] = text
    return settings


def with_settings(recipe: Recipe, settings: Mapping[str, Any]) -> Recipe:
    """A copy of ``recipe`` with ``settings`` applied in order.

    A key is an option's name, optionally after a component slot, ``network.`` or ``phases.N.``.
    """
    table = to_table(recipe)
    for key, value in settings.items():
        *path, name = key.split(".")
        targets = _find_target_tables(table, path, name)
        if not targets:
            options = {option for _, component in _list_components(table) for option in component}
            known_names = (_RECIPE_KEYS | _NETWORK_KEYS | _PHASE_KEYS | options) - {name}
            raise ConfigError(
                f"--set {key}: the recipe {recipe.name} has no such setting."
                f"{suggest_name(name, known_names)} `tailwise recipes NAME` shows the settings."
            )
        for target in targets:
            is_slot = name in _COMPONENT_SLOTS and target is not table["network"]
            is_component_name = is_slot and isinstance(value, str) and value != "none"
            target[name] = {"name": value} if is_component_name else to_table(value)
            clear_exemptions(target, name)
        if name == "weight_decay":  # an explicit value disables the cross-validated search
            table["weight_decays"] = []
    return parse_config_value(Recipe, table, "recipe")


def _list_components(table: _Table, phases: list[_Table] | None = None) -> list[tuple[str, _Table]]:
    """The slot and table of each component in ``phases``, or else in the whole recipe."""
    return [
        (slot, parent[slot])
        for parent in phases or [table, *table["phases"]]
        for slot in _COMPONENT_SLOTS
        if isinstance(parent.get(slot), dict)
    ]


def _find_target_tables(table: _Table, path: list[str], name: str) -> list[_Table]:
    """The tables in which the key ``path + [name]`` sets ``name``."""
    phases = None
    if len(path) > 1 and path[0] == "phases" and path[1].isdecimal():
        phase_number, path = int(path[1]), path[2:]
        if not 1 <= phase_number <= len(table["phases"]):
            return []
        phases = [table["phases"][phase_number - 1]]
    elif not path and name in _RECIPE_KEYS:
        return [table]
    elif name in _NETWORK_KEYS and (path == ["network"] or (not path and name not in _PHASE_KEYS)):
        return [table["network"]]
    if not path and name in _PHASE_KEYS:
        return phases or table["phases"]
    candidates = [item for item in _list_components(table, phases) if path in ([], [item[0]])]
    # Components that already set the option take precedence: `loss.gamma` must not undo TLA.
    matches = [(slot, component) for slot, component in candidates if name in component]
    if len(slots := sorted({slot for slot, _ in matches})) > 1:
        raise ConfigError(
            f"--set {name} is ambiguous. Use {' or '.join(f'{slot}.{name}' for slot in slots)}."
        )
    return [component for _, component in matches or (candidates if path else [])]
