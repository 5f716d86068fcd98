"""Converts configuration to and from the nested tables of TOML and JSON."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import tomli_w

from tailwise.config.recipe import ComponentConfig, Recipe


def to_table(value: Any) -> Any:
    """``value`` as nested dicts, lists and scalars. Fields that are None are omitted."""
    if isinstance(value, ComponentConfig):
        return {"name": value.name, **to_table(value.options)}
    if is_dataclass(value):
        pairs = ((field.name, getattr(value, field.name)) for field in fields(value))
        return {key: to_table(item) for key, item in pairs if item is not None}
    if isinstance(value, Mapping):
        return {key: to_table(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [to_table(item) for item in value]
    return value.item() if type(value).__module__ == "numpy" else value


def to_toml(recipe: Recipe) -> str:
    """The text of a recipe file that `find_recipe` reads back as ``recipe``."""
    return tomli_w.dumps(to_table(recipe))


def parse_config_value(annotation: Any, value: Any, key: str) -> Any:
    """Validate ``value`` and convert it to the type ``annotation``.

    Raises:
        ConfigError: For the first invalid value, named by its dotted path under ``key``.
    """
    from tailwise.config.validation import validate_value  # Pydantic is slow to import

    return validate_value(annotation, value, key)
