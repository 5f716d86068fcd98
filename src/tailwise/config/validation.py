"""Validates configuration tables with Pydantic, in the terms of TOML."""

from collections.abc import Mapping
from dataclasses import MISSING, fields, is_dataclass
from functools import cache, partial
from types import NoneType
from typing import (
    Annotated,
    Any,
    Literal,
    NotRequired,
    TypedDict,
    Union,
    get_args,
    get_origin,
    get_type_hints,
)

from pydantic import (
    AfterValidator,
    AllowInfNan,
    BeforeValidator,
    Strict,
    TypeAdapter,
    ValidationError,
)
from pydantic_core import ErrorDetails

from tailwise.common.errors import ConfigError, suggest_name
from tailwise.config.recipe import ComponentConfig

# What each type of Pydantic error expected, in the terms of TOML.
_EXPECTED_VALUES = {
    "bool_type": "true or false",
    "int_type": "a whole number",
    "float_type": "a number",
    "finite_number": "a finite number",
    "string_type": "a string",
    "tuple_type": "a list",
    "dict_type": "a table",
}


def validate_value(annotation: Any, value: Any, key: str) -> Any:
    """See `serialization.parse_config_value`."""
    try:
        return _get_adapter(annotation).validate_python(value)
    except ValidationError as error:
        raise ConfigError(_format_error(error.errors()[0], key)) from None


@cache
def _get_adapter(annotation: Any) -> TypeAdapter[Any]:
    return TypeAdapter(_to_table_type(annotation))


def _to_table_type(annotation: Any) -> Any:
    """The Pydantic type that reads ``annotation`` from its table form."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if annotation is float:
        return Annotated[float, Strict(), AllowInfNan(False)]
    if annotation in (bool, int, str):
        return Annotated[annotation, Strict()]
    if annotation is ComponentConfig:
        return Annotated[Any, AfterValidator(_parse_component)]
    if isinstance(annotation, type) and is_dataclass(annotation):
        return _to_dataclass_table_type(annotation)
    if origin is Union and arguments[1:] == (NoneType,):
        # TOML has no null.
        parse_none = BeforeValidator(lambda value: None if value == "none" else value)
        return Annotated[_to_table_type(arguments[0]) | None, parse_none]
    if origin in (tuple, dict, Mapping):
        return origin[tuple(item if item is ... else _to_table_type(item) for item in arguments)]
    # A user's component may annotate its options with any type, and checks those itself.
    return annotation if origin is Literal else Any


def _to_dataclass_table_type(config_class: Any) -> Any:
    hints = get_type_hints(config_class)
    items = {}
    for field in fields(config_class):
        item = _to_table_type(hints[field.name])
        is_required = field.default is MISSING and field.default_factory is MISSING
        items[field.name] = item if is_required else NotRequired[item]
    return Annotated[
        TypedDict(config_class.__name__, items),  # type: ignore[operator]
        BeforeValidator(partial(_reject_unknown_keys, list(items))),
        AfterValidator(lambda table: config_class(**table)),
    ]


def _reject_unknown_keys(known_keys: list[str], table: Any) -> Any:
    for name in table if isinstance(table, Mapping) else ():
        if name not in known_keys:
            raise ValueError(f"has no setting {name!r}.{suggest_name(name, known_keys)}")
    return table


def _parse_component(value: Any) -> ComponentConfig:
    options = dict(value) if isinstance(value, Mapping) else {"name": value}
    name = options.pop("name", None)
    if not isinstance(name, str):
        raise ValueError('needs the name of a component, as in { name = "..." }.')
    return ComponentConfig(name, options)


def _format_error(error: ErrorDetails, key: str) -> str:
    # List indices count from 1, as in `--set phases.1.until`.
    path = [key, *(str(item + 1) if isinstance(item, int) else item for item in error["loc"])]
    context = error.get("ctx", {})
    if error["type"] == "missing":
        return f"{'.'.join(path[:-1])} lacks the setting {path[-1]!r}."
    if error["type"] == "value_error":
        return f"{'.'.join(path)} {context['error']}"
    if expected := context.get("expected") or _EXPECTED_VALUES.get(error["type"]):
        return f"{'.'.join(path)} must be {expected}, got {error['input']!r}."
    return f"{'.'.join(path)} is invalid, got {error['input']!r}: {error['msg']}."
