"""Derives command-line flags from the fields of a configuration dataclass."""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import MISSING, Field, fields
from types import UnionType
from typing import Annotated, Any, get_args, get_origin

from typer import Option

from tailwise.cli.terminal import open_terminal
from tailwise.common.options import Help
from tailwise.config.overrides import parse_settings

type Command = Callable[..., None]


def with_flags(config_type: Any, *, exclude: Collection[str] = ()) -> Callable[[Command], Command]:
    """Give a command a flag for each field of ``config_type`` that has a `Help`.

    The command receives their values in its ``flags`` parameter, as keyword arguments for the
    Python API. Fields named in ``exclude`` get no flag.
    """
    flag_fields = [
        field
        for field in fields(config_type)
        if field.name not in exclude and get_origin(field.type) is Annotated
    ]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def call_with_flags(**arguments: Any) -> None:
            with open_terminal(arguments["as_json"]):
                flags = {f.name: _convert_value(f, arguments.pop(f.name)) for f in flag_fields}
            command(flags=flags, **arguments)

        own = [p for p in inspect.signature(command).parameters.values() if p.name != "flags"]
        parameters = [*own, *map(_build_parameter, flag_fields)]
        call_with_flags.__dict__["__signature__"] = inspect.Signature(parameters)
        call_with_flags.__annotations__ = {p.name: p.annotation for p in parameters}
        return call_with_flags

    return decorate


def _build_parameter(field: Field[Any]) -> inspect.Parameter:
    value_type, help_ = get_args(field.type)
    assert isinstance(help_, Help)
    default = None if field.default in (MISSING, ()) else field.default
    if get_origin(value_type) in (Sequence, Mapping):
        value_type = list[str]
    elif isinstance(value_type, UnionType):  # the other members exist only in Python
        value_type = get_args(value_type)[0]
    elif value_type is Any:
        value_type = str
    # Naming a boolean flag drops its --no- form, which is useless where the default is False.
    names = [f"--{field.name.replace('_', '-')}"] if default is False else []
    option = Option(
        *([help_.flag] if help_.flag else names), help=help_.text, metavar=help_.metavar
    )
    return inspect.Parameter(
        field.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=default,
        annotation=Annotated[value_type | None if default is None else value_type, option],
    )


def _convert_value(field: Field[Any], value: Any) -> Any:
    origin = get_origin(get_args(field.type)[0])
    if origin is Mapping:
        return parse_settings(value or ())
    return tuple(value or ()) if origin is Sequence else value
