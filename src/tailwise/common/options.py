"""Describes a configuration field once, for the Python API and the command line alike."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Help:
    """`typing.Annotated` metadata that makes a dataclass field a command-line flag."""

    text: str
    metavar: str | None = None
    flag: str | None = None  # by default the field's name, with hyphens
